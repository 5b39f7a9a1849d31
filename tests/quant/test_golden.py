import pytest
import torch

import narrowgauge as ng
from support import golden
from support.compare import assert_same_bits

BLOCKS = {"1x128": ("fp8_1x128", -1), "128x1": ("fp8_1x128", -2), "128x128": ("fp8_128x128", -1)}


@pytest.mark.parametrize("transposed", [False, True], ids=["as_recorded", "transposed"])
@pytest.mark.parametrize(("name", "case"), golden.cases("formats/fp8_block.npz"))
def test_matches_the_peers_bit_for_bit(name, case, transposed, backend, device):
    rule, block, _ = name.split("_")
    format, dim = BLOCKS[block]
    rows, columns = case["x"].shape
    # Zero columns change no scale, and widen the odd cases to what Hopper's own kernel takes.
    x = torch.nn.functional.pad(case["x"], (0, -columns % 16, 0, -rows % 16)).to(device)
    if transposed:
        q = ng.quantize(x.T.contiguous(), format, dim=-3 - dim, rule=rule)
    else:
        q = ng.quantize(x, format, dim=dim, rule=rule)

    data = (q.data.T if transposed else q.data).view(torch.uint8)[:rows, :columns].cpu()
    assert not ((data ^ case["data"]) & case.get("data_care", 255)).any()
    want = case["scale"] if dim == -1 else case["scale"].T
    assert_same_bits(q.scale[: len(want)], want)
