"""Turn a model's modules back into torch's."""

import copy

import torch

from leantensor.dispatch.sparsity_warning import warn_of_dense_gradient
from leantensor.torch.nn import _plain
from leantensor.torch.nn._collection import EmbeddingBagCollection
from leantensor.torch.nn._embedding import Embedding, EmbeddingBag
from leantensor.torch.nn._masked import MASKED_TYPES, MaskedAvgPool1d

Module = torch.nn.Module
_NORMS = {ours: theirs for theirs, ours in MASKED_TYPES.items()}
_TYPES: dict[type, type[Module]] = {
    Embedding: torch.nn.Embedding,
    EmbeddingBag: torch.nn.EmbeddingBag,
    MaskedAvgPool1d: _plain.MaskedAvgPool1d,
    **_NORMS,
}


def to_torch(module: Module, *, keep_masks: bool = False) -> Module:
    """A copy of `module` on torch's modules and operations alone, for `jit.script` or quantising.

    Tables and batch norms become torch's own classes, and a collection becomes a loop over torch's
    `EmbeddingBag`s. torch's batch norms take no mask: if the model passes them one, or lengths,
    use `keep_masks=True`. Subclasses, which may have a `forward` of their own, are left alone.

    Raises:
        ValueError: For the modes "sqrt_n" and "min", which torch lacks.
    """
    for name, each in module.named_modules():
        if type(each) is EmbeddingBag and each.mode not in ("sum", "mean", "max"):
            raise ValueError(
                f"{name or 'module'} has mode {each.mode!r}; torch's EmbeddingBag has only 'sum', "
                "'mean' and 'max', so use torch.export"
            )
    if any(_loses_sparsity(each) for each in module.modules()):
        message = "sparse=True is dropped for mode 'max', where torch has only a dense gradient"
        warn_of_dense_gradient(module, message)
    # A process group cannot be copied, and torch's batch norms have no use for it.
    groups = {id(getattr(each, "process_group", None)): None for each in module.modules()}
    return _reverted(copy.deepcopy(module, groups), keep_masks, {})


def _loses_sparsity(module: Module) -> bool:
    is_trained = type(module) is EmbeddingBag and module.training and module.weight.requires_grad
    return bool(is_trained and module.mode == "max" and module.sparse)


def _reverted(module: Module, keep_masks: bool, done: dict[Module, Module]) -> Module:
    if module in done:  # it is used in several places
        return done[module]
    result, kind = module, type(module)
    if type(module) is EmbeddingBagCollection:
        result = _plain.EmbeddingBags([*module.to_embedding_bags()], module._arrangement.features)
    elif keep_masks and kind in _NORMS:
        module.__class__ = torch.nn.BatchNorm1d
        result = _plain.MaskedBatchNorm(module)  # type: ignore[arg-type]
    else:
        module.__class__ = _TYPES.get(kind, kind)
    if type(module) is torch.nn.EmbeddingBag and module.mode == "max" and module.sparse:
        module.sparse = False  # torch has no such gradient, and refuses even the forward pass
    for name, child in result._modules.items():
        if child is not None:
            result._modules[name] = _reverted(child, keep_masks, done)
    result.training = module.training
    done[module] = result
    return result
