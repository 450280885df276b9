"""What the audit of a GGUF file needs of the model that it was made from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from leantensor.arrays.dtypes import Array
from leantensor.auditor.checks.original import Counterpart


class HubOriginal(Protocol):
    @property
    def weights(self) -> Mapping[str, Array]:
        """By their names in the module, in the type that its files have."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    @property
    def rotary_rates(self) -> Array | None:
        """Of each pair of a head, if the model has one set of them."""

    @property
    def gelu(self) -> str | None:
        """Either "erf" or "tanh", if all of its GELU modules have that form."""

    def outputs(self, tokens: Sequence[int]) -> Array:
        """The logits or the last hidden state, with a row for each token."""

    def counterpart(self, tokens: Sequence[int], output: str) -> Counterpart: ...

    def sensitivities(self, tokens: Sequence[int], visit: Callable[[str, Array], None]) -> None:
        """Call `visit` with each weight's name, and the KL that a unit of squared error costs in
        each of its elements."""
