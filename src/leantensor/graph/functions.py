"""Replace each call of a model's local functions by the function's nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper
from onnx.checker import MAXIMUM_PROTOBUF

from leantensor.graph.opsets import mark_if_changed, upgrade_marked
from leantensor.graph.structure import canonical_domain, local_names, subgraphs
from leantensor.program.errors import LimitError, ModelError

_MOST_NODES, _DEEPEST_CALL = 250_000, 100


def inline_functions(model: ModelProto) -> ModelProto:
    """The model without functions, and with the newest opsets that any of them names.

    `model` is used up. Raises LimitError if it would grow too large.
    """
    inliner = _Inliner(model)
    inliner.check_size(model.graph.node)
    inliner.expand_graph(model.graph, _opsets_of(model), 0)
    model.ClearField("functions")
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*x) for x in inliner.opsets.items())
    return upgrade_marked(model)


class _Inliner:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {
            (canonical_domain(x.domain), x.name, x.overload): x for x in model.functions
        }
        self.opsets: dict[str, int] = {}
        for owner in (model, *model.functions):
            for domain, version in _opsets_of(owner).items():
                self.opsets[domain] = max(version, self.opsets.get(domain, version))
        self._taken = local_names(model.graph).union(
            *(local_names(body) for node in _walk(model.graph.node) for body in subgraphs(node))
        )
        self._calls = self._nodes = self._bytes = 0

    def check_size(self, nodes: Iterable[NodeProto]) -> None:
        """Refuse at once what would take long to find out by expanding."""
        known: dict[int, int] = {}

        def count(nodes: Iterable[NodeProto], trail: tuple[int, ...]) -> int:
            total = 0
            for function in filter(None, map(self._callee, _walk(nodes))):
                key = id(function)
                if key in trail:
                    raise ModelError(
                        f"its local function {function.name!r} calls itself, "
                        "so it cannot be inlined"
                    )
                _check_limits(depth=len(trail) + 1)
                if key not in known:
                    known[key] = len(function.node) + count(function.node, (*trail, key))
                total += known[key]
            return total

        _check_limits(nodes=count(nodes, ()))

    def expand_graph(self, graph: GraphProto, opsets: Mapping[str, int], depth: int) -> None:
        nodes = list(self._expand(graph.node, opsets, depth))
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _expand(
        self, nodes: Iterable[NodeProto], opsets: Mapping[str, int], depth: int
    ) -> Iterator[NodeProto]:
        for node in nodes:
            for body in subgraphs(node):
                self.expand_graph(body, opsets, depth)
            if function := self._callee(node):
                _check_limits(depth=depth + 1)
                inner = {**opsets, **_opsets_of(function)}
                yield from self._expand(self._instantiate(function, node), inner, depth + 1)
            else:
                mark_if_changed(node, opsets, self.opsets)
                yield node

    def _callee(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((canonical_domain(node.domain), node.op_type, node.overload))

    def _instantiate(self, function: FunctionProto, call: NodeProto) -> Iterator[NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"a call of {function.name!r} has more inputs or outputs than it")
        self._calls += 1
        scope = call.name.rpartition("/")[2] or f"{function.name}_{self._calls}"
        given = dict.fromkeys(["", *function.input], "")
        given.update(zip(function.input, call.input, strict=False))
        passed_through = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and given.setdefault(formal, actual) != actual:
                passed_through.append(helper.make_node("Identity", [given[formal]], [actual]))

        @cache
        def rename(name: str) -> str:
            return given[name] if name in given else self._fresh(f"{scope}/{name}")

        attributes = {x.name: x for x in (*function.attribute_proto, *call.attribute)}
        for template in function.node:
            node = NodeProto()
            node.CopyFrom(template)
            _bind(node, rename, attributes)
            if node.name or call.name:
                node.name = f"{call.name or scope}/{node.name or node.op_type}"
            if not node.metadata_props:
                node.metadata_props.extend(call.metadata_props)
            # A graph that is passed as an attribute can multiply in ways that no count foresees.
            self._nodes += sum(1 for _ in _walk([node]))
            self._bytes += node.ByteSize()
            _check_limits(nodes=self._nodes, size=self._bytes)
            yield node
        yield from passed_through

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name = f"{name}_{self._calls}"
        self._taken.add(name)
        return name


def _bind(
    node: NodeProto, rename: Callable[[str], str], attributes: Mapping[str, AttributeProto]
) -> None:
    """Give a function's node the tensors and the attributes of one call."""
    node.input[:] = map(rename, list(node.input))
    node.output[:] = map(rename, list(node.output))
    for body in subgraphs(node):
        sparse = [item.values for item in body.sparse_initializer]
        for value in (*body.input, *body.output, *body.value_info, *body.initializer, *sparse):
            value.name = rename(value.name)
        for inner in body.node:
            _bind(inner, rename, attributes)
    for position, attribute in reversed(list(enumerate(node.attribute))):
        name, source = attribute.name, attribute.ref_attr_name
        if source in attributes:
            attribute.CopyFrom(attributes[source])
            attribute.name = name
        elif source:
            del node.attribute[position]


def _walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from _walk(body.node)


def _opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {canonical_domain(opset.domain): opset.version for opset in owner.opset_import}


def _check_limits(*, nodes: int = 0, size: int = 0, depth: int = 0) -> None:
    if nodes > _MOST_NODES:
        raise LimitError(f"its local functions expand past the limit of {_MOST_NODES:,} nodes")
    if size > MAXIMUM_PROTOBUF // 2:
        raise LimitError("its local functions expand past the limit of 1 GiB")
    if depth > _DEEPEST_CALL:
        raise LimitError(f"its local functions nest past the limit of {_DEEPEST_CALL} calls")
