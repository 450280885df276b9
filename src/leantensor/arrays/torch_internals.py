"""Every private name of PyTorch that we use. Importing this imports torch, and probes them.

A name that is gone gives way to a public one, or to the cautious answer, and calls are only slower.
The audits of a module need a few that have no public form: they then say which one is missing.
"""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
probed: dict[str, bool] = {}  # whether each name was found
_NEEDED_BY_AUDITS: list[str] = []


def _find(name: str, otherwise: Any = None, trial: Callable[[Any], object] | None = None) -> Any:
    """`torch.<name>`, unless it is gone or its `trial` fails."""
    try:
        found = pkgutil.resolve_name(f"torch.{name}")
        probed[name] = trial is None or bool(trial(found))
    except Exception:  # whatever a changed signature raises
        probed[name] = False
    return found if probed[name] else otherwise


def _needed(name: str) -> Any:
    _NEEDED_BY_AUDITS.append(name)
    return _find(name)


def _require(names: Sequence[str], user: str) -> None:
    if missing := [x for x in names if not probed[x]]:
        raise ImportError(
            f"{user} needs torch.{missing[0]}, which torch {torch.__version__} lacks; "
            "install an earlier release of torch, or a later one of leantensor"
        )


def _always(*_: object) -> bool:
    return True


def _never(*_: object) -> bool:
    return False


# Who is watching. If that cannot be told, every call goes through torch's dispatcher.

count_modes = _find("_C._len_torch_dispatch_stack", _always)
_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included", _always)
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch")
are_transforms_active = _find("_C._are_functorch_transforms_active", _always)
is_tracing = _find("_C._get_tracing_state", torch.jit.is_tracing)  # type: ignore[attr-defined]
_HAS_LEVEL = _find("autograd.forward_ad._current_level") is not None
_HAS_EXPORT_FLAG = _find("compiler._is_exporting_flag") is not None
_transforms = _find("_C._functorch.get_interpreter_stack")
_TransformType = _find("_C._functorch.TransformType")
_forward_ad = torch.autograd.forward_ad


def is_pre_dispatch() -> bool:
    return _PRE_DISPATCH is None or bool(_is_key_included(_PRE_DISPATCH))


def may_be_in_forward_mode() -> bool:
    return not _HAS_LEVEL or _forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether what is recorded must later run without leantensor."""
    # Inside `torch.compile`, torch 2.8 takes `is_exporting()` to be true.
    flag = torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()
    return bool(flag or torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def is_deriving(tensors: Sequence[Tensor]) -> bool:
    """Whether one of `torch.func`'s derivatives is being taken."""
    if _transforms and _TransformType:
        return bool(are_transforms_active()) and _has_deriving_transform()
    return any(unwrapped(x) is not x for x in tensors)


def _has_deriving_transform() -> bool:
    return any(x.key() in (_TransformType.Grad, _TransformType.Jvp) for x in _transforms() or ())


# As `torch.compiler.assume_constant_result`, which would spend seconds on importing the compiler.
_has_deriving_transform._dynamo_marked_constant = True  # type: ignore[attr-defined]
# Unlike the public one, this imports the compiler only when the function is called.
_disable = _find("_disable_dynamo", torch.compiler.disable)


def never_compiled(function: _Function) -> _Function:
    return _disable(function)  # type: ignore[no-any-return]


# What a tensor holds.

outside_transforms = _find("_C._DisableFuncTorch", nullcontext)
_is_functional = _find("_is_functional_tensor", _never)
_sync, _from_functional = _find("_sync"), _find("_from_functional_tensor")
is_zero_tensor = _find("Tensor._is_zerotensor", _never)


def unwrapped(tensor: Tensor) -> Tensor:
    """What the innermost transform has wrapped, or else the tensor itself."""
    return torch.func.debug_unwrap(tensor, recurse=False)


def inside_wrapper(tensor: Tensor) -> Tensor | None:
    """The tensor of the same values that this one stands for, if there is one."""
    if not _is_functional(tensor):
        inner = unwrapped(tensor)  # that of a `vmap` has one more axis
        return inner if inner is not tensor and inner.shape == tensor.shape else None
    if not (_sync and _from_functional):
        return None
    _sync(tensor)
    return _from_functional(tensor)  # type: ignore[no-any-return]


def handle_of(tensor: Any) -> int | None:
    """The address of the C++ object behind a tensor."""
    return getattr(tensor, "_cdata", None)


def identity_of(storage: Any) -> int:
    return int(handle_of(storage) or storage.data_ptr())


def local_part_of(sharded: Any) -> Any:
    """A DTensor's own tensor, without history."""
    if (local := getattr(sharded, "_local_tensor", None)) is not None:
        return local
    with torch.no_grad():
        return sharded.to_local()


def jagged_layout_of(nested: Any) -> tuple[Any, Any, Any]:
    """Its ragged axis, and the least and the most entries along that, if they are known."""
    ragged = next(n for n, size in enumerate(nested.shape) if not isinstance(size, int))
    least, most = (getattr(nested, f"_maybe_{end}_seqlen", None) for end in ("min", "max"))
    return ragged, least, most


# Shortcuts for small calls.


def _allocate_publicly(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Unlike `torch.empty`, what compiled models allocate with is deaf to a default device.
allocate = _find("_C._dynamo.guards._empty_strided_cpu", _allocate_publicly)
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _always)
is_profiling = _find("_C._autograd._profiler_enabled", _always)
set_grad_enabled = _find("_C._set_grad_enabled", torch.set_grad_enabled)
_GLOBAL_HOOKS = [
    _find(f"optim.optimizer:_global_optimizer_{x}_hooks", True) for x in ("pre", "post")
]


def has_step_hooks(optimiser: Any) -> bool:
    try:
        own = optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks
    except AttributeError:
        return True
    return bool(own) or any(_GLOBAL_HOOKS)


def call_backward_directly(function: Any) -> None:
    """The engine would look for the function to call each time."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward


# Inside compiled code.


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:  # which breaks the graph
        raise RuntimeError(message)


assert_later = _find("_assert_async", _assert_now)
_allocate_size = _find("_library.fake_impl.allocate_size")


def unknown_size(context: Any) -> Any:
    """As `context.new_dynamic_size()`, which may break the graph."""
    shapes = getattr(context, "_shape_env", None)
    return _allocate_size(shapes) if shapes and _allocate_size else context.new_dynamic_size()


# Base classes, and what the audits of a module use.

if TYPE_CHECKING:
    from torch.nn.modules import batchnorm, instancenorm
    from torch.utils import _python_dispatch, _pytree

    AnyBatchNorm: TypeAlias = batchnorm._BatchNorm
    AnyInstanceNorm: TypeAlias = instancenorm._InstanceNorm
    TorchDispatchMode: TypeAlias = _python_dispatch.TorchDispatchMode
    pytree = _pytree
else:
    AnyBatchNorm, AnyInstanceNorm = torch.nn.BatchNorm1d.__base__, torch.nn.InstanceNorm1d.__base__
    TorchDispatchMode = _needed("utils._python_dispatch:TorchDispatchMode")
    pytree = _needed("utils._pytree")
outside_modes = _needed("utils._python_dispatch:_disable_current_modes")
outside_torch_function = _needed("_C.DisableTorchFunction")
OpOverload = _needed("_ops:OpOverload")
HigherOrderOperator = _needed("_ops:HigherOrderOperator")
format_imports = _needed("fx.graph_module:_format_import_block")
backward_node = _needed("_C._current_autograd_node")
next_sequence_number = _needed("_C._autograd._get_sequence_nr")
is_forward_grad_enabled = _needed("_C._is_fwd_grad_enabled")
below_autograd = _find("_C._AutoDispatchBelowAutograd", nullcontext)
decompositions = _find("_decomp:decomposition_table", {})
_autocast_devices = _find("_C._autocast_supported_devices")
_without_autocast = _find("_C._DisableAutocast")


def require_names_of_audits() -> None:
    _require(_NEEDED_BY_AUDITS, "the audit of a module")


def schema_of(operator: Any) -> Any:
    return operator._schema


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def devices_with_autocast() -> list[str]:
    """The kinds of device on which it is switched on."""
    kinds = _autocast_devices() if _autocast_devices else ("cpu", "cuda", "mps", "xpu")
    return [x for x in kinds if torch.amp.is_autocast_available(x) and torch.is_autocast_enabled(x)]


def outside_autocast() -> AbstractContextManager[Any]:
    if _without_autocast:
        return _without_autocast()  # type: ignore[no-any-return]
    stack = ExitStack()
    for device in devices_with_autocast():
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


# For the audit of `torch.compile`. These are probed when called, since they import the compiler.


def default_backend() -> Any:
    return _find("_dynamo.backends.registry:get_default_backend", lambda: "inductor")()


def backend_wrapper(backend: Any) -> Callable[..., Any]:
    """Given the mode, the options and `dynamic`, it calls the backend as `torch.compile` does."""
    name = "_TorchCompileInductorWrapper" if backend == "inductor" else "_TorchCompileWrapper"
    wrapper = _find(name)
    _require([name], "audit_compile")
    return wrapper if backend == "inductor" else partial(wrapper, backend)


def _configured(name: str, **settings: object) -> AbstractContextManager[Any]:
    config = _find(name)
    known = {key: value for key, value in settings.items() if hasattr(config, key)}
    return config.patch(known) if known else nullcontext()


def lowering_backward_at_once() -> AbstractContextManager[Any]:
    return _configured("_functorch.config", force_non_lazy_backward_lowering=True)


def never_falling_back() -> AbstractContextManager[Any]:
    limits = {"recompile_limit": 2**10, "accumulated_recompile_limit": 2**12}
    return _configured("_dynamo.config", suppress_errors=False, **limits)


@contextmanager
def forgotten_by_dynamo() -> Iterator[None]:
    """What is compiled meanwhile is dropped afterwards. Earlier code stays, if it can."""
    codes = _find("_dynamo.convert_frame:input_codes", trial=lambda x: hasattr(x, "seen"))
    entries_of = _find("_dynamo.eval_frame:_debug_get_cache_entry_list")
    reset = _find("_C._dynamo.eval_frame.reset_code")
    guide = _find("_dynamo.pgo", trial=lambda x: hasattr(x, "_CODE_STATE"))

    def seen() -> list[Any]:
        return [code for x in codes.seen if (code := x())]

    in_use = {id(x) for x in seen() if entries_of(x)} if codes and entries_of and reset else None
    with ExitStack() as stack:
        if guide:
            stack.callback(setattr, guide, "_CODE_STATE", guide._CODE_STATE)
            guide._CODE_STATE = None
        try:
            yield
        finally:
            if in_use is None:
                torch.compiler.reset()
            else:
                for code in (x for x in seen() if id(x) not in in_use):
                    reset(code)


@contextmanager
def inductor_allocating_with(function: Callable[..., Tensor]) -> Iterator[None]:
    """Meanwhile Inductor's code calls `function(size, strides, dtype)` for each CPU buffer."""
    guards = _find("_C._dynamo.guards", trial=lambda x: x._empty_strided_cpu)
    compiled = _find("_inductor.codecache:PyCodeCache", trial=lambda x: hasattr(x, "modules"))
    if not (guards and compiled):
        yield
        return
    usual = guards._empty_strided_cpu

    def allocate(*arguments: Any) -> Any:  # someone may keep this function for later
        return (function if guards._empty_strided_cpu is allocate else usual)(*arguments)

    def use(allocator: object) -> None:
        guards._empty_strided_cpu = allocator
        for module in (x for x in compiled.modules if hasattr(x, "empty_strided_cpu")):
            module.empty_strided_cpu = allocator

    use(allocate)
    try:
        yield
    finally:
        use(usual)
