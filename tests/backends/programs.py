"""The runtimes that are not Python packages."""

import os
import sys
from pathlib import Path

import pytest

# `make test` installs it into the virtual environment's folder.
_HAS_WEB = Path(sys.prefix, "node_modules", "onnxruntime-web").is_dir()
WEB = f"onnxruntime-web:path={sys.prefix}"
needs_web = pytest.mark.skipif(not (_HAS_WEB or os.environ.get("CI")), reason="no npm install")

PROGRAM = """
import json, os, sys
import numpy as np, onnxruntime
model, given, written = sys.argv[1:]
manifest = json.load(open(f"{given}/manifest.json"))
feeds = {
    x["name"]: np.fromfile(f"{given}/{x['file']}", x["dtype"], offset=x["offset"])
    .reshape(x["shape"])
    for x in manifest["inputs"]
}
results = onnxruntime.InferenceSession(model).run(None, feeds)
EDIT
for output, array in zip(manifest["outputs"], results):
    np.save(f"{written}/{output['file']}", array)
"""


def command(folder, edit=""):
    """The spec of a program that runs ONNX Runtime, and then `edit` on its `results`."""
    path = folder / "my runtime.py"
    path.write_text(PROGRAM.replace("EDIT", edit))
    return f"command:run={sys.executable} '{path}'"
