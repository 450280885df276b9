"""Make the worker of ONNX Runtime misbehave."""

import pytest

from tests.graph.building import model, node, tensor

STUB = """
import ctypes, os, signal, sys
if any(x.endswith(":OnnxRuntime") for x in sys.orig_argv):
    from leantensor.backends.runtimes.onnx_runtime import OnnxRuntime as Backend
    from leantensor.graph.loader import load_graph
    def load(self, model, real=Backend.load):
        graph = load_graph(model.path)
        if {condition}:
            with open({log!r}, "a") as log:
                print(os.getpid(), file=log)
            print("noise", file=sys.stderr)
            {action}
        return real(self, model)
    Backend.load = load
"""
HANG = "ctypes.PyDLL(None).sleep(100)"  # holds the interpreter's lock, as a runtime may
HOLDS_SIN = "any(b'Sin' in x.payload.SerializeToString() for x in graph.nodes)"


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Makes workers misbehave. Gives a file that lists the process of each incident."""

    def install(action, condition=HOLDS_SIN):
        log = tmp_path / "incidents"
        stub = STUB.format(action=action, condition=condition, log=str(log))
        (tmp_path / "sitecustomize.py").write_text(stub)
        monkeypatch.syspath_prepend(tmp_path)
        return log

    return install


def chain(length=40):
    types = ["Sin" if n == length // 2 else "Neg" for n in range(length)]
    nodes = [node(x, [f"t{n}"], [f"t{n + 1}"], name=f"{x}{n}") for n, x in enumerate(types)]
    return model(nodes, [tensor("t0", [4])], [f"t{length}"])
