"""A fine-tuned layer, over many steps of changing length."""

import random
import statistics

import torch

import narrowgauge as ng
from narrowgauge.runtime.context import watching_launches
from support.adapted import Adapted
from support.compare import assert_all_near, assert_all_same
from support.layers import TOLERANCE
from support.replaying import never_replaying, planning_on

FAMILY, FORMAT = "gemma", "fp8_128x128"


def test_each_length_keeps_its_bits_and_memory_stays_flat(device, is_soaking):
    on_gpu, chance = device.type == "cuda", random.Random(0)
    most, width, lengths, steps = (4096, 512, 20, 200) if on_gpu else (60, 128, 2, 4)
    lengths, steps = (10 * lengths, 10_000) if is_soaking else (lengths, steps)
    whole = Adapted.draw(FAMILY, most, width, width, 8 if on_gpu else 2, 2, device)

    def first(tokens):
        by_token = {name: getattr(whole.layer, name)[:tokens] for name in ("x", "ids", "weights", "grad")}
        return whole._replace(layer=whole.layer._replace(**by_token))

    batches = [first(tokens) for tokens in chance.sample(range(most // 4, most), lengths)]
    memory, replays = [], set()
    with ng.backend("hopper" if on_gpu and torch.cuda.get_device_capability()[0] == 9 else "triton"):
        with never_replaying():
            answers = [batch.run(FAMILY, FORMAT) for batch in batches]
        for batch, answer in zip(batches, answers, strict=True):
            assert_all_near(answer, batch.exact(FAMILY, FORMAT), TOLERANCE["fp8"])
        with planning_on(device), watching_launches(lambda launched: replays.add(launched.is_replayed)):
            for step in range(steps):
                index = chance.randrange(lengths) if step >= lengths else step
                assert_all_same(batches[index].run(FAMILY, FORMAT), answers[index])
                if on_gpu:
                    memory.append(torch.cuda.memory_allocated())
    assert True in replays
    if on_gpu:
        # A single reading may include a step's last tensors, which autograd's thread has yet to drop.
        start, *later = (statistics.median(memory[at : at + lengths]) for at in range(0, steps, lengths))
        print(f"allocated: {start:,.0f} bytes, later at most {max(later):,.0f}; at any step {max(memory):,}")
        assert max(later) <= start + 2**20
