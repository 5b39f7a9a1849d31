import sys

import pytest

from narrowgauge.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `narrowgauge` in an empty folder. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["narrowgauge", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
