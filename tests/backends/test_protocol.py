"""Backends of other packages, found by their entry points."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import leantensor as lt
from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph
from leantensor.program.errors import BackendCrashError, MissingBackendError
from tests.graph.building import dense_layer

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "backend" / "reference_backend.py"
PLUGINS = """
import ctypes, os
from reference_backend import Reference

class Moody(Reference):
    option_values = {"mood": ("crash", "hang", "chatty", "exit", "terse")}

    def load(self, model):
        mood = self.options["mood"]
        os.write(1, b"\\\\0rubbish" * 10_000)
        if mood == "crash": ctypes.string_at(0)
        if mood == "hang": ctypes.PyDLL(None).sleep(100)
        if mood == "exit": raise SystemExit(0)
        return (lambda feeds: {}) if mood == "terse" else super().load(model)

def plain(path, feeds):
    return {"y": feeds["x"] * 2}
"""
ENTRY_POINTS = """[leantensor.backends]
onnx-reference = reference_backend:Reference
moody = plugins:Moody
plain = plugins:plain
absent = no_such_module:Backend
"""
FEEDS = {"x": np.ones((1, 4), np.float32)}


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(EXAMPLE, folder)
    (folder / "plugins.py").write_text(PLUGINS)
    (info := folder / "plugins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


def test_the_docs_show_the_example_that_is_installed():
    assert EXAMPLE.read_text() in (ROOT / "docs" / "backends.md").read_text()


@pytest.mark.parametrize("spec", ["onnx-reference", "moody:mood=chatty"])
def test_a_registered_backend_is_audited(spec, capfd):
    report = lt.audit(dense_layer(), backend=spec)
    assert (report.verdict, report.backend) == ("clean", spec)
    assert capfd.readouterr() == ("", "")


def test_an_entry_point_may_be_a_function():
    with Runner("plain") as runner:
        assert runner.run(load_graph(dense_layer()), FEEDS)["y"].tolist() == [[2] * 4]


@pytest.mark.parametrize(("mood", "text"), [("crash", "SIGSEGV"), ("hang", "hangs")])
def test_a_registered_backend_cannot_take_the_audit_along(mood, text, monkeypatch):
    monkeypatch.setenv("LEANTENSOR_HANG_SECONDS", "1")
    with Runner(f"moody:mood={mood}") as runner, pytest.raises(BackendCrashError, match=text):
        runner.run(load_graph(dense_layer()), FEEDS)


@pytest.mark.parametrize(
    ("spec", "kind", "text"),
    [
        ("moody:mood=terse", ChildProcessError, "it returned no output 'y'"),
        ("moody:mood=exit", ChildProcessError, "it tried to exit"),
        ("absent", MissingBackendError, "No module named 'no_such_module'"),
        ("moodi", ValueError, "did you mean 'moody'"),
    ],
)
def test_a_broken_backend_gives_one_line(spec, kind, text):
    with pytest.raises(kind, match=text) as caught:
        lt.audit(dense_layer(), backend=spec)
    assert "\n" not in str(caught.value)


def test_a_worker_imports_nothing_but_numpy():
    runtimes = Path(lt.__file__).with_name("backends") / "runtimes"
    modules = ["worker.main", *(f"runtimes.{path.stem}" for path in runtimes.glob("[a-z]*.py"))]
    script = "import sys; before = set(sys.modules);"
    script += "".join(f"import leantensor.backends.{name};" for name in modules)
    script += "print(*(sys.modules.keys() - before))"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert {x for x in packages if not re.match("_|cython", x)} == {"leantensor", "numpy"}
