import errno

import pytest
import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train import checkpoint
from narrowgauge.train import metrics as metrics_module
from narrowgauge.train.metrics import Metrics
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.settings import Flags
from narrowgauge.train.text import Source

METRICS = Metrics(
    settings=Flags().with_defaults(on_gpu=False),
    text=Source([], 1000, "0" * 64),
    device="cpu",
    device_name="CPU",
    backend="reference",
    loss=[5.5, 0.1 + 0.2],
    gradient_norm=[1.0, 2.0],
    validation_loss=[(2, 4.5)],
)
STATE = {"model/w": torch.arange(6.0).view(2, 3), "optimizer/w/step": torch.tensor(2.0)}


def save(folder):
    path = folder / "checkpoint.safetensors"
    checkpoint.save_checkpoint(path, METRICS, STATE, Ranks())
    return path


def assert_intact(path):
    assert checkpoint.load_metrics(path) == METRICS
    torch.testing.assert_close(dict(checkpoint.load_state(path)), STATE, rtol=0, atol=0)


def test_round_trip(tmp_path):
    assert_intact(save(tmp_path))


def test_a_checkpoint_has_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "plain").touch()
    assert save(tmp_path).stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_flipped_bit_anywhere_is_detected(tmp_path):
    path = save(tmp_path)
    content = path.read_bytes()
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(UserError):
            assert_intact(path)


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_truncation_is_detected(length, tmp_path):
    path = save(tmp_path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="damaged, cut short"):
        checkpoint.load_metrics(path)


@pytest.mark.parametrize(("module", "version"), [(checkpoint, "3"), (metrics_module, 3)])
def test_a_newer_version_is_refused(module, version, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "VERSION", version)
        path = save(tmp_path)
    with pytest.raises(UserError, match="version 3; this narrowgauge reads 1"):
        checkpoint.load_metrics(path)


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    path = save(tmp_path)

    def fill_the_disk(tensors, file, header):
        file.write_bytes(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        save(tmp_path)
    assert_intact(path)
    assert list(tmp_path.iterdir()) == [path]
