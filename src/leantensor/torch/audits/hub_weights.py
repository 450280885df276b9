"""A model from transformers as the original of a file that holds only weights and settings.

Its weights stay as its files have them, and each is widened to float32 while it is used.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from leantensor.arrays.dtypes import Array
from leantensor.arrays.heap import give_back_freed_memory
from leantensor.arrays.torch_internals import pytree
from leantensor.auditor.checks.original import Counterpart
from leantensor.language.decoders import Feed
from leantensor.language.hub import file_in
from leantensor.torch.audits.hub import HubDecoder, load, recorded
from leantensor.torch.audits.values import to_array

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
_MAY_WRITE = re.compile(r"data|.*[^_]_|__(setitem|i(add|sub|mul|truediv))__")
_WIDENED = 2**22  # elements of a linear layer at a time


class HubWeights:
    def __init__(self, source: str, key: str) -> None:
        """`key` is that of the output to compare."""
        self._load, self._key = partial(load, source, ["input_ids"], [key]), key
        self._model = model = self._load_as_stored(source)
        self.decoder = _WideningDecoder(model) if key == "logits" else None
        self.weights = {name: to_array(x) for name, x in model.named_parameters()}
        self.config = model.config.get_text_config().to_dict()
        rates = [x for name, x in model.named_buffers() if name.endswith(".inv_freq")]
        self.rotary_rates = to_array(rates[0]) if rates else None
        forms = {_form_of(x) for x in model.modules() if "gelu" in type(x).__name__.lower()}
        self.gelu = forms.pop() if len(forms) == 1 else None

    def outputs(self, tokens: Sequence[int]) -> Array:
        with torch.no_grad(), _Widening():
            return np.asarray(to_array(self._model(**self._arguments(tokens))[self._key][0]))

    def counterpart(self, tokens: Sequence[int], output: str) -> Counterpart:
        wide = self._model if self._model.dtype == torch.float32 else self._load()
        return recorded(wide, self._arguments(tokens), {}, [output], self._key)

    def sensitivities(self, tokens: Sequence[int], visit: Callable[[str, Array], None]) -> None:
        """Half of Fisher's information: the squared gradient, at tokens drawn from the model."""

        def take(name: str, weight: torch.Tensor) -> None:
            gradient, weight.grad = weight.grad, None
            if weight.numel() > _WIDENED:
                give_back_freed_memory()
            if gradient is not None:
                visit(name, to_array(gradient.float().square_().div_(2 * len(tokens))))

        with ExitStack() as hooks, torch.enable_grad():
            for name, weight in self._model.named_parameters():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(take, name)))
            with _Widening():
                logits = self._model(**self._arguments(tokens)).logits[0]
            drawn = torch.multinomial(
                logits.detach().softmax(-1), 1, generator=torch.Generator().manual_seed(0)
            )
            torch.nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum").backward()

    def _load_as_stored(self, source: str) -> Any:
        """In float32 if a narrower type would round a weight or a buffer."""
        model, config = self._load("auto"), file_in(source, "config.json")
        if model.dtype == torch.float32:
            return model
        stored = set[str]()
        for path in config.parent.glob("*.safetensors") if config else ():
            # One that does not open is none of the model's, since that has loaded.
            with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
                stored.update(file.get_slice(x).get_dtype() for x in file.keys())  # noqa: SIM118
        floats = {_HALVES.get(x) for x in stored if "F" in x}
        is_exact = floats == {model.dtype} and all(x.dtype != model.dtype for x in model.buffers())
        return model if is_exact else self._load()

    def _arguments(self, tokens: Sequence[int]) -> dict[str, Any]:
        more = {"use_cache": False} if self._key == "logits" else {}
        return {"input_ids": torch.tensor([list(tokens)]), **more}


class _WideningDecoder(HubDecoder):
    def feed(self, feed: Feed) -> tuple[Array, dict[str, Any]]:
        with _Widening():
            return super().feed(feed)


class _Widening(TorchFunctionMode):
    """To every function, a narrow weight is in float32."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(map(_is_narrow, pytree.tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and _is_narrow(args[0]) and _MAY_WRITE.fullmatch(name):
            args[0].data = args[0].data.float()  # for good, or a copy would get the change
            return self.__torch_function__(func, types, args, kwargs)
        if func.__name__ == "__get__" and not torch.is_tensor(found := func(*args)):
            return torch.float32 if isinstance(found, torch.dtype) else found
        if func is torch.nn.functional.embedding:
            return func(*args, **kwargs).float()
        if func is torch.nn.functional.linear and not kwargs:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            parts = weight.split(max(_WIDENED // weight.shape[1], 1))
            results = [_recomputed(lambda x, y: func(x, y.float()), x, part) for part in parts]
            result = torch.cat(results, -1) if len(results) > 1 else results[0]
            return result if bias is None else result + bias
        args, kwargs = pytree.tree_map(lambda x: x.float() if _is_narrow(x) else x, (args, kwargs))
        return func(*args, **kwargs)


def _recomputed(function: Callable[..., torch.Tensor], *operands: torch.Tensor) -> Any:
    """The backward pass widens the weight again, or it would keep them all."""
    if not torch.is_grad_enabled():
        return function(*operands)
    return checkpoint(function, *operands, use_reentrant=False, preserve_rng_state=False)


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.dtype in _HALVES.values()


def _form_of(gelu: torch.nn.Module) -> str | None:
    if any(True for _ in gelu.parameters()):
        return None
    x, forms = torch.linspace(-4, 4, 17), {"erf": "none", "tanh": "tanh"}
    known = {name: torch.nn.functional.gelu(x, approximate=y) for name, y in forms.items()}
    return next((name for name, y in known.items() if torch.allclose(gelu(x), y, 0, 1e-5)), None)
