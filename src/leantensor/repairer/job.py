"""What a repair is asked to do, with its models and its inputs loaded."""

import itertools
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from leantensor.auditor.gate import Gate
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.tasks import mean_divergence
from leantensor.entry.given import Given
from leantensor.files.destinations import check_destinations
from leantensor.files.input_paths import files_of_inputs
from leantensor.formats.onnx.decoder import OnnxDecoder
from leantensor.formats.onnx.folders import all_files_of
from leantensor.formats.onnx.inputs import input_sets
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.formats.onnx.wiring import SWITCH, Wiring
from leantensor.graph.loader import load_graph
from leantensor.graph.structure import Graph
from leantensor.language.ways import at_once, continued, feed_of
from leantensor.program.values import Values
from leantensor.repairer import storage
from leantensor.repairer.budget import Budget
from leantensor.repairer.quantised.blocks import with_weights_of

HALF_TYPES = ("float16", "bfloat16")
_PIECE, _MOST_PIECES = 96, 10  # of a text: the tokens in each, and how many the search may have
_SAME_KL = 1e-4


@dataclass(frozen=True)
class Job:
    given: Given
    output: Path
    to: str | None
    gate: Gate
    prefer: str

    def __post_init__(self) -> None:
        original = self.given.original
        if self.prefer not in ("size", "speed"):
            raise ValueError(f"prefer is {self.prefer!r}; allowed are 'size' and 'speed'")
        if self.to is not None and self.to not in HALF_TYPES:
            raise ValueError(f"to is {self.to!r}; allowed are 'float16' and 'bfloat16'")
        if self.prefer == "speed" and (original is None or Budget(self.gate).bound is None):
            raise ValueError(
                "prefer is 'speed', which needs an original and a limit to stay within, such as "
                "min_agreement or max_error"
            )
        if self.to and original is not None:
            raise ValueError(
                "to and original cannot be given together: to converts a float32 model, and "
                "original mends a copy that is converted already"
            )

    def check_destinations(self, others: Mapping[str, Path | None]) -> None:
        if self.output.exists() and not (self.output.is_file() or self.output.is_dir()):
            raise ValueError(f"cannot write {str(self.output)!r}: the output must be a plain file")
        given = self.given
        sources = given.inputs if isinstance(given.inputs, list | tuple) else [given.inputs]
        paths = [Path(x) for x in sources if isinstance(x, str | os.PathLike)]
        data = None if self.output.is_dir() else storage.data_file_of(self.output.resolve())
        check_destinations(
            {"the output": self.output, "the output's external data": data, **others},
            {
                "the model": lambda: all_files_of(given.model),
                "the original": lambda: all_files_of(given.original),
                "the inputs": lambda: [*files_of_inputs(paths), *given.request.files()],
            },
        )

    @cached_property
    def graph(self) -> Graph:
        given = self.given
        (replace(given, original=given.model) if self.to else given).check(self.gate)
        if given.is_generation and (
            len(given.files.paths) > 1 or SWITCH in Wiring(given.graph).specs
        ):
            raise ValueError(
                "repair takes prompts and text only for a decoder that is one plain graph; mend "
                "one file of this model at a time, with --inputs"
            )
        self.gate.check_outputs(given.graph.output_names)
        return given.graph

    @property
    def logits(self) -> str | None:
        return Wiring(self.graph).logits if self.given.is_generation else None

    def right(self, model: ir.Model) -> ir.Model | None:
        """For an original in transformers: the model itself, with that one's weights."""
        if not self.given.has_hub_original:
            return None
        weights = [x.detach().numpy() for x in self.given.hub_model.parameters() if x.ndim == 2]
        return with_weights_of(model, weights)

    def check_rebuilt(self, outputs: Values, feeds: Values) -> None:
        """Of the graph from `right`."""
        from leantensor.torch.audits.hub import HubModel

        wiring = Wiring(self.graph)
        names = [wiring.name_of("input_ids") or ""] if self.logits else list(feeds)
        theirs = HubModel(self.given.hub_model, names).outputs(feeds, self.graph.output_names)
        if self.logits:
            is_same = mean_divergence(outputs.get(self.logits), theirs[self.logits]) < _SAME_KL
        else:
            is_same = output_error(outputs, theirs) < math.sqrt(_SAME_KL) / 10
        if not is_same:
            raise ValueError(
                "from a model in transformers, repair can take only the weights of MatMulNBits and "
                "GatherBlockQuantized, and this copy differs in more; give the original in ONNX"
            )

    def original_graph(self) -> Graph | None:
        files = self.given.original_files
        return load_graph(files.main) if files else None

    def sets(self, right: Graph) -> list[tuple[str, Values]]:
        given = self.given
        if given.is_generation:
            return self._passages()
        if given.request:
            return list(given.made_inputs.items())
        return [
            (label, load())
            for label, load in input_sets(self.graph, right, given.inputs, given.shapes, 0)
        ]

    def _passages(self) -> list[tuple[str, Values]]:
        """A text is cut into pieces, so that the last can be kept out of the search."""
        material, found = self.given.material, list[tuple[str, list[int]]]()
        with ExitStack() as stack:
            runtimes = Runtimes(stack, self.given.backend, "exact")
            model = OnnxDecoder(self.given.files, self.graph, runtimes)
            teacher = self.given.original_decoder(runtimes) or model
            for x in material.passages:
                if x.is_prompt:
                    steps = min(material.steps, (material.context or 10**9) - len(x.tokens))
                    later, _ = continued(teacher, {}, x.tokens, steps, material.stops)
                    found.append((x.label, x.tokens + later))
                    continue
                count = max(-(-len(x.tokens) // _PIECE), min(2, len(x.tokens)))
                ends = [len(x.tokens) * at // count for at in range(count + 1)]
                pieces = [x.tokens[a:b] for a, b in itertools.pairwise(ends)]
                found += [(f"{x.label}, part {at}", piece) for at, piece in enumerate(pieces, 1)]
            found = found[:: -(-len(found) // _MOST_PIECES)]
            feeds = (feed_of(model, {}, x, at_once(len(x)), 0) for _, x in found)
            looks = (model.look(x).subject for x in feeds)
            return [
                (label, {name: x for name, x in look.given.items() if name not in look.constants})
                for (label, _), look in zip(found, looks, strict=True)
            ]
