"""What an output is for, and how often it gives the right answer to that."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.auditor.numerics.deviation import are_alike, is_float
from leantensor.auditor.report.data import Role
from leantensor.kernels.cpu import row_softmax
from leantensor.program.dtypes import widen
from leantensor.program.nodes import Program
from leantensor.program.values import Value

_CACHE = re.compile(r"(^|[\W_])(past|presents?|cache|kv)($|[\W_\d])", re.IGNORECASE)
_SCORES = re.compile(r"logit|(?<![a-z])(score|prob|class|cls_(?!token|emb)|softmax)", re.IGNORECASE)
_EMBEDDINGS = re.compile(r"embed|hidden|pool|feat|encod|vector|latent", re.IGNORECASE)
_LABELS = re.compile(r"label|class|pred", re.IGNORECASE)
_NEITHER = re.compile(r"box|attention|gradient|wave|audio|loss|^self\.", re.IGNORECASE)
_PASSES_ON = re.compile(r"identity|cast|quant|reshape|flatten|squeeze|view|copy|add|^$")
_PRODUCTS = re.compile(r"gemm|matmul|linear\b|mm\b|conv")
CONFIDENCE = 1.959964  # standard deviations, for intervals of 95%
_MANY_CLASSES = 2**12
_BLOCK = 2**20  # elements


class Tally(NamedTuple):
    """One output on one set of inputs. A sample is a row: an image, a sentence or a token."""

    name: str
    role: Role | None
    samples: int = 0
    agreeing: int | None = None
    cosine: float | None = None  # the worst
    input_set: str = ""


def is_cache(name: str) -> bool:
    return bool(_CACHE.search(name))


def tally(
    name: str, got: Value, right: Value, program: Program, asked: Role | None = None
) -> Tally:
    """An output whose name and last node leave its role open gets both figures."""
    if is_cache(name) and not asked:
        return Tally(name, "cache")
    is_whole = isinstance(right, np.ndarray) and right.dtype.kind in "iubO" and right.size > 0
    if is_whole and (asked == "scores" or _LABELS.search(name)):  # the choice itself
        return Tally(
            name, "scores", right.size, int((got == right).sum()) if are_alike(got, right) else 0
        )
    if not (is_float(right) and right.ndim and right.size):
        return Tally(name, None)
    last = _last_operation(name, program)
    role = asked or _stated_role(name, last)
    is_open = role is None and right.ndim in (2, 3) and not _NEITHER.search(name)
    axis = _class_axis(right)
    if not (role or is_open) or right.shape[axis] < 2:
        return Tally(name, None)
    samples, agreeing, cosine = right.size // right.shape[axis], 0, 1.0
    if not (is_float(got) and are_alike(got, right)):
        cosine = -1.0
    else:
        for ours, theirs in _blocks(got, right, axis):
            agreeing += int(agree(ours, theirs).sum())
            cosine = min(cosine, _least_cosine(ours, theirs)) if role != "scores" else cosine
    return Tally(
        name,
        "scores" if is_open and right.ndim == 2 and _PRODUCTS.search(last) else role,
        samples,
        None if role == "embeddings" else agreeing,
        None if role == "scores" else cosine,
    )


def agree(got: Array, right: Array) -> Array:
    """For each row. Of classes that tie in `right`, any will do; a row with NaN chooses none."""
    chosen = np.take_along_axis(right, got.argmax(-1)[..., None], -1)[..., 0]
    return np.asarray((chosen == right.max(-1)) & ~np.isnan(got).any(-1))


def divergences(got: Array, right: Array) -> Array:
    """KL(right ‖ got) for each row of logits or of probabilities, in nats."""
    are_shares = all(
        x.min(initial=0) >= 0 and np.allclose(x.sum(-1), 1, 0, 0.1) for x in (right, got)
    )
    is_plain = got.dtype == right.dtype in (FLOAT32, FLOAT64) and got.shape == right.shape
    if is_plain and right.size and right.shape[-1] >= _MANY_CLASSES and not are_shares:
        found = row_softmax.row_divergences(*(x.reshape(-1, x.shape[-1]) for x in (got, right)))
        if np.isfinite(found).all():
            return found.clip(0).reshape(right.shape[:-1])
    with np.errstate(all="ignore"):
        ours, theirs = (
            log_softmax(np.log(widen(x, FLOAT64)) if are_shares else x) for x in (got, right)
        )
        terms = np.where(theirs < -700, 0, np.exp(theirs) * (theirs - ours))
    return np.asarray(np.nan_to_num(terms.sum(-1), nan=np.inf, posinf=np.inf).clip(0))


def log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits.astype(FLOAT64) - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def row_divergences(got: Value, right: Array) -> list[float]:
    if not (is_float(got) and are_alike(got, right)):
        return [math.inf]
    blocks = _blocks(got, right, _class_axis(right))
    return [x for each in blocks for x in divergences(*each).tolist()]


def mean_divergence(got: Value, right: Array) -> float:
    return float(np.mean(row_divergences(got, right)))


def interval(agreeing: int, samples: int) -> list[float]:
    """Wilson's, which stays right at shares near 0 and 1."""
    middle = (agreeing + CONFIDENCE**2 / 2) / (samples + CONFIDENCE**2)
    reach = (
        CONFIDENCE
        * math.sqrt(agreeing * (samples - agreeing) / samples + CONFIDENCE**2 / 4)
        / (samples + CONFIDENCE**2)
    )
    return [middle - reach if agreeing else 0.0, middle + reach if agreeing < samples else 1.0]


def pooled(tallies: Sequence[Tally]) -> dict[str, Any]:
    """The fields of one output's result, over all sets."""
    fields: dict[str, Any] = {"role": next(filter(None, (x.role for x in tallies)), None)}
    if scored := [x for x in tallies if x.agreeing is not None]:
        agreeing, samples = sum(x.agreeing or 0 for x in scored), sum(x.samples for x in scored)
        fields |= {"agreement": agreeing / samples, "samples": samples}
        fields["agreement_interval"] = interval(agreeing, samples)
    if cosines := [(x.cosine, x.samples) for x in tallies if x.cosine is not None]:
        samples = sum(count for _, count in cosines)
        # Were more than this share worse, one of them would have shown in 95 trials of 100.
        tail = 1 - 0.05 ** (1 / samples)
        fields |= {"cosine": min(cosines)[0], "cosine_tail": tail, "samples": samples}
    return fields


def _class_axis(scores: Array) -> int:
    return 1 if scores.ndim > 3 else scores.ndim - 1  # a segmentation has its classes in front


def _stated_role(name: str, last: str) -> Role | None:
    if _NEITHER.search(name):
        return None
    if _SCORES.search(name) or "softmax" in last:
        return "scores"
    return "embeddings" if _EMBEDDINGS.search(name) or "norm" in last else None


def _last_operation(name: str, program: Program) -> str:
    """In lower case, and before any bias, cast or change of shape."""
    node = program.writers.get(name)
    while node and _PASSES_ON.search(text := node.op_type.lower()) and not _PRODUCTS.search(text):
        name = max(node.reads, key=program.position_of, default="")
        node = program.writers.get(name)
    return node.op_type.lower() if node else ""


def _blocks(got: Array, right: Array, axis: int) -> Iterator[tuple[Array, Array]]:
    ours, theirs = (np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (got, right))
    step = max(_BLOCK // right.shape[axis], 1)
    for at in range(0, len(ours), step):
        yield widen(ours[at : at + step], FLOAT32), widen(theirs[at : at + step], FLOAT32)


def _least_cosine(ours: Array, theirs: Array) -> float:
    """Equal rows have 1, even of zeros. Otherwise a row without a direction has -1."""
    ours, theirs = widen(ours, FLOAT64), widen(theirs, FLOAT64)
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        cosines = np.nan_to_num(np.einsum("ij,ij->i", ours, theirs) / sizes, nan=-1.0).clip(-1, 1)
    return float(np.where((ours == theirs).all(1), 1.0, cosines).min())
