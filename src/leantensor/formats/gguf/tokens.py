"""A file's tokenizer: for the audit's inputs, and held to the original's by what it gives."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from leantensor.formats.gguf.file import GgufFile
from leantensor.formats.gguf.flaws import Flaw
from leantensor.formats.gguf.session import LlamaModel
from leantensor.program.errors import one_line

HARD_TEXTS = (
    "In 1987, 12345678 of 3.14159 cost $1,024.50 (that's 007%).  2+2=4",
    "one  two   three\tfour\n\nfive \n six    ",
    "I'll say she'd've WON'T; e-mail: a_b@example.org/x?y=1...",
    "Größe, café, Привет мир, Ελλάδα, 你好世界, 日本語",
    "def f(x):\n    return x[0] ** 2  # ok\n",
)
_CHATS = (
    [{"role": "user", "content": " Hi, 1 "}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
    [{"role": r, "content": f"{r} says"} for r in ("user", "assistant", "user")],
)
_KEY, _TEMPLATE = "tokenizer.ggml.{}", "tokenizer.chat_template"
_CONTROL = 3
# Names for the commonest rules by which a text is split before its parts are merged.
_SPLITTERS = ("gpt-2", "llama-bpe", "qwen2", "smollm", "deepseek-llm", "falcon", "tekken")


class FileTokenizer:
    """The little that the audit asks of a tokenizer from transformers."""

    name_or_path, eos_token_id = "the file", None

    def __init__(self, file: GgufFile, model: LlamaModel) -> None:
        self._metadata, self._model = file.metadata, model
        self.chat_template = file.metadata.get(_TEMPLATE)

    def __call__(
        self, text: str, add_special_tokens: bool = True, **_: Any
    ) -> dict[str, list[int]]:
        return {
            "input_ids": self._model.ask("tokenise", text=text, adds_special=add_special_tokens)
        }

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return str(
            self._model.ask("spell", tokens=list(tokens), with_special=not skip_special_tokens)
        )

    def apply_chat_template(self, turns: Sequence[Mapping[str, str]], **options: Any) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        words = self._metadata.get(_KEY.format("tokens"), [])
        ids = {x: self._metadata.get(_KEY.format(f"{x}_id")) for x in ("bos_token", "eos_token")}
        names = {name: words[at] for name, at in ids.items() if at is not None and at < len(words)}
        extensions = ["jinja2.ext.loopcontrols"]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        template = environment.from_string(str(self.chat_template))
        return template.render(messages=turns, strftime_now=time.strftime, **names, **options)


def wrong_tokens(
    file: GgufFile,
    opened: Callable[[Mapping[str, Any]], LlamaModel],
    theirs: Any,
    stops: Collection[int],
    texts: Sequence[str],
) -> Iterator[Flaw]:
    """`opened` gives the file with some keys changed, to try what puts it right."""
    flaws = [
        *_wrong_lists(file, theirs),
        *_wrong_ends(file, theirs, stops),
        *_wrong_template(file, theirs),
    ]
    yield from flaws
    changes = {key: x for each in flaws for key, x in each.changes.items() if key != _TEMPLATE}
    count = len(file.metadata.get(_KEY.format("tokens"), ()))  # A model has no row for later ones.
    added = theirs.added_tokens_decoder.items()
    words = [x.content for at, x in added if x.special and at < count][:32]
    texts = [*texts, *HARD_TEXTS, "".join(words)]

    def differences(more: Mapping[str, Any], is_whole: bool = False) -> Iterator[str]:
        ours = FileTokenizer(file, opened(changes | dict(more)))
        for text in ["a"] if is_whole else texts:
            got, right = (
                list(x(text, add_special_tokens=is_whole, verbose=False)["input_ids"])
                for x in (ours, theirs)
            )
            if got != right:
                at = _first_difference(got, right)
                pieces = (
                    theirs.convert_ids_to_tokens(x[max(at - 1, 0) : at + 3]) for x in (got, right)
                )
                yield "llama.cpp makes {} where the original's tokenizer makes {}".format(*pieces)

    def flaw(text: str, options: Sequence[Mapping[str, Any]], is_whole: bool) -> Flaw:
        cure = next((x for x in options if not any(differences(x, is_whole))), {})
        return Flaw(list(cure) or ["the tokenizer"], "tokenizer", text, changes=dict(cure))

    def flipped(name: str) -> list[dict[str, Any]]:
        return [
            {key: x}
            for key in [_KEY.format(name)]
            for x in (True, False)
            if x != file.metadata.get(key)
        ]

    if text := next(differences({}), None):
        is_merged = _KEY.format("merges") in file.metadata
        splitters = [{_KEY.format("pre"): x} for x in _SPLITTERS] * is_merged
        merges = [{_KEY.format("merges"): x} for x in [_merges_of(theirs)] if x and is_merged]
        yield (
            found := flaw(
                text, splitters[:1] + merges + splitters[1:] or flipped("add_space_prefix"), False
            )
        )
        changes |= found.changes
    if not any(differences({})) and (text := next(differences({}, True), None)):
        first = [{_KEY.format("bos_token_id"): theirs.bos_token_id}] * (
            theirs.bos_token_id is not None
        )
        yield flaw(text, [*flipped("add_bos_token"), *flipped("add_eos_token"), *first], True)


def _merges_of(tokenizer: Any) -> list[str]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges", []) if backend else []
    return [x if isinstance(x, str) else " ".join(x) for x in merges]


def _wrong_lists(file: GgufFile, theirs: Any) -> Iterator[Flaw]:
    """Only a vocabulary of merged bytes is stored in the original's own spelling."""
    words, kinds = (list(file.metadata.get(_KEY.format(x), [])) for x in ("tokens", "token_type"))
    if file.metadata.get(_KEY.format("model")) != "gpt2":
        return
    added = theirs.added_tokens_decoder
    known = {
        at: x
        for x, at in theirs.get_vocab().items()
        if at < len(words) and (at not in added or added[at].special)
    }
    if wrong := sorted(at for at, x in known.items() if words[at] != x):
        text = f"token {wrong[0]} is {words[wrong[0]]!r}, and the original's is {known[wrong[0]]!r}"
        right = [known.get(at, x) for at, x in enumerate(words)]
        text += f"; {len(wrong) - 1:,} more differ" * (len(wrong) > 1)
        yield Flaw(
            [_KEY.format("tokens")], "tokenizer", text, changes={_KEY.format("tokens"): right}
        )
    if plain := [at for at in known if at in added and at < len(kinds) and kinds[at] == 1]:
        right = [_CONTROL if at in plain else x for at, x in enumerate(kinds)]
        text = f"the special token {known[plain[0]]!r} is marked as plain text"
        yield Flaw(
            [_KEY.format("token_type")],
            "tokenizer",
            text,
            changes={_KEY.format("token_type"): right},
        )


def _wrong_ends(file: GgufFile, theirs: Any, stops: Collection[int]) -> Iterator[Flaw]:
    key, right = _KEY.format("eos_token_id"), sorted(x for x in stops if x is not None)
    if right and (ours := file.metadata.get(key)) is not None and ours not in right:
        text = f"it is {ours}, and the original stops at {' or '.join(map(str, right))}"
        best = theirs.eos_token_id if theirs.eos_token_id in right else right[0]
        yield Flaw([key], "tokenizer", text, changes={key: best})


def _wrong_template(file: GgufFile, theirs: Any) -> Iterator[Flaw]:
    if not isinstance(right := theirs.chat_template, str):
        return
    ours, changes = file.metadata.get(_TEMPLATE), {_TEMPLATE: right}
    if not ours:
        yield Flaw(
            [_TEMPLATE], "tokenizer", "it is missing, and the original has one", changes=changes
        )
        return

    def rendered(template: str, turns: Any) -> str:
        try:
            options = {"add_generation_prompt": True, "tokenize": False}
            return repr(theirs.apply_chat_template(turns, chat_template=template, **options))
        except Exception as error:  # A template may refuse a chat, and in any way.
            return f"an error ({one_line(error)})"

    for got, expected in ([rendered(x, turns) for x in (ours, right)] for turns in _CHATS):
        if got != expected:
            at = max(_first_difference(got, expected) - 20, 0)
            parts = (x[at : at + 60] for x in (got, expected))
            text = "it writes ...{}... where the original's writes ...{}...".format(*parts)
            yield Flaw([_TEMPLATE], "tokenizer", text, changes=changes)
            return


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
