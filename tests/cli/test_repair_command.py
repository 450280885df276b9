import gc
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import leantensor as lt
from tests.repairer.models import CASES, by_reference, error, normal, parse

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "repair-1.json"
TO_HALF = ("repair", "m.onnx", "--inputs", "x.npz", "--to", "float16", "--backend", "numpy")


@pytest.fixture
def model(command):
    model = parse(
        """g (float[batch, 64] x) => (float[batch, 64] y) {
            h = MatMul(x, w) a = Add(h, offset) y = Sub(a, offset) }""",
        w=normal(64, 64, scale=0.1),
        offset=np.float32(1000),
    )
    model.graph.node[1].name = "<script>[red]"
    model.doc_string, model.producer_name, model.graph.node[0].doc_string = "about", "me", "a node"
    onnx.helper.set_model_props(model, {"licence": "none"})
    onnx.save(model, "m.onnx")
    np.savez("x.npz", x=normal(3, 64))
    return model


def keys(data, prefix=""):
    if isinstance(data, list):
        return {key for item in data for key in keys(item, prefix)}
    items = data.items() if isinstance(data, dict) else ()
    return {key for name, x in items for key in (prefix + name, *keys(x, f"{prefix}{name}."))}


def test_it_says_what_changed_and_writes_json_and_a_page(command, model):
    status, out, _ = command(*TO_HALF, "-o", "o.onnx", "--json", "r.json", "--html", "r.html")
    assert (status, out[0]) == (0, "CONVERTED: the new model passes a fresh audit")
    assert out[1].startswith("changed   <script>[red] and 1 more: kept in float32")
    assert {"limit", "trade", "error", "size", "time", "wrote"} <= {x[:10].strip() for x in out}
    report, stored = json.loads(Path("r.json").read_text()), json.loads(SAMPLE.read_text())
    assert (report["format"], report["block_list"]) == (stored["format"], stored["block_list"])
    assert keys(stored) <= keys(report)
    assert report["audit"]["model"] == "o.onnx"
    page = Path("r.html").read_text("utf-8")
    assert "<script" not in page
    assert page.count("<circle") == 2 * len(report["trade"]) > 2
    assert sorted(x.name for x in Path().iterdir()) == [
        "m.onnx",
        "o.onnx",
        "r.html",
        "r.json",
        "x.npz",
    ]


def test_metadata_dynamic_shapes_and_external_data_survive(command, model):
    feeds = {"x": normal(5, 64)}
    expected = by_reference(model, feeds)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin")
    Path("out").mkdir()
    assert command(*TO_HALF, "-o", "out/o.onnx")[0] == 0
    gc.collect()  # Windows removes no file that is still mapped
    Path("weights.bin").unlink()
    assert Path("out/o.onnx.data").stat().st_size == 64 * 64 * 2
    new = onnx.load("out/o.onnx")
    assert (new.doc_string, new.producer_name) == ("about", "me")
    assert new.metadata_props == model.metadata_props
    assert [x.doc_string for x in new.graph.node if x.op_type == "MatMul"] == ["a node"]
    assert error(by_reference(new, feeds), expected) < 0.01


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["-o", "m.onnx"], "the output would overwrite a file that is read as the model"),
        (["-o", "w"], "external data would overwrite a file that is read as the model"),
        (["-o", "x.npz"], "read as the inputs"),
        (["-o", "o.onnx", "--json", "o.onnx"], "--json would overwrite the output"),
        (["-o", "no/o.onnx"], "its folder does not exist"),
        (["-o", "."], "it is a folder"),
        (["-o", "o.onnx", "--to", "int8"], "to is 'int8'; allowed are 'float16' and 'bfloat16'"),
        (["-o", "o.onnx", "--original", "m.onnx"], "cannot be given together"),
        (["-o", "o.onnx", "--max-error", "-1"], "max_error is -1.0"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_touched(command, model, options, text):
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.data")
    before = {x: x.read_bytes() for x in Path().iterdir()}
    status, out, err = command(*TO_HALF, *options)
    assert (status, out, len(err)) == (2, [], 1)
    assert text in err[0]
    assert {x: x.read_bytes() for x in Path().iterdir()} == before


def test_the_function_never_overwrites_its_model(model):
    with pytest.raises(ValueError, match="would overwrite"):
        lt.repair("m.onnx", output="m.onnx")


def test_what_cannot_be_mended_exits_1_and_says_what_remains(command):
    folder = CASES / "model_baked_reshape"
    status, out, _ = command(
        "repair", folder / "model.onnx", "--inputs", folder / "inputs.npz", "-o", "o.onnx"
    )
    assert (status, out[0][:10]) == (1, "NOT MENDED")
    assert any(x.startswith("remains   /Reshape") for x in out)


def test_a_time_limit_cuts_the_search_short(command, model):
    _, out, _ = command(*TO_HALF, "-o", "o.onnx", "--time-limit", "0.001")
    assert out[0].startswith("The time limit cut the search short")
    onnx.checker.check_model("o.onnx")
