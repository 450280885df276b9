"""Short chains of nodes, as a runtime would fuse them.

A small error in such a chain drowns in a narrow type's rounding, or is lost in an ArgMax, so the
outputs do not show it. It shows at the end of the chain itself.
"""

from leantensor.auditor.checks.nodes import Survey
from leantensor.auditor.subject import Subject
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node

_LONGEST = 8
_MOST_CHAINS, _MOST_IF_COSTLY = 256, 64
_SMALL_MODEL_BYTES = 16 * 2**20


def chains_of(subject: Subject, survey: Survey) -> list[list[Node]]:
    """Of a large model, only the first of those that have the same operators and shapes."""
    ends = (x for x in subject.nodes if x.name in survey.shapes)
    chains = [x for x in (_chain(subject, survey, end) for end in ends) if len(x) > 1]
    chains = [x for x in chains if not all(_only_moves(subject, y) for y in x)]
    most = _MOST_IF_COSTLY if subject.is_costly else _MOST_CHAINS
    if len(chains) > most or survey.result_bytes > _SMALL_MODEL_BYTES:
        kinds = {(survey.shapes[x[-1].name], *(y.op_type for y in x)): x for x in chains[::-1]}
        chains = [x for x in chains if x in kinds.values()]
    return chains[:most]


def _only_moves(subject: Subject, node: Node) -> bool:
    return subject.model_of(node).arithmetic is Arithmetic.MOVES


def _chain(subject: Subject, survey: Survey, end: Node) -> list[Node]:
    """Back to the last quantiser or product, or to a tensor that other nodes need too."""
    program, chain = subject.program, [end]
    for node in chain:
        for name in (x for x in node.reads if x in program.writers and x not in survey.constants):
            writer = program.writers[name]
            model = subject.model_of(writer)
            is_inner = name not in subject.outputs and {*program.readers[name]} <= {*chain}
            is_before = model.arithmetic is Arithmetic.QUANTIZES or (
                subject.model_of(node).multiplies and not model.converts
            )
            is_wanted = (is_inner or model.converts) and not is_before
            if is_wanted and writer not in chain and len(chain) < _LONGEST:
                chain.append(writer)
    return sorted(chain, key=program.positions.__getitem__)
