"""From a spec such as `openvino:precision=f32` to an engine."""

from leantensor.backends.builtin import BuiltinEngine
from leantensor.backends.engine import Engine
from leantensor.backends.hosted import Choice, LocalEngine
from leantensor.backends.registry import BUILT_IN, target_of
from leantensor.backends.remote import RemoteEngine
from leantensor.backends.specs import name_in, parse_options
from leantensor.backends.targets import load_target


def resolve_backend(spec: str, *, isolated: bool = False) -> Engine:
    """The engine for a spec: in a worker process if `isolated`, or if it names another Python.

    Raises ValueError for a bad spec. Then, or when a worker starts, MissingBackendError if the
    runtime is not installed, and BackendError if it lacks the provider or device.
    """
    name = name_in(spec)
    if name in BUILT_IN:
        parse_options(spec, {})
        return BuiltinEngine(name)
    choice = choose(spec)
    return RemoteEngine(choice) if isolated or choice.python else LocalEngine(choice)


def choose(spec: str) -> Choice:
    """Find a runtime's class and check its options. The runtime itself is not imported."""
    name = name_in(spec)
    target = target_of(name)
    backend = load_target(target)
    options = parse_options(spec, {**backend.option_values, "python": str})
    return Choice(name, backend, options, target)
