"""The user's real configuration: specs, settings, and other environments."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import leantensor as lt
from leantensor.backends.node_providers import NodeProviders
from leantensor.backends.resolution import choose
from leantensor.backends.runner import Runner
from leantensor.backends.runtimes import onnx_runtime_settings as settings
from leantensor.backends.specs import format_spec, parse_options
from leantensor.graph.loader import load_graph
from leantensor.program.errors import BackendError, MissingBackendError
from tests.graph.building import dense_layer, model, node, tensor

X = np.float32([[1, -2, 3, -4]])


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("openvino:device=HETERO:GPU,CPU,threads=2", {"device": "HETERO:GPU,CPU", "threads": "2"}),
        ("openvino: device = 'HETERO:GPU,CPU' ", {"device": "HETERO:GPU,CPU"}),
        ('openvino:CACHE_DIR="a,b=c"', {"CACHE_DIR": "a,b=c"}),
        (r"onnxruntime:python=C:\it's\python.exe", {"python": r"C:\it's\python.exe"}),
        ("command:run='my tool' --fast=1", {"run": "'my tool' --fast=1"}),
    ],
)
def test_specs_are_parsed(spec, options):
    assert choose(spec).options == options


@given(st.dictionaries(st.sampled_from("ab"), st.text("a,='\" \\:\n", min_size=1)))
def test_any_value_can_be_written(options):
    assert parse_options(format_spec("x", options), {"a": str, "b": str}) == options


def test_settings_reach_onnx_runtime():
    options = choose(
        "onnxruntime:session.x64quantprecision=1,session.mlas.enable_gemm_fastmath_arm64_bfloat16=0,"
        "session.enable_mem_pattern=0,session.execution_mode=parallel,provider=Tensorrt,CUDA,"
        "provider.device_id=1,provider.CUDA.use_tf32=0"
    ).options
    chosen = settings.session_options(onnxruntime, options)
    assert chosen.get_session_config_entry("session.x64quantprecision") == "1"
    assert chosen.get_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16") == "0"
    assert (chosen.enable_mem_pattern, chosen.execution_mode.name) == (False, "ORT_PARALLEL")
    assert list(settings.providers_of(options).items()) == [
        ("TensorrtExecutionProvider", {"device_id": "1"}),
        ("CUDAExecutionProvider", {"use_tf32": "0"}),
    ]


def test_a_session_setting_changes_the_result():
    tiny = np.float32([1e-40])
    doubling = load_graph(model([node("Add", ["x", "x"], ["y"])], [tensor("x", [1])], ["y"]))
    results = []
    for spec in ("onnxruntime:session.set_denormal_as_zero=1", "onnxruntime"):
        with Runner(spec) as runner:  # The first setting would stay with a reused worker.
            results.append(runner.run(doubling, {"x": tiny})["y"][0])
    assert results == [0, 2 * tiny[0]]


def test_cuda_is_preloaded_only_for_its_providers(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append(1), raising=False)
    available = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    lt.GraphModel(dense_layer(), "onnxruntime")
    assert not calls
    lt.GraphModel(dense_layer(), "onnxruntime:provider=CUDA")
    assert calls


def test_nodes_that_fell_back_to_the_cpu_are_named():
    # This provider comes with the CPU's package, and has no kernels.
    with Runner("onnxruntime:provider=Azure+CPU,optimize=off") as runner:
        runner.run(load_graph(dense_layer()), {"x": X})
    assert runner.notes() == [
        "3 nodes fell back to the CPU, and did not test the device: 'add', 'matmul', 'relu'."
    ]


def test_a_provider_that_ran_nothing_passes_no_audit():
    report = lt.audit(dense_layer(), backend="onnxruntime:provider=Azure", strict=True)
    assert {(x.status, x.provider) for x in report.nodes} == {("unchecked", "CPU")}
    assert (report.verdict, report.ok) == ("incomplete", False)


def test_a_fused_node_on_the_cpu_is_not_taken_for_the_devices():
    nodes, providers = load_graph(dense_layer()).nodes, NodeProviders()
    providers.add(nodes, [("fused a", "CPU"), ("fused b", "CUDA")], [])
    assert set(providers.by_node().values()) == {"CPU"}
    providers.add(nodes, [("fused a", "CUDA"), ("relu", "CPU")], [])
    assert providers.by_node() == {"matmul": "CUDA", "add": "CUDA", "relu": "CPU"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("plugin=no_such,provider=QNN", "neither a library's file"),
        ("plugin=x", "needs its provider"),
    ],
)
def test_a_plug_in_that_cannot_be_used(options, said):
    with pytest.raises((ImportError, BackendError), match=said):
        lt.GraphModel(dense_layer(), f"onnxruntime:{options}")


def test_openvino_takes_its_properties():
    spec = "openvino:device=HETERO:CPU,INFERENCE_PRECISION_HINT=f32,PERFORMANCE_HINT=LATENCY"
    assert lt.audit(dense_layer(), backend=spec).verdict == "clean"
    with pytest.raises(ChildProcessError, match="NO_SUCH"):
        lt.audit(dense_layer(), backend="openvino:NO_SUCH=1")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("onnxruntime:library=/no/such.so", "refuses an option: .*such.so"),
        ("openvino:device=HETERO:Nope,CPU", "no device 'Nope'"),
        ("command", "needs a program"),
    ],
)
def test_a_bad_setting_is_not_held_against_the_model(spec, text):
    with pytest.raises(BackendError, match=text):
        lt.audit(dense_layer(), backend=spec)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment that has only NumPy and ONNX Runtime, and prints as it starts."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = folder / ours.relative_to(sys.prefix)
    for package in [*ours.glob("numpy*"), ours / "onnxruntime"]:
        (theirs / package.name).symlink_to(package)
    (theirs / "sitecustomize.py").write_text("print('welcome', flush=True)")
    check = [folder / "bin/python", "-I", "-c", "import ml_dtypes"]
    assert subprocess.run(check, capture_output=True).returncode
    return folder


def test_another_environment_needs_only_the_runtime_and_numpy(bare):
    spec = f"onnxruntime:python={bare}"
    assert lt.audit(dense_layer(), backend=spec).verdict == "clean"
    assert lt.audit(dense_layer(), backend="numpy", reference=spec).verdict == "clean"
    assert Runner(spec).kernels != Runner("onnxruntime").kernels
    assert Runner(f"onnxruntime:python={sys.executable}").kernels == Runner("onnxruntime").kernels


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4])
def test_narrow_types_cross_to_an_environment_that_lacks_them(bare, dtype):
    cast = node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)
    served = lt.GraphModel(
        model([cast], [tensor("x", [3], dtype)], ["y"]), f"onnxruntime:python={bare}"
    )
    for values in ([1, -2, 3], [0, 7, -8]):
        results = served.execute({"x": np.array(values, dtype)}, ["x", "y"])
        assert (results["x"].dtype, results["x"].tolist()) == (dtype, values)
        assert results["y"].tolist() == values


def test_an_environment_without_the_runtime_is_named(bare):
    with pytest.raises(MissingBackendError, match=r"for python=.*, openvino is not installed$"):
        lt.audit(dense_layer(), backend=f"openvino:python={bare}")


@pytest.mark.parametrize("program", ["true", "yes"])
def test_a_program_that_is_no_python_gives_one_line(program):
    with pytest.raises(ChildProcessError, match=r"^could not start a process .* python=[^\n]*$"):
        lt.audit(dense_layer(), backend=f"onnxruntime:python={program}")
