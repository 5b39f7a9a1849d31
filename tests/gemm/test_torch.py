"""Working inside PyTorch: the compiler, graphs, checkpointing, threads and devices."""

import concurrent.futures
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from support.compare import assert_all_same, assert_same_bits
from support.ops import opcheck_calls
from support.problems import RECIPES, Problem
from support.synchronization import forbidding_synchronization

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture
def problem(device):
    torch.compiler.reset()
    return Problem.draw([70, 0, 131], 144, 80, device, tail=7, bias=True)


@each_recipe
def test_inductor_compiles_one_graph_with_eagers_bits(recipe, problem):
    compiled = torch.compile(ng.grouped_mm, fullgraph=True)
    assert_all_same(problem.run(compiled, recipe=recipe), problem.run(recipe=recipe))


@each_recipe
def test_one_dynamic_graph_serves_every_token_count(recipe, problem):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, w: ng.linear(x, w, recipe=recipe), fullgraph=True, backend=counter)
    weight = problem.w[0].T.requires_grad_()
    for rows in (5, 128, 201):
        x = problem.x[:rows].clone().requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        outs = compiled(x, weight), ng.linear(x, weight, recipe=recipe)
        assert_all_same(*((out, *torch.autograd.grad(out, (x, weight), problem.grad[:rows])) for out in outs))
    assert counter.frame_count == 1


def test_linear_compiles_with_static_shapes(problem):
    operands = problem.x[:70], problem.w[0].T
    compiled = torch.compile(ng.linear, fullgraph=True, backend="aot_eager", dynamic=False)
    assert_same_bits(compiled(*operands), ng.linear(*operands))


def test_compiled_code_follows_a_forced_backend(problem, launches):
    compiled = torch.compile(ng.grouped_mm, fullgraph=True, backend="aot_eager")
    for name, products in (("reference", 0), ("triton", 3)):
        with ng.backend(name):
            problem.run(compiled)
        assert launches.count("portable_gemm") == products


def test_scaled_grouped_mm_compiles_with_its_casts(problem):
    def multiply(x, w, offs):
        return ng.scaled_grouped_mm(ng.quantize(x, "fp8_1x128"), ng.quantize(w, "fp8_128x128", dim=-2), offs)

    assert_same_bits(torch.compile(multiply, fullgraph=True)(*problem[:3]), multiply(*problem[:3]))


@each_recipe
def test_opcheck_of_the_differentiable_gemm(recipe, device):
    problem = Problem.draw([70, 0, 131], 144, 80, device, bias=True)
    assert opcheck_calls(lambda: problem.run(recipe=recipe)) == ["grouped_mm", "grouped_mm_backward"]


@pytest.mark.parametrize("formats", [("fp8_1x128", "fp8_128x128"), ("mxfp4", "nvfp4")])
def test_opcheck_of_the_scaled_gemm(formats, device):
    x, w, offs, *_ = Problem.draw([70, 0, 131], 160, 80, device)
    qx, qw = ng.quantize(x, formats[0]), ng.quantize(w, formats[1], dim=-2)
    assert opcheck_calls(lambda: ng.scaled_grouped_mm(qx, qw, offs)) == ["scaled_grouped_mm"]


@each_recipe
def test_a_dispatch_mode_sees_whole_ops_and_changes_no_bit(recipe, problem):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    with Watch():
        results = problem.run(recipe=recipe)
    assert [name for name in seen if "narrow" in name] == [
        "narrowgauge::grouped_mm",
        "narrowgauge::grouped_mm_backward",
    ]
    assert_all_same(results, problem.run(recipe=recipe))


@each_recipe
def test_a_second_derivative_is_refused_not_dropped(recipe, problem):
    out = ng.grouped_mm(problem.x.requires_grad_(), problem.w, problem.offs, recipe=recipe)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out, problem.x, problem.grad, create_graph=True)


def test_a_forward_mode_derivative_is_refused_not_zero(problem):
    x, w, offs, *_ = problem
    with pytest.raises(NotImplementedError, match="needs reverse-mode autograd"):
        torch.func.jvp(lambda x: ng.grouped_mm(x, w, offs), (x,), (x,))
    with torch.device(x.device), forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ng.grouped_mm(forward_ad.make_dual(x, x), w, offs)


def test_a_tensor_that_outlived_a_transform_is_a_plain_one(problem):
    escaped = []
    torch.func.grad(lambda x: escaped.append(x * 1) or x.sum())(problem.x)
    for _ in range(3):
        assert torch.equal(ng.grouped_mm(escaped[0], *problem[1:3]), ng.grouped_mm(*problem[:3]))


def test_lazy_and_sparse_tensors_count_by_their_values(backend, device):
    problem = Problem.draw([20], 32, 32, device)
    negated = problem._replace(x=torch._neg_view(-problem.x), grad=torch._neg_view(-problem.grad))
    assert_all_same(negated.run(), problem.run())
    assert_all_same(problem._replace(grad=problem.grad.to_sparse()).run(), problem.run())
    # The derivative of sgn is a zero tensor without storage.
    ng.grouped_mm(problem.x.requires_grad_(), problem.w, problem.offs).sgn().sum().backward()
    assert not problem.x.grad.any()


@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(recipe, reentrant, problem):
    leaves = [tensor.clone().requires_grad_() for tensor in (problem.x, problem.w, problem.bias)]
    out = checkpoint(
        lambda x, w, bias: ng.grouped_mm(x, w, problem.offs, recipe=recipe, bias=bias),
        *leaves,
        use_reentrant=reentrant,
    )
    out.backward(problem.grad)
    assert_all_same([out, *(leaf.grad for leaf in leaves)], problem.run(recipe=recipe))


@each_recipe
def test_the_output_may_be_changed_in_place(recipe, problem):
    doubled = problem.run(lambda *args, **options: ng.grouped_mm(*args, **options).mul_(2), recipe=recipe)
    assert_all_same(doubled, [2 * result for result in problem.run(recipe=recipe)])


def test_warm_up_changes_no_gradient_or_random_state(problem):
    w, bias = problem.w.requires_grad_(), problem.bias.requires_grad_()
    state = torch.get_rng_state()
    ng.warm_up(w, bias=bias)
    assert (w.grad, bias.grad) == (None, None)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
@each_recipe
def test_nothing_waits_for_the_gpu(recipe, problem):
    want = problem.run(recipe=recipe)
    with forbidding_synchronization():
        got = problem.run(recipe=recipe)
        ng.linear(problem.x, problem.w[0].T, recipe=recipe)
        ng.quantize(problem.x, "fp8_1x128", dim=-2, offs=problem.offs)
    assert_all_same(got, want)


@pytest.mark.gpu
@each_recipe
def test_a_cuda_graph_replays_with_new_groups(recipe, problem):
    problem.run(recipe=recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem.run(recipe=recipe)
    problem.offs.copy_(problem.offs.new_tensor([1, 130, 150]))
    graph.replay()
    assert_all_same(results, problem.run(recipe=recipe))


@pytest.mark.gpu
@each_recipe
def test_a_new_thread_works_and_the_users_triton_allocator_survives(recipe, problem):
    import triton
    from triton.runtime import _allocation

    def allocator(size, alignment, stream):
        raise AssertionError("our kernels need no scratch memory")

    def in_thread(work):
        triton.set_allocator(allocator)
        return work(), _allocation._allocator.get()

    want = problem.run(recipe=recipe)
    leaves = [tensor.requires_grad_() for tensor in (problem.x, problem.w)]
    out = ng.grouped_mm(*leaves, problem.offs, recipe=recipe)

    def backward_alone():
        # On this thread, where the first thing that happens is the making of a TMA descriptor.
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(out, leaves, problem.grad)

    for work, wanted in ((backward_alone, want[1:3]), (functools.partial(problem.run, recipe=recipe), want)):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            results, surviving = pool.submit(in_thread, work).result()
        assert_all_same(results, wanted)
        assert surviving is allocator


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_recipe
def test_tensors_on_a_gpu_that_is_not_current(recipe, problem):
    elsewhere = Problem(*(tensor.to("cuda:1") for tensor in problem))
    assert_all_same(elsewhere.run(recipe=recipe), problem.run(recipe=recipe))
    assert torch.cuda.current_device() == 0
