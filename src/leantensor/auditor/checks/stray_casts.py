"""A node that gets two float types is invalid. The cause is the Cast that brought the odd one."""

from collections import Counter

from leantensor.arrays.dtypes import DType
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import Walk
from leantensor.program.error_models import Arithmetic


def stray_cast(subject: Subject, invalid: Step) -> Step | None:
    """The one from which an operand has another type than most of the model's values."""
    sizes = Counter[DType]()
    for value in filter(is_float, subject.given.values()):
        sizes[value.dtype] += value.size
    floats = {name: x.dtype for name, x in invalid.values.items() if is_float(x)}
    if len(set(floats.values())) < 2:
        return None
    odd = min(floats, key=lambda name: sizes[floats[name]])
    origins: dict[str, Step] = {}
    for step in Walk(subject):
        if step.node is invalid.node:
            break
        earlier = [origins[x] for x in step.node.reads if x in origins]
        is_cast = step.model.converts and step.model.arithmetic is Arithmetic.DISCRETE
        for name, value in step.written.items():
            if is_float(value) and value.dtype == floats[odd] and (earlier or is_cast):
                origins[name] = earlier[0] if earlier else step
    return origins.get(odd)
