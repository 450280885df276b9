"""No command loses a file, or leaves half of one."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from leantensor.files.destinations import write_text
from tests.graph.building import dense_layer, save, save_with_external_data


@pytest.fixture
def files(command):
    save(dense_layer(), Path("m.onnx"))
    save_with_external_data(dense_layer(), Path("split"))
    Path("in").mkdir()
    Path("shards").mkdir()
    np.savez("in/a.npz", x=np.ones((2, 4), np.float32))
    save_file({"x": np.ones((2, 4), np.float32)}, "shards/1.safetensors")
    Path("shards/m.index.json").write_text('{"weight_map": {"x": "1.safetensors"}}')
    Path("link").symlink_to("split/data.bin")
    return lambda: {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "run split/model.onnx --output split/data.bin",
        "run split/model.onnx --dump link",
        "run m.onnx --inputs in --output in/a.npz",
        "audit split/model.onnx --json split/data.bin",
        "audit m.onnx --original split/model.onnx --html split/data.bin",
        "audit m.onnx --inputs in --json in/a.npz",
        "diff m.onnx split/model.onnx --json link",
        "diff shards in/a.npz --json shards/1.safetensors",
        "diff shards in/a.npz --json shards/m.index.json",
        "diff in/a.npz shards/m.index.json --json shards/1.safetensors",
    ],
)
def test_nothing_that_is_read_is_overwritten(command, files, arguments):
    before = files()
    status, _, (line,) = command(*arguments.split())
    assert (status, "would overwrite" in line) == (2, True)
    assert files() == before


@pytest.mark.parametrize(
    "arguments",
    ["audit m.onnx --backend numpy --inputs in --json in/r.json", "diff in in --json in/r.json"],
)
def test_an_old_report_beside_them_is_replaced(command, files, arguments):
    assert [command(*arguments.split())[0] for _ in range(2)] == [0, 0]


def run_into(stdout, arguments):
    command = [sys.executable, "-m", "leantensor", *arguments.split()]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, check=False)


@pytest.mark.parametrize(
    ("arguments", "status", "verdict"),
    [
        ("audit m.onnx --backend numpy --json r.json", 0, "clean"),
        ("diff in m.onnx --json r.json", 1, "different"),
        ("diff in in --json /dev/stdout", 0, None),
        ("--help", 0, None),
    ],
)
def test_a_closed_pipe_changes_nothing(files, arguments, status, verdict):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_into(writer, arguments)
    os.close(writer)
    assert (result.returncode, result.stderr) == (status, b"")
    if verdict:
        assert json.loads(Path("r.json").read_text())["verdict"] == verdict


@pytest.mark.parametrize(
    "arguments",
    ["audit m.onnx --backend numpy --json out", "diff in in --json out", "run m.onnx --output out"],
)
def test_files_are_written_before_anything_is_printed(command, files, monkeypatch, arguments):
    written = []
    monkeypatch.setattr(
        "rich.console.Console.print", lambda *_: written.append(Path("out").exists())
    )
    command(*arguments.split())
    assert set(written) == {True}


@pytest.mark.parametrize(
    ("ending", "is_nameless"),
    [
        (signal.SIGTERM, True),
        (signal.SIGKILL, True),
        (signal.SIGTERM, False),
        (signal.SIGHUP, False),
    ],
)
def test_a_signal_leaves_the_old_file_and_nothing_else(tmp_path, ending, is_nameless):
    script = f"""
import os, signal
from leantensor.files.destinations import replacing
if not {is_nameless}:
    del os.O_TMPFILE
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with replacing("out") as stream:
    stream.write(b"new")
    signal.raise_signal({int(ending)})
"""
    (tmp_path / "out").write_text("old")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False)
    assert result.returncode == -ending
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"out": "old"}


def test_a_report_to_standard_output_is_appended_to_a_log(files):
    Path("log").write_text("earlier\n")
    with open("log", "ab") as log:
        run_into(log, "diff in in --json /dev/stdout")
    lines = Path("log").read_text().splitlines()
    assert (lines[:2], lines[-1][:5]) == (["earlier", "{"], "same:")


def test_a_file_is_copied_where_it_cannot_be_linked(tmp_path, monkeypatch):
    monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    write_text(tmp_path / "out", "new")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"out": "new"}


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (tmp_path / "out").touch(0o600)
    write_text(tmp_path / "out", "new")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
