"""What the audit relies on when it runs a graph."""

import itertools

import numpy as np
import pytest

from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph
from leantensor.program.errors import BackendError, UnsupportedError
from tests.graph.building import model, node, tensor

NEGATING = load_graph(model([node("Neg", ["x"], ["y"])], [tensor("x", [2])], ["y"]))
FEEDS = {"x": np.float32([1, 2])}
ALL = ["numpy", "onnxruntime", "openvino"]


def test_a_function_keeps_its_type_and_cannot_damage_the_feeds():
    def careless(path, feeds):
        assert load_graph(path).output_names == ("y",)
        feeds["x"] *= -1
        return {"y": feeds["x"].astype(np.float64)}

    result = Runner(careless).run(NEGATING, FEEDS)["y"]
    assert (result.tolist(), result.dtype, FEEDS["x"].tolist()) == ([-1, -2], np.float64, [1, 2])


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda *_: {}, "returned no output 'y'"),
        (lambda *_: [1], "returned list, not a dict"),
        (lambda *_: {"y": "text"}, "'y' is str, not an array"),
        (lambda _, feeds: feeds["z"], "KeyError: 'z'"),
    ],
)
def test_a_broken_function_gives_one_line(function, text):
    with pytest.raises(BackendError, match=text) as caught:
        Runner(function).run(NEGATING, FEEDS)
    assert type(caught.value) is BackendError


@pytest.mark.parametrize("backend", ALL)
def test_a_lacking_operator_is_told_from_a_wrong_shape(backend):
    x = [tensor("x", [2])]
    foreign = model([node("Odd", ["x"], ["y"], domain="far")], x, ["y"], domains=["far"])
    misshapen = model([node("Add", ["x", "w"], ["y"])], x, ["y"], {"w": np.float32([1, 2, 3])})
    with Runner(backend) as runner:
        with pytest.raises(UnsupportedError):
            runner.run(load_graph(foreign), FEEDS)
        with pytest.raises(BackendError) as caught:
            runner.run(load_graph(misshapen), FEEDS)
    assert type(caught.value) is BackendError


@pytest.mark.parametrize(("period", "kept"), [(1, 1), (3, 3), (100, 8)])
def test_repeated_runs_keep_the_distinct_results(period, kept):
    values = itertools.cycle(range(period))
    runner = Runner(lambda *_: {"y": np.float32([next(values), np.nan])})
    results = runner.run_repeatedly(NEGATING, FEEDS, ["y"], 30)
    assert [result["y"][0] for result in results] == list(range(kept))


def test_levels_rise_and_share_their_kernels():
    with Runner("onnxruntime:threads=1") as runner:
        seen = {level: other.kernels for level, other in runner.levels()}
    assert list(seen) == ["off", "basic", "extended", "all"]
    assert set(seen.values()) == {Runner("onnxruntime").kernels}
    assert Runner("openvino:precision=f32").kernels != Runner("openvino:precision=bf16").kernels
    assert list(Runner("numpy").levels()) == []
