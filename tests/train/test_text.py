import bz2
import dataclasses
import gzip
import lzma
import random
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train.presets import PRESETS
from narrowgauge.train.text import Text

SHORT = dataclasses.replace(PRESETS["tiny"], sequence_length=4, validation_sequences=3, batch_size=2)
CODECS = {"gz": gzip, "xz": lzma, "bz2": bz2}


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


@pytest.mark.parametrize("suffix", CODECS)
def test_a_compressed_file_gives_the_text_inside(suffix, tmp_path):
    # Streams that end within a chunk and span several, as parallel compressors write them.
    parts = [b"narrow", random.Random(0).randbytes(150_000), b"gauge"]
    (tmp_path / "plain").write_bytes(b"".join(parts))
    want = Text([tmp_path / "plain"], SHORT)
    for name in (f"text.{suffix}", "no suffix"):
        (tmp_path / name).write_bytes(b"".join(map(CODECS[suffix].compress, parts)) + bytes(8))
        got = Text([tmp_path / name], SHORT)
        assert (got.source.size, got.source.sha256) == (want.source.size, want.source.sha256)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("harm", ["cut", "magic", "first stream", "second stream"])
def test_a_damaged_compressed_file_is_refused(suffix, harm, text_file, tmp_path):
    stream = CODECS[suffix].compress(text_file.read_bytes())
    content = bytearray(2 * stream)
    if harm == "cut":
        del content[-3:]
    else:
        content[{"magic": 0, "first stream": 300, "second stream": len(stream) + 300}[harm]] ^= 0xFF
    (file := tmp_path / f"text.{suffix}").write_bytes(content)
    with pytest.raises(UserError, match=rf"text\.{suffix} is cut short, damaged or not"):
        Text([file], SHORT)


@pytest.mark.parametrize(
    ("format", "words"),
    [("zip", "a zip archive;"), ("tar", "a tar archive;"), ("gztar", "a tar archive within gzip")],
)
def test_an_archive_is_named(format, words, text_file, tmp_path_factory):
    archive = shutil.make_archive(tmp_path_factory.mktemp("archive") / "corpus", format, text_file.parent)
    with pytest.raises(UserError, match=f"is {words}"):
        Text([Path(archive)], SHORT)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("28b52ffd", "Zstandard data"),
        ("377abcaf271c0004", "a 7z archive"),
        ("504152311504", "a Parquet table"),
        ("4152524f57310000ffffffff", "an Arrow table"),
        ("ffffffff7000000010000000", "an Arrow table"),
    ],
)
def test_other_containers_are_named(start, words, tmp_path):
    (file := tmp_path / "corpus").write_bytes(bytes.fromhex(start) + bytes(range(100)))
    with pytest.raises(UserError, match=f"corpus is {words}; extract its text"):
        Text([file], SHORT)


@pytest.mark.parametrize("start", ["PK", "BZh9", "PAR1", "ARROW1", "7z", "m" * 257 + "ustard"])
def test_text_that_begins_like_a_container_is_text(start, tmp_path):
    (file := tmp_path / "corpus").write_text(start.ljust(300))
    assert Text([file], SHORT).source.size == 300


def test_the_default_text_is_the_sorted_standard_library(tmp_path, monkeypatch):
    for name in ["z.py", "a/b.py", "site-packages/c.py", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name * 10)
    (tmp_path / "dangling.py").symlink_to("nowhere")
    expected = Text([tmp_path / "a/b.py", tmp_path / "z.py"], SHORT)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert Text([], SHORT).source.sha256 == expected.source.sha256
