"""Outputs recorded from other projects. They are not part of this one, and their tests skip without them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

FOLDER = Path(os.environ.get("NARROWGAUGE_GOLDEN") or Path(__file__).parents[3] / "shared" / "golden")


_ABSENT = "no golden data: set NARROWGAUGE_GOLDEN to the folder that holds {}"


def path(file):
    if not (FOLDER / file).exists():
        pytest.skip(_ABSENT.format(file))
    return FOLDER / file


def cases(file):
    """A pytest parameter for each case in a file: its name, and its fields as tensors."""
    if not (FOLDER / file).exists():
        reason = _ABSENT.format(file)
        return [pytest.param(None, None, marks=pytest.mark.skip(reason=reason), id="absent")]
    found = {}
    with np.load(FOLDER / file) as arrays:
        for key, array in arrays.items():
            name, field = key.split("/")
            tensor = torch.from_numpy(array)
            if field in ("x_bf16", "x_f32"):
                field, tensor = "x", tensor.view(torch.bfloat16) if field == "x_bf16" else tensor
            found.setdefault(name, {})[field] = tensor
    return [pytest.param(name, fields, id=name) for name, fields in found.items()]


def names(folder):
    """For parametrize: its recordings, without their suffix. Or else one, which `path` will skip."""
    return sorted(file.stem for file in (FOLDER / folder).glob("*.npz")) or ["0_absent"]
