import dataclasses
import sysconfig

import numpy as np
import pytest
import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train.presets import PRESETS
from narrowgauge.train.text import Text

SHORT = dataclasses.replace(PRESETS["tiny"], sequence_length=4, validation_sequences=3, batch_size=2)


@pytest.mark.parametrize("size", [50, 99, 100, 151, 256])
def test_training_reaches_everything_but_the_validation_windows(size, tmp_path):
    # Each byte is its own position.
    (tmp_path / "positions").write_bytes(bytes(range(size)))
    text = Text([tmp_path / "positions"], SHORT)
    windows = torch.cat(list(text.validation_batches()))
    batches = torch.cat([text.training_batch(0, step) for step in range(1500)])
    held_out, trained = set(windows.flatten().tolist()), set(batches.flatten().tolist())
    assert not held_out & trained
    assert len(held_out | trained) > size - len(windows)
    assert len(held_out) <= size / 10
    assert np.diff(windows[:, -1].numpy(), prepend=-1).tolist() == [size // len(windows)] * len(windows)
    assert (batches.diff() == 1).all()


def test_a_batch_depends_on_the_seed_and_the_step_alone(text_file):
    first, second = (Text([text_file], PRESETS["tiny"]) for _ in range(2))
    first.training_batch(0, 0)
    assert torch.equal(first.training_batch(1, 2), second.training_batch(1, 2))
    for seed, step in [(1, 3), (2, 2), (2, 1)]:
        assert not torch.equal(first.training_batch(1, 2), first.training_batch(seed, step))


def test_files_may_be_short_as_long_as_their_total_is_not(tmp_path):
    (tmp_path / "half").write_bytes(b"x" * 25)
    assert Text([tmp_path / "half"] * 2, SHORT).source.size == 50
    with pytest.raises(UserError, match="needs 50 bytes; got 25"):
        Text([tmp_path / "half"], SHORT)


def test_the_default_text_is_the_sorted_standard_library(tmp_path, monkeypatch):
    for name in ["z.py", "a/b.py", "site-packages/c.py", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name * 10)
    (tmp_path / "dangling.py").symlink_to("nowhere")
    expected = Text([tmp_path / "a/b.py", tmp_path / "z.py"], SHORT)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert Text([], SHORT).source.sha256 == expected.source.sha256
