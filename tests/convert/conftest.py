import os

import pytest

from elaunch.cli import checkpoint
from elaunch.protocol.errors import UsageError


class Command:
    """Runs `elaunch checkpoint` in this process, so that the libraries are imported only once."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line, code=0):
        self._capsys.readouterr()
        assert checkpoint.main(line.split()) == code
        return "".join(self._capsys.readouterr())

    def refuses(self, line):
        """Return the message, and check that nothing was left behind."""
        before = sorted(os.listdir())
        with pytest.raises(UsageError) as caught:
            self(line)
        assert sorted(os.listdir()) == before
        return str(caught.value)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The command would set it for later tests.
    return Command(capsys)
