"""The search for inputs."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor.auditor.explore.space import Space
from leantensor.auditor.explore.variations import VALUES
from tests.auditor.planting import computing, replacing
from tests.cli.conftest import command  # noqa: F401
from tests.graph.building import dense_layer, model, node, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"
MISSED = [
    "ov_hardmax_ties", "ort_int_div_mul", "ov_lstm_dynamic_lengths", "ov_int64_add",
    "ov_softplus_underflow", "ort_matmulnbits_outlier", "ort_int4_matmul_outlier",
    "fp16_overflow_without_original", "fp16_epsilon_raised",
]  # fmt: skip


def audit_case(name, **options):
    case, original = (
        json.loads((CASES / name / "case.json").read_text()),
        CASES / name / "original.onnx",
    )
    given = {"backend": case["backend"], "original": original if original.exists() else None}
    return case, lt.audit(CASES / name / "model.onnx", **given, **options)


def spying(seen):
    def run(path, feeds):
        seen.extend([feeds] * (len(onnx.load(path).graph.output) == 1))
        return lt.GraphModel(path).execute(feeds)

    return run


@pytest.mark.parametrize("name", MISSED)
def test_a_real_bug_that_generated_inputs_miss_is_found_and_replays(name, tmp_path):
    case, report = audit_case(name, explore=24 if "softplus" in name else 8)
    found = next(x for x in report.culprits if set(x.nodes) & set(case["culprits"]))
    assert "does not show on the generated inputs" in str(report)
    (saved,) = (
        x for x in report.save_inputs(tmp_path).exploration.failing if x.label == found.found_on
    )
    assert found.nodes in [x.nodes for x in audit_case(name, inputs=saved.file)[1].culprits]


def test_values_that_the_model_cannot_take_are_replaced_and_never_blamed():
    case, report = audit_case("ort_reshape_as_shape", explore=2)
    assert [(x.kind, x.nodes) for x in report.culprits] == [("fusion", case["culprits"])]
    assert report.exploration.skipped


def test_a_loud_frame_is_no_fault_and_a_wrong_quiet_one_is():
    assert audit_case("clean_stft_rank2", explore=8)[1].verdict == "clean"
    feeds = dict(np.load(CASES / "clean_stft_rank2/inputs.npz"))
    feeds["x"][:, :20] *= 1000
    quiet = replacing("STFT", lambda _, y: [y[0] * np.float32([1] * 36 + [1.001])[:, None, None]])
    assert lt.audit(CASES / "clean_stft_rank2/model.onnx", feeds, backend=quiet).culprits


def test_a_fault_at_some_sizes_is_shrunk_to_the_smallest():
    def tail(_, results):
        return [results[0] + (np.arange(len(results[0])) >= 16)[:, None].astype(np.float32)]

    assert "--explore" in lt.audit(dense_layer(), backend=replacing("Relu", tail)).next_step
    report = lt.audit(dense_layer(), backend=replacing("Relu", tail), explore=20)
    assert [(x.nodes, x.found_on) for x in report.culprits] == [(["relu"], "x as [17, 4]")]
    assert 1 in report.exploration.sizes["batch"]
    assert "x as [17, 4]" in report.to_html()


def test_a_fault_on_the_own_inputs_is_said_to_be_so_and_is_named_once():
    report = lt.audit(dense_layer(), backend=replacing("Relu", lambda x, _: x), explore=6)
    assert ([x.found_on for x in report.culprits], report.exploration.failing) == ([None], [])
    assert "It shows on the generated inputs" in str(report)


def test_the_seed_fixes_the_search_and_the_figures_are_of_the_own_inputs():
    first, second, other, plain = (
        lt.audit(dense_layer(), backend="numpy", explore=n, seed=seed)
        for n, seed in ((40, 0), (40, 0), (40, 1), (0, 0))
    )
    assert first.to_json() == second.to_json()
    assert (first.verdict, len(first.exploration.sets)) == ("clean", 40)
    assert first.exploration.sets != other.exploration.sets
    assert (first.outputs, first.nodes) == (plain.outputs, plain.nodes)
    assert {"MatMul: an outlier", "MatMul: an axis of 1"} <= set(first.exploration.reached)


def test_given_inputs_stay_plausible():
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Mul", ["rows", "mask"], ["kept"]),
        node("Add", ["kept", "x"], ["y"]),
    ]
    inputs = [
        tensor("ids", ["b", "n"], np.int64),
        tensor("mask", ["b", "n"]),
        tensor("x", ["b", "n"]),
    ]
    rng, seen = np.random.default_rng(0), []
    given = {"ids": rng.integers(5, 50, (2, 9)), "mask": np.ones((2, 9), np.float32)}
    given["x"] = rng.uniform(3, 4, (2, 9)).astype(np.float32)
    proto = model(nodes, inputs, ["y"], {"table": np.arange(50, dtype=np.float32)})
    report = lt.audit(proto, given, backend=spying(seen), explore=30)
    assert (report.verdict, report.exploration.skipped) == ("clean", 0)
    assert all(set(x["ids"].flat) <= set(given["ids"].flat) for x in seen)
    assert all(set(x["mask"].flat) <= {0, 1} and x["mask"].any(1).all() for x in seen)
    assert all(0 < x["x"].min() <= x["x"].max() <= 8 for x in seen)
    assert any(not x["mask"].all() for x in seen)


@pytest.mark.parametrize(
    ("nodes", "dtype", "reason"),
    [
        ([node("Reshape", ["x", "pairs"], ["y"])], np.float32, "cannot run"),
        ([node("Exp", ["x"], ["y"])], np.float32, "not finite"),
        ([node("Mul", ["x", "x"], ["y"])], np.int32, "overflows its integers"),
        ([node("Abs", ["x"], ["n"]), node("ConstantOfShape", ["n"], ["y"])], np.int64, "huge"),
    ],
)
def test_what_the_model_cannot_take_is_skipped_and_counted(nodes, dtype, reason):
    output = tensor("y", None, np.int32 if dtype == np.int32 else np.float32)
    given = [tensor("x", [2] if dtype == np.int64 else ["n"], dtype)]
    report = lt.audit(
        model(nodes, given, [output], {"pairs": [-1, 2]}), backend="numpy", explore=26
    )
    assert report.culprits == []
    assert reason in " ".join(report.exploration.reasons)
    assert f"{report.exploration.skipped} skipped" in str(report)


@pytest.mark.parametrize(
    ("made", "inputs", "given"),
    [
        (node("Pow", ["a", "b"], ["y"]), [tensor(x, [4], np.int64) for x in "ab"], None),
        (node("Mod", ["a", "b"], ["y"]), [tensor(x, [9], np.int64) for x in "ab"], None),
        (
            node("AveragePool", ["x"], ["y"], kernel_shape=[2], strides=[2]),
            [tensor("x", [1, 1, "n"])],
            None,
        ),
        (node("Pad", ["x", "pads"], ["y"], mode="reflect"), [tensor("x", [1, 1, "n"])], None),
        (
            node("Resize", ["x", "", "scales"], ["y"], mode="linear"),
            [tensor("x", [1, 1, 2, 3]), tensor("scales", [4])],
            {
                "x": np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3),
                "scales": np.float32([1, 1, 2, 3]),
            },
        ),
    ],
    ids=["Pow", "Mod", "AveragePool", "Pad", "Resize"],
)
def test_a_runtime_is_not_blamed_for_what_no_format_defines(made, inputs, given):
    output = tensor("y", None, np.int64 if made.op_type in ("Pow", "Mod") else np.float32)
    report = lt.audit(
        model([made], inputs, [output], {"pads": [0, 0, 4, 0, 0, 4]}), given, explore=8
    )
    assert report.verdict == "clean", str(report)


def test_a_search_that_is_cut_short_is_not_clean():
    report = lt.audit(
        dense_layer(), backend=computing(lambda _, x, run: run(x)), explore=10**6, time_limit=1
    )
    assert (report.partial, report.verdict) == (True, "incomplete")


def test_the_command_saves_the_inputs_beside_the_report_and_its_replay_fails(command):  # noqa: F811
    Path("out").mkdir()
    Path("out/failing-inputs-1.npz").write_text("mine")
    status, out, _ = command(
        "audit", CASES / "ort_int_div_mul/model.onnx", "--explore", 4, "--json", "out/r.json"
    )
    saved = json.loads(Path("out/r.json").read_text())
    assert (status, saved["exploration"]["failing"][0]["file"]) == (1, "out/failing-inputs-2.npz")
    assert out[-1].strip() == saved["command"]
    status, out, _ = command(*shlex.split(saved["command"])[1:])
    assert (status, "leantensor repair" in out[-1]) == (1, True)


@pytest.mark.parametrize("count", [-1, 1.5, True, "3"])
def test_a_bad_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="explore is"):
        lt.audit(dense_layer(), explore=count)


@given(st.integers(1, 40), st.integers(1, 5), st.sampled_from(VALUES), st.integers(0, 99))
def test_resized_and_changed_inputs_keep_their_meaning(length, rows, change, seed):
    example = {
        "x": np.linspace(-1, 1, 12, dtype=np.float16).reshape(2, 6),
        "position_ids": np.tile(np.arange(6), (2, 1)),
        "lengths": np.int32([6, 4]),
        "mask": np.ones((2, 7), bool),
    }
    axes = {
        "n": [("x", 1), ("position_ids", 1)],
        "n + 1": [("mask", 1)],
        "b": [(x, 0) for x in example],
    }
    space = Space(example, axes, lambda *_: ())
    feeds = space.resized(example, {"n": length, "b": rows})
    for name in (x for x, use in space.uses.items() if use in change.uses):
        feeds[name] = change.of(feeds[name], space.uses[name], np.random.default_rng(seed))
    assert [x.dtype for x in feeds.values()] == [x.dtype for x in example.values()]
    assert (feeds["x"].shape, feeds["mask"].shape) == ((rows, length), (rows, length + 1))
    assert (feeds["position_ids"] == np.arange(length)).all()
    assert 1 <= feeds["lengths"].min() <= feeds["lengths"].max() <= length


@given(st.integers(1, 40))
def test_a_mask_of_another_length_keeps_its_padding_on_one_side(length):
    mask = np.array([[1] * 7, [1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1]])
    space = Space({"mask": mask}, {"n": [("mask", 1)]}, check=None)
    full, right, left = space.resized(space.example, {"n": length})["mask"].tolist()
    assert (full, right, left) == ([1] * length, sorted(right, reverse=True), sorted(left))
    assert right[0] == left[-1] == 1
    assert length < 7 or right[-1] == left[0] == 0
