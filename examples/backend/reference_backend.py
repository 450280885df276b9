from collections.abc import Callable

import onnx
from onnx.reference import ReferenceEvaluator

from leantensor.backends import Backend, Model

REPRODUCER = """
from onnx.reference import ReferenceEvaluator

def load(path, inputs, outputs):
    return lambda feeds: ReferenceEvaluator(path).run(outputs, feeds)
"""


class Reference(Backend):
    version = onnx.__version__

    def load(self, model: Model) -> Callable:
        session = ReferenceEvaluator(str(model.path))
        return lambda feeds: dict(zip(model.outputs, session.run(None, feeds), strict=True))

    @classmethod
    def reproducer(cls, options: dict[str, str]) -> str:
        return REPRODUCER
