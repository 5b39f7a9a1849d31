"""The run is saved whatever becomes of its output."""

import signal
from functools import partial

import pytest

from narrowgauge.train import checkpoint

from . import mishaps
from .launching import Launcher

pytestmark = pytest.mark.xdist_group("terminal")


@pytest.fixture(scope="module")
def launch():
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.mark.parametrize(
    ("ranks", "how", "number"),
    [
        (1, "pipe", signal.SIGINT),
        (1, "pipe", None),
        (1, "terminal", signal.SIGHUP),
        (1, "closed", signal.SIGHUP),
        (2, "pipe", signal.SIGHUP),
    ],
)
def test_a_run_outlives_its_terminal(ranks, how, number, launch, text_file, tmp_path):
    options = ["--preset", "micro", "--device", "cpu", "--steps", 3, "--out", tmp_path / "run"]
    exits = launch(ranks, text_file, *options, around=partial(mishaps.lose_terminal, how, number))
    assert [each.status for each in exits] == [128 + number if number else 0] * ranks
    assert checkpoint.load_metrics(tmp_path / "run/checkpoint.safetensors").steps_taken == (
        2 if number else 3
    )
