"""What a model that generates is given: prompts to continue, and texts to score."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.explore.space import Axes, Space
from leantensor.auditor.findings import Finding, Progress
from leantensor.auditor.report.evidence import FoundInputs
from leantensor.language import media
from leantensor.language.decoders import Decoder, Feed
from leantensor.language.hub import Homes
from leantensor.language.request import Request
from leantensor.program.errors import BackendError, one_line
from leantensor.program.plain_text import count_of
from leantensor.program.values import Values, describe_value

_STEPS = 32
_WHISPER_TASK = ("<|transcribe|>", "<|notimestamps|>")


@dataclass(frozen=True)
class Passage:
    label: str
    tokens: list[int]  # of the decoder
    is_prompt: bool
    prompt: str | None = None
    source: Values = field(default_factory=dict)


class Material:
    def __init__(self, request: Request, homes: Homes, *, has_encoder: bool) -> None:
        self._homes, self._tokenizer = homes, homes.tokenizer
        self.steps, self.context = request.steps or _STEPS, homes.context
        stops = homes.setting("eos_token_id")
        self.stops = {
            self._tokenizer.eos_token_id,
            *(stops if isinstance(stops, list) else [stops]),
        }
        self.passages = list((self._sources if has_encoder else self._texts)(request))

    def described(self) -> dict[str, str]:
        first = self.passages[0]
        shapes = {name: describe_value(x) for name, x in first.source.items()}
        return shapes or {first.label: f"of {count_of(len(first.tokens), 'token')}"}

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._decode(tokens, skip_special_tokens=True)

    def piece_of(self, tokens: Sequence[int], at: int) -> str:
        """What a token adds to the text. Alone, it might lose its space or be half a character."""
        start = max(at - 4, 0)
        before, after = (self._decode(tokens[start:x]).rstrip("\ufffd") for x in (at, at + 1))
        return str(after[len(before) :])

    def completed(self, passage: Passage, model: Decoder) -> Passage:
        """Whisper is told the language, which it first has to guess, and its task."""
        words = self._tokenizer.get_added_vocab() if passage.source else {}
        if not words.keys() >= set(_WHISPER_TASK):
            return passage
        task = [words[x] for x in _WHISPER_TASK]
        languages = list((self._homes.setting("lang_to_id") or {}).values())
        if not languages:
            return replace(passage, tokens=passage.tokens + task[1:])
        try:
            first = Feed(
                model.begin(passage.source), np.array([passage.tokens]), np.ones((1, 1), np.int64)
            )
            best = languages[int(model.feed(first)[0][0, -1, languages].argmax())]
        except BackendError:  # The audit finds out why.
            best = words["<|en|>"]
        return replace(passage, tokens=[*passage.tokens, best, *task])

    def space(
        self,
        check: Callable[[Checks, Passage, Progress], Iterable[Finding]],
        longest: int | None = None,
    ) -> Space:
        """Around the first passage. Tokens go by way of their text, which a file can replay."""
        first = self.passages[0]
        longest = min(longest or media.LONGEST_WINDOW, self.context or media.LONGEST_WINDOW)
        if source := dict(first.source):
            axes: Axes = {"tokens": [(x, 1) for x in source]} if "input_ids" in source else {}
            return Space(
                source,
                axes,
                lambda checks, feeds, progress: check(
                    checks, replace(first, source=feeds), progress
                ),
                longest=longest,
                kept=lambda feeds: FoundInputs(feeds, None),
            )

        def text(feeds: Values) -> str:
            return self.text_of(feeds["tokens"].tolist()).replace("\r", "").strip() or "."

        def passage(feeds: Values) -> Passage:
            return Passage(
                "the text", media.windows(self._tokenizer, text(feeds), longest)[0], False
            )

        return Space(
            {"tokens": np.array(first.tokens[:longest])},
            {"tokens": [("tokens", 0)]},
            lambda checks, feeds, progress: check(checks, passage(feeds), progress),
            longest=longest,
            kept=lambda feeds: FoundInputs(text(feeds), "text"),
        )

    def _decode(self, tokens: Sequence[int], **options: bool) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options))

    def _sources(self, request: Request) -> Iterator[Passage]:
        if (start := self._homes.setting("decoder_start_token_id", "bos_token_id")) is None:
            raise ValueError(
                "no config names decoder_start_token_id; give --processor or --original"
            )
        if request.prompts and (request.images or request.audio):
            raise ValueError("an encoder reads either prompts, or images or audio; give one kind")
        prompts = {f"prompt {at}": x for at, x in enumerate(request.prompts or (), start=1)}
        for label, arrays in media.encoded(request, self._homes):
            is_text = "input_ids" in arrays
            dropped = "token_type_ids" if is_text else "attention_mask"
            source = {name: x for name, x in arrays.items() if name != dropped}
            yield Passage(label, [start], True, prompts.get(label), source)

    def _texts(self, request: Request) -> Iterator[Passage]:
        if request.images or request.audio:
            raise ValueError("this model reads only tokens; give it prompts or text")
        for at, prompt in enumerate(request.prompts or (), start=1):
            media.check_length(len(tokens := self._chat(prompt)), self._homes)
            yield Passage(f"prompt {at}", tokens, True, prompt)
        if request.text is not None:
            longest = min(self.context or media.LONGEST_WINDOW, media.LONGEST_WINDOW)
            found = media.windows(self._tokenizer, request.read_text(), longest)
            for label, tokens in zip(
                media.labels(request.text_label, len(found)), found, strict=True
            ):
                yield Passage(label, tokens, False)

    def _chat(self, prompt: str) -> list[int]:
        tokenizer: Any = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer(prompt, verbose=False)["input_ids"])
        try:
            turns = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can fail in any way.
            raise ValueError(
                f"the chat template of {tokenizer.name_or_path} fails: {one_line(error)}"
            ) from error
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
