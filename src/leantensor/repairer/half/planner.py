"""Which nodes have to stay in float32, whatever the error on the inputs that were seen."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from onnx import TensorProto, defs

from leantensor.arrays.dtypes import FLOAT32, DType, float_info, kind_of
from leantensor.backends.protocol import import_runtime
from leantensor.backends.registry import is_installed
from leantensor.graph.element_types import onnx_type_of
from leantensor.program.error_models import Arithmetic
from leantensor.repairer.half.survey import Ranges, Seen

HEADROOM = 4  # so that a square still fits when its input doubles

TOO_LARGE = "its values do not fit, or leave too little headroom"
TOO_SMALL = "it handles a tiny value, such as an epsilon"
COUNTS = "it computes with positions or sizes, which must stay exact"
COMPARES = "it compares with an exact value, such as a marker for missing data"
UNSUPPORTED = "the operator has no narrower form"
BETWEEN = "it only moves values between nodes that stay"

_LEAST_STEPS = 64  # A constant with fewer of the type's smallest steps is off by up to 1%.
_CARRY_MASKS = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Sum", "Clip")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_CARRY_FLOORS = ("Add", "Max", "Clip", "Sum")
_SET_THEIR_TYPE = ("dtype", "output_dtype", "output_datatype")


class Slots(NamedTuple):
    """The inputs and outputs of a node that become narrow if the node does."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def mask_value(dtype: DType) -> float:
    """Two masks and a score can be added without overflow."""
    return float(dtype.type(0.45 * float(float_info(dtype).max)))


def only_moves(seen: Seen) -> bool:
    is_cast = seen.node.op_type in ("Cast", "CastLike") and bool(seen.reads and seen.writes)
    return is_cast or seen.model.arithmetic is Arithmetic.MOVES


class Planner:
    def __init__(self, survey: Ranges, opsets: Mapping[str, int], dtype: DType) -> None:
        self._survey, self._dtype = survey, dtype
        self._info = float_info(dtype)
        self.nodes = {
            name: x
            for name, x in survey.nodes.items()
            if (x.reads or x.writes) and x.node.op_type != "Constant"
        }
        found = {name: _slots(x, opsets, dtype) for name, x in self.nodes.items()}
        self.slots = {name: x for name, x in found.items() if x}
        self._readers: dict[str, list[Seen]] = defaultdict(list)
        for seen in self.nodes.values():
            for name in seen.reads:
                self._readers[name].append(seen)
        self._writers = {name: x for x in self.nodes.values() for name in x.writes}
        self._large = set(self._too_large())

    def needed(self) -> dict[str, str]:
        """The nodes that stay, each with the reason."""
        reasons = {name: UNSUPPORTED for name in self.nodes if name not in self.slots}
        reasons |= dict.fromkeys(self._counting(), COUNTS)
        reasons |= {name: COMPARES for name, x in self.nodes.items() if self._compares_exactly(x)}
        for tensors, reason in ((set(self._too_small()), TOO_SMALL), (self._large, TOO_LARGE)):
            for name, seen in self.nodes.items():
                if not tensors.isdisjoint(seen.reads + seen.writes):
                    reasons[name] = reason
        return reasons

    def spans(self, kept: Collection[str], wide_outputs: Collection[str]) -> set[str]:
        """`kept`, and the nodes that would only put a pair of Casts between two of them."""
        spans, fed = set(kept), set[str]()
        for name, seen in self.nodes.items():
            writers = (self._writers[x].node.name for x in seen.reads if x in self._writers)
            is_moving = only_moves(seen) or seen.node.op_type == "Cast"
            if is_moving and all(x in spans or x in fed for x in writers):
                fed.add(name)
        for name, seen in reversed(self.nodes.items()):
            wanted = [x.node.name in spans for y in seen.writes for x in self._readers[y]]
            wanted += [True for x in seen.writes if x in wide_outputs]
            # A table that is looked up stays narrow, and the rows are widened.
            is_lookup = (
                seen.node.op_type.startswith("Gather")
                and seen.node.inputs[0] in self._survey.constants
            )
            is_cast = seen.node.op_type == "Cast"
            if (name in fed and any(wanted) and not is_lookup) or (
                is_cast and wanted and all(wanted)
            ):
                spans.add(name)
        return spans

    def bytes_to_keep(self, name: str) -> int:
        return sum(self._survey.constants.get(x, 0) for x in self.nodes[name].reads) // 2

    def masks_are_outweighed(self) -> bool:
        """Whether a clamped mask meets values so large that it might fail to hide them."""
        masked = self._masks()
        for seen in self.nodes.values():
            if _carries_masks(seen) and not masked.isdisjoint(seen.reads):
                if not self._large.isdisjoint(set(seen.reads) - masked):
                    return True
                masked.update(seen.writes)
        return False

    def _compares_exactly(self, seen: Seen) -> bool:
        """Rounding makes neighbours equal. Only zero has none."""
        peaks, constants = self._survey.peaks, self._survey.constants
        fixed = [peaks.get(x, 0) for x in seen.reads if x in constants]
        is_equality = seen.node.op_type == "Equal" and not fixed
        return seen.node.op_type in COMPARISONS and (is_equality or any(fixed))

    def _masks(self) -> set[str]:
        value = mask_value(self._dtype)
        return {x for x in self._survey.constants if self._survey.peaks.get(x) == value}

    def _too_large(self) -> Iterator[str]:
        peaks, largest = self._survey.peaks, float(self._info.max)
        crowded = {name for name, x in peaks.items() if x > largest / HEADROOM}
        steady = self._masks() | (crowded & self._survey.constants.keys())  # These never grow.
        for seen in self.nodes.values():
            causes = crowded.intersection(seen.reads)
            if causes and causes <= steady and _carries_masks(seen):
                steady.update(seen.writes)
        yield from (x for x in crowded if x not in steady or peaks[x] > largest)
        yield from (name for name, x in self._survey.stretched.items() if x > largest)

    def _too_small(self) -> Iterator[str]:
        """An epsilon matters on inputs that were not seen, for as far as it is all there is."""
        peaks, constants = self._survey.peaks, self._survey.constants
        least = _LEAST_STEPS * float(self._info.smallest_subnormal)
        normal, largest = float(self._info.smallest_normal), float(self._info.max)
        floors = {x: peaks[x] for x in constants if 0 < peaks[x] < normal}
        for seen in self.nodes.values():
            own = [floors[x] for x in seen.reads if x in floors]
            op_type = seen.node.op_type
            if own and (op_type in _CARRY_FLOORS or only_moves(seen)):
                floors |= (
                    dict.fromkeys(seen.writes, min(own))
                    if min(own) < least or only_moves(seen)
                    else {}
                )
            elif own and op_type == "Sqrt":
                floors |= dict.fromkeys(seen.writes, math.sqrt(own[0]))
            elif own and 1 / min(own) > largest and _inverts(seen, floors, constants):
                yield from seen.writes
        yield from (name for name, x in floors.items() if x < least)
        yield from (name for name, x in peaks.items() if 0 < x < normal and name not in constants)

    def _counting(self) -> Iterator[str]:
        """Floats made from integers, on their way to an integer, a scale or an angle."""
        counted, constants = set[str](), self._survey.constants
        for seen in self.nodes.values():
            source = seen.inputs[0] if seen.inputs else None
            is_count = (
                seen.node.op_type == "Cast" and source is not None and kind_of(source) == "integer"
            )
            varying = [x for x in seen.reads if x not in constants]
            if (
                is_count
                or seen.node.op_type == "Range"
                or (varying and counted.issuperset(varying))
            ):
                counted.update(seen.writes)
        counted.update(x for x in self._writers if x in constants)
        exact: set[str] = set()
        for name, seen in reversed(self.nodes.items()):
            own = counted.intersection(seen.reads)
            narrow = self.slots.get(name, Slots(frozenset(), frozenset())).inputs
            exact.update(
                own.intersection(x for at, x in enumerate(seen.node.inputs) if at not in narrow)
            )
            result = seen.outputs[0]
            makes_integers = (
                seen.node.op_type == "Cast" and result is not None and kind_of(result) == "integer"
            )
            is_end = own and (makes_integers or seen.node.op_type in ("Sin", "Cos"))
            if is_end or not exact.isdisjoint(seen.writes):
                exact.update(own)
                yield name


def _carries_masks(seen: Seen) -> bool:
    return seen.node.op_type in _CARRY_MASKS or only_moves(seen)


def _inverts(seen: Seen, floors: Collection[str], constants: Collection[str]) -> bool:
    inputs = seen.node.inputs
    if seen.node.op_type == "Div":
        return inputs[0] in constants and inputs[1] in floors
    return seen.node.op_type in ("Reciprocal", "Pow")


def _slots(seen: Seen, opsets: Mapping[str, int], dtype: DType) -> Slots | None:
    """None if the operator cannot be narrowed."""
    node = seen.node
    schema = _schema(node.op_type, node.domain, opsets[node.domain])
    sets_type = any(x.name in _SET_THEIR_TYPE for x in node.payload.attribute)
    has_source = seen.reads or node.op_type in ("Cast", "ConstantOfShape")
    # A scale in a narrow type would move every level.
    is_quantising = "QuantizeLinear" in node.op_type or "DequantizeLinear" in node.op_type
    if schema is None or sets_type or is_quantising or not (has_source and seen.is_plain):
        return None
    wanted = f"tensor({TensorProto.DataType.Name(onnx_type_of(dtype)).lower()})"
    allowing = {x.type_param_str for x in schema.type_constraints if wanted in x.allowed_type_strs}

    def narrowed(formals: list[Any], dtypes: tuple[DType | None, ...]) -> frozenset[int]:
        singles = (at for at, x in enumerate(dtypes) if x is not None and x == FLOAT32)
        return frozenset(
            x for x in singles if _type_of(formals[min(x, len(formals) - 1)]) in allowing
        )

    inputs, outputs = narrowed(schema.inputs, seen.inputs), narrowed(schema.outputs, seen.outputs)
    return Slots(inputs, outputs) if outputs or (inputs and not seen.writes) else None


def _type_of(formal: Any) -> str:
    return str(getattr(formal, "type_str", None) or formal.typeStr)


def _schema(op_type: str, domain: str, opset: int) -> Any:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return _runtime_schemas().get((domain, op_type))


@functools.cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    """Those of ONNX Runtime's own operators, which only it can supply."""
    if not is_installed("onnxruntime"):
        return {}
    state = import_runtime("onnxruntime").capi._pybind_state
    return {(x.domain, x.name): x for x in state.get_all_operator_schema()}
