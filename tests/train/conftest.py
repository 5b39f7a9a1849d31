import random

import pytest

from narrowgauge.train import loop
from narrowgauge.train.presets import PRESETS

from .launching import TEST_PRESETS


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    """Smaller presets, and no plot after each save. The command's tests draw it."""
    for name, preset in TEST_PRESETS.items():
        monkeypatch.setitem(PRESETS, name, preset)
    monkeypatch.setattr(loop, "plot_runs", lambda folders, file: file.touch())


@pytest.fixture
def text_file(tmp_path):
    words = ["narrow", "gauge", "expert", "token", "scale", "block", "router", "kernel"]
    file = tmp_path / "text.txt"
    file.write_text(" ".join(random.Random(0).choices(words, k=1000)))
    return file
