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
