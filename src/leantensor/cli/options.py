"""The options that several commands share, and the exit statuses."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

NOTHING_FOUND, FOUND, TROUBLE, INTERRUPTED, TERMINATED = 0, 1, 2, 130, 143
INPUTS, RUNTIME, LIMITS, FILES = "Inputs", "Runtime", "Limits", "Files to write"
SPEC = "onnxruntime, openvino, llama.cpp or numpy, with options as in openvino:precision=f32."
_INPUT_FILES = (
    "An .npz, .npy, safetensors, torch.save, ONNX .pb or Polygraphy JSON file, or a folder of "
    "them. Repeatable. [default: generated]"
)


def option(metavar: str | None, text: str, group: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=group)


class GroupedCommand(typer.core.TyperCommand):
    """Its help lists the options of the common job first, and the others under headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for x in self.get_params(ctx):
            title = getattr(x, "rich_help_panel", None) or f"{x.param_type_name.capitalize()}s"
            groups.setdefault(title, []).extend(filter(None, [x.get_help_record(ctx)]))
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


InputFiles = Annotated[list[Path] | None, option("F", _INPUT_FILES)]
JsonFile = Annotated[Path | None, option("F", "Write it all as JSON.", FILES, "--json")]
BackendSpec = Annotated[str | None, option("SPEC", f"{SPEC} [default: onnxruntime]", RUNTIME)]
Shapes = Annotated[
    list[str] | None, option("NAME=2x128", "The shape of a generated input. Repeatable.", INPUTS)
]
MinAgreement = Annotated[
    float | None, option("SHARE", "The least share of samples with the right top class.", LIMITS)
]
MinCosine = Annotated[
    float | None, option("C", "The least cosine of any embedding with the right one.", LIMITS)
]
GateOn = Annotated[
    list[str] | None, option("OUTPUT", "Only these outputs count. Repeatable.", LIMITS)
]
Deep = Annotated[
    int | None, option("N", "Compare outputs on every set; audit nodes on the N worst.", INPUTS)
]


Prompts = Annotated[
    list[str] | None,
    option("TEXT", "A prompt, in place of --inputs. Repeatable.", None, "--prompt"),
]
Text = Annotated[Path | None, option("FILE", "A text in UTF-8, to score at each position.")]
Images = Annotated[list[Path] | None, option("FILE", "A picture. Repeatable.", INPUTS, "--image")]
Audio = Annotated[list[Path] | None, option("FILE", "A sound. Repeatable.", INPUTS)]
Processor = Annotated[
    str | None,
    option(
        "FOLDER|ID", "The tokenizer or processor. [default: the original's, or its own]", INPUTS
    ),
]
Steps = Annotated[int | None, option("N", "How many tokens follow a prompt. [default: 32]", INPUTS)]
MaxKl = Annotated[
    float | None, option("K", "The most that the mean KL to the original may be, in nats.", LIMITS)
]


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        if not (name and re.fullmatch(r"(\d+([xX,]\d+)*)?", sizes)):
            raise ValueError(f"--shape is {text!r}; it must look like input_ids=2x128")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes
