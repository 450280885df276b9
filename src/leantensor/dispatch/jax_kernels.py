"""Our CPU kernels inside XLA's programs. Importing this imports JAX.

One primitive stands for a plain JAX function that has a faster form on ndarrays. That form runs if
the program is compiled for one CPU. Other devices, exports, `vmap` and forward-mode derivatives get
the plain function, so nothing that JAX can do with it is lost.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from leantensor.arrays.layout import offered
from leantensor.arrays.pages import prefer_huge_pages
from leantensor.arrays.views import address_of
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.jax_front_end import portable_form

Function = Callable[..., list[Any]]  # of arrays only


@dataclass(frozen=True, eq=False)
class _HostCall:
    plain: Function
    host: Function | None = None  # the same on ndarrays
    # `(moving, upstream, arrays, results)`: on ndarrays, the gradients at the positions `moving`.
    pull: Callable[..., list[Any]] | None = None
    differentiable: int = 0  # how many of the results `pull` takes gradients for
    # `(upstream, *operands)`, for a call that is linear in its last operands.
    transpose: Function | None = None
    unread: Collection[int] = ()  # operands for which `host` gets None, so XLA need not make them


def kernel_form(operation: Declaration, *arguments: Any, unread: Collection[int] = ()) -> Any:
    """The operation on its CPU kernel where that can run. No value may make the kernel raise.

    The kernel gets None for the arguments at `unread`; its gradient gets them all.
    """
    places = [n for n, x in enumerate(arguments) if isinstance(x, jax.Array)]
    arrays = [arguments[n] for n in places]
    if not all(map(_is_whole, arrays)):
        return portable_form(operation, *arguments)
    settings = [None if n in places else x for n, x in enumerate(arguments)]

    def filled(given: Sequence[Any]) -> list[Any]:
        by_place = dict(zip(places, given, strict=True))
        return [by_place.get(n, x) for n, x in enumerate(settings)]

    def pull(moving: list[int], upstream: Any, given: Any, results: Any) -> list[Any]:
        assert operation.gradient is not None
        names = [operation.argument_names[places[n]] for n in moving]
        back = operation.gradient(set(names), _packed(results), *filled(given))
        found = back.function(*upstream, *back.arrays, *back.settings)
        return [found.get(name, 0) for name in names]

    call = _HostCall(
        lambda *given: jax.tree.leaves(portable_form(operation, *filled(given))),
        lambda *given: jax.tree.leaves(operation.cpu(*filled(given))),
        None if operation.gradient is None else pull,
        operation.differentiable,
        unread=[n for n, place in enumerate(places) if place in unread],
    )
    return _packed(_PRIMITIVE.bind(*arrays, call=call))


def with_host_form(plain: Function, host: Function, *arrays: Any) -> list[Any]:
    """`plain(*arrays)`, or `host` of their ndarrays where it can run. JAX derives `plain`."""
    if not all(map(_is_whole, arrays)):
        return plain(*arrays)
    return list(_PRIMITIVE.bind(*arrays, call=_HostCall(plain, host)))


def is_at_least(size: Any, least: int) -> bool:
    """False for the symbolic sizes of an export."""
    return isinstance(size, int) and size >= least


def _packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _is_whole(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.empty)


def _types(*operands: Any, call: _HostCall) -> list[Any]:
    given = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in jax.eval_shape(call.plain, *given)]


def _fill_buffers(host: Function, _: Any, buffers: Any, *operands: Any) -> None:
    targets = [np.asarray(buffer) for buffer in buffers]
    for target in targets:  # XLA's fresh buffers take longer to fault in than to fill
        prefer_huge_pages(address_of(target), target.nbytes)
    with offered(targets[0]), np.errstate(all="ignore"):
        results = host(*(None if x is None else np.asarray(x) for x in operands))
        # The first one last, since any result may have been made in its memory.
        for target, result in reversed(list(zip(targets, results, strict=True))):
            if np.shape(result) != target.shape or not np.may_share_memory(target, result):
                np.copyto(target, result, casting="unsafe")


def _lower_plainly(context: Any, *operands: Any, call: _HostCall) -> Any:
    return mlir.lower_fun(call.plain, multiple_results=True)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, call: _HostCall) -> Any:
    module = context.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    if call.host is None or not is_alone or module.lowering_parameters.for_export:
        return _lower_plainly(context, *operands, call=call)
    callback = buffer_callback(partial(_fill_buffers, call.host), list(context.avals_out))

    def call_back(*given: Any) -> Any:
        return callback(*(None if n in call.unread else x for n, x in enumerate(given)))

    return mlir.lower_fun(call_back, multiple_results=True)(context, *operands)


def _batch(operands: Any, axes: Any, *, call: _HostCall) -> Any:
    results = jax.vmap(call.plain, tuple(axes))(*operands)
    return results, [0] * len(results)


def _of_some(function: Function, operands: Sequence[Any], moving: list[int]) -> Function:
    def partly(*given: Any) -> list[Any]:
        by_place = dict(zip(moving, given, strict=True))
        return function(*(by_place.get(n, x) for n, x in enumerate(operands)))

    return partly


def _differentiate(operands: Any, tangents: Any, *, call: _HostCall) -> Any:
    moving = [
        n
        for n, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(operands[n].dtype, jnp.floating)
    ]
    given = [tangents[n] for n in moving]
    if call.pull is None:
        primals = [operands[n] for n in moving]
        return jax.jvp(_of_some(call.plain, operands, moving), primals, given)
    results = _PRIMITIVE.bind(*operands, call=call)
    linear = _linear_call(call, moving, len(operands), len(results))
    moved = _PRIMITIVE.bind(*operands, *results, *given, call=linear)
    still = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(moved) :])
    return results, [*moved, *still]


def _linear_call(call: _HostCall, moving: list[int], inputs: int, outputs: int) -> _HostCall:
    """From operands, results and tangents to the results' tangents. Its transpose is `pull`."""
    known, pull = inputs + outputs, call.pull
    assert pull is not None

    def at(operands: Sequence[Any]) -> tuple[Function, list[Any]]:
        function = _of_some(call.plain, operands[:inputs], moving)
        return lambda *x: function(*x)[: call.differentiable], [operands[n] for n in moving]

    def forward(*operands: Any) -> list[Any]:
        return list(jax.jvp(*at(operands), list(operands[known:]))[1])

    def backward(*operands: Any) -> list[Any]:
        function, primals = at(operands)
        return list(jax.vjp(function, *primals)[1](list(operands[known:])))

    def on_host(*operands: Any) -> list[Any]:
        return pull(moving, operands[known:], operands[:inputs], operands[inputs:known])

    def transpose(upstream: Any, *operands: Any) -> list[Any]:
        given = (*operands[:known], *map(ad.instantiate_zeros, upstream))
        found = _PRIMITIVE.bind(*given, call=_HostCall(backward, on_host))
        pairs = zip(found, operands[known:], strict=True)
        return [None] * known + [x if ad.is_undefined_primal(own) else None for x, own in pairs]

    return _HostCall(forward, transpose=transpose)


_PRIMITIVE = Primitive("leantensor_kernel")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(lambda *operands, call: call.plain(*operands))  # only under `disable_jit`
_PRIMITIVE.def_abstract_eval(_types)
mlir.register_lowering(_PRIMITIVE, _lower_plainly)
mlir.register_lowering(_PRIMITIVE, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_PRIMITIVE] = _batch
ad.primitive_jvps[_PRIMITIVE] = _differentiate
ad.primitive_transposes[_PRIMITIVE] = lambda *given, call: call.transpose(*given)
