import subprocess
import sys

import leantensor


def test_version_lists_backends_and_devices(command):
    status, out, _ = command("--version")
    assert (status, out[0]) == (0, f"leantensor {leantensor.__version__}")
    assert [line.split()[1] for line in out[1:]] == [
        "numpy",
        "onnxruntime",
        "openvino",
        "opencv",
        "tract",
        "onnxruntime-web",
        "cpu",
        "gpu",
    ]
    assert "CPUExecutionProvider" in out[2]


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from leantensor.cli.main import run_command; run_command(['--help']);"
        "print({'numpy', 'onnx', 'llvmlite', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
