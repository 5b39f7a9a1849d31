"""What each collective should give, worked out from all ranks' inputs in one place."""

import torch

import narrowgauge as ng


def draw(ranks, *shape, dtype=torch.bfloat16, seed=0):
    """A tensor for each rank."""
    x = torch.randn(ranks, *shape, generator=torch.Generator().manual_seed(seed))
    return list((x if dtype.is_floating_point or dtype.is_complex else x * 50).to(dtype))


def rounded(x, wire):
    """x after crossing a wire as one message, in float32."""
    if wire is None:
        return x
    length = 32 if wire == "mxfp8" else 128
    blocks = torch.nn.functional.pad(x.flatten().float(), (0, -x.numel() % length)).view(-1, length)
    if wire == "int8":
        factor = torch.tensor(127.0) / blocks.abs().amax(1, keepdim=True).clamp(min=1e-12)
        values = (blocks.double() * factor).round().float() * (1 / factor)
    else:
        cast = (
            ng.quantize(blocks, "fp8_1x128") if wire == "fp8" else ng.quantize(blocks, "mxfp8", rule="floor")
        )
        values = cast.dequantize()
    return values.flatten()[: x.numel()].view(x.shape)


def combined(xs, op):
    """In rank order, and in at least float32."""
    xs = [x.float() if x.itemsize == 2 else x for x in xs]
    if op in ("max", "min"):
        return getattr(torch.stack(xs), f"a{op}")(0)
    return sum(xs) / len(xs) if op == "avg" else sum(xs)


def expected(name, xs, *, wire=None, op="sum", dim=0, scatter_dim=0, gather_dim=0, src=0):
    """Each rank's result."""
    ranks = range(len(xs))

    def sent_to(rank, dim):
        return [rounded(x.tensor_split(len(xs), dim)[rank], wire) for x in xs]

    if name == "all_reduce":
        results = [rounded(combined([rounded(x, wire) for x in xs], op), wire)] * len(xs)
    elif name == "all_gather":
        results = [torch.cat([torch.atleast_1d(rounded(x, wire)) for x in xs], dim)] * len(xs)
    elif name == "reduce_scatter":
        results = [combined(sent_to(rank, dim), op) for rank in ranks]
    elif name == "all_to_all":
        results = [torch.cat(sent_to(rank, scatter_dim), gather_dim) for rank in ranks]
    else:
        results = [xs[src]] * len(xs)
    return [result.to(xs[0].dtype) for result in results]


def expected_ragged(xs, table, capacity, wire=None):
    messages = [x[: sum(splits)].split(splits) for x, splits in zip(xs, table, strict=True)]
    results = []
    for rank, x in enumerate(xs):
        rows = torch.cat([rounded(sent[rank], wire).to(x.dtype) for sent in messages])
        results.append(torch.cat([rows, rows.new_zeros(capacity - len(rows), *x.shape[1:])]))
    return results


def as_symmetric(x, group):
    """A copy that starts part of the way into its allocation."""
    memory = ng.comm.empty(x.numel() + 64, dtype=x.dtype, device=x.device, group=group)
    return memory[64:].view(x.shape).copy_(x)


def call(group, x, *others, name, symmetric=False, **options):
    """For `world.run`."""
    function = getattr(ng.comm, name, None) or getattr(ng.fused, name)
    return function(as_symmetric(x, group) if symmetric else x, *others, group=group, **options)


def call_and_differentiate(group, inputs, grads, *, name, **options):
    """`inputs` are by keyword. Returns a result for each of `grads`, then the inputs' gradients."""
    function = getattr(ng.comm, name, None) or getattr(ng.fused, name)
    leaves = {key: x.detach().requires_grad_() for key, x in inputs.items() if x.is_floating_point()}
    out = function(**inputs | leaves, group=group, **options)
    out = out[: len(grads)] if isinstance(out, tuple) else (out.wait() if hasattr(out, "wait") else out,)
    return [*out, *torch.autograd.grad(out, list(leaves.values()), grads)]
