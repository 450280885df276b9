import json
from pathlib import Path

import pytest

from leantensor.cli.main import run_command


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run in an empty folder; gives the exit status and the lines of stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(*arguments):
        status = run_command(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return status, out.splitlines(), err.splitlines()

    return run


@pytest.fixture
def diff(command, monkeypatch):
    """Gives the exit status, the output, and the JSON's tensors by name."""
    monkeypatch.setattr("leantensor.files.blocks.BLOCK_BYTES", 256)

    def run(*options, paths=("a", "b")):
        status, out, err = command("diff", *paths, "--json", "out.json", *options)
        assert err == []
        tensors = json.loads(Path("out.json").read_text())["tensors"]
        return status, "\n".join(out), {x["name"]: x for x in tensors}

    return run


@pytest.fixture
def trouble(command):
    def run(*arguments):
        status, out, err = command("diff", *arguments)
        assert (status, out, len(err)) == (2, [], 1)
        return err[0]

    return run
