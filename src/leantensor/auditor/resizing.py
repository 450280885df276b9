"""Resize floors sizes and coordinates, so one float32 rounding can move either by a pixel."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from leantensor.arrays.dtypes import Array
from leantensor.auditor.freedom import attribute
from leantensor.auditor.reference import Step
from leantensor.graph.operators.standard.resizing import resize
from leantensor.graph.structure import Value

_TIE_WIDTH = 4 * 2.0**-24
_SCALES = 2  # the position of that input, from opset 11
_DEFAULTS = {
    "mode": "nearest",
    "coordinate_transformation_mode": "half_pixel",
    "nearest_mode": "round_prefer_floor",
}


def closest_resize(step: Step, got: list[Value]) -> Step:
    """The step with its ties settled as in `got`. Any other operator's is returned as it is."""
    if step.node.op_type != "Resize" or len(step.operands) <= _SCALES or not step.operator:
        return step
    assert step.results is not None
    (theirs,), (ours,) = got, step.results
    if not isinstance(theirs, np.ndarray) or theirs.ndim != ours.ndim:
        return step
    if theirs.shape != ours.shape:
        step = _settle_sizes(step, np.sign(np.subtract(theirs.shape, ours.shape)))
    return (
        _settle_pixels(step, theirs) if attribute(step, "mode", b"nearest") == b"nearest" else step
    )


def _settle_sizes(step: Step, directions: Array) -> Step:
    assert step.operator
    operands, scales = list(step.operands), step.operands[_SCALES]
    if scales is None or not scales.size:
        return step
    directions = directions[np.asarray(attribute(step, "axes", range(len(directions))))]
    # A power of two gives an exact product, which has no tie to settle.
    directions = np.where(np.frexp(scales)[0] == 0.5, 0, directions)
    operands[_SCALES] = (scales * (1 + _TIE_WIDTH * directions)).astype(scales.dtype)
    return replace(step, operands=operands, results=step.operator.run_exact(operands))


def _settle_pixels(step: Step, theirs: Array) -> Step:
    assert step.results is not None
    (ours,) = step.results
    if theirs.shape != ours.shape or np.array_equal(theirs, ours):
        return step
    attributes: dict[str, Any] = dict(_DEFAULTS)
    for each in step.node.proto.attribute:
        attributes[each.name] = each.s.decode() if each.s else helper.get_attribute_value(each)
    sides = [
        (0.0,) if before == after else (-_TIE_WIDTH, _TIE_WIDTH)
        for before, after in zip(step.operands[0].shape, ours.shape, strict=True)
    ]
    for nudges in itertools.product(*sides):
        candidate = resize(*step.operands, **attributes, nudges=nudges)
        ours = np.where(candidate == theirs, candidate, ours)
    return replace(step, results=[ours])
