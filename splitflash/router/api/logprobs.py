"""This module renders a choice's logprobs, as chat or as completions have them.

Few tokens are rendered at once. More are deferred, and rendered a run of tokens at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from splitflash.messages import Logprob, LogprobTable
from splitflash.router.api.fragments import deferred_array, encode_items
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]
Logprobs = list[Logprob] | LogprobTable
Run = tuple[Sequence[int], Sequence[Logprob | None]]  # These are some tokens and their logprobs.

_TOKENS_PER_RUN = 64
_MIN_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.


def chat_logprobs(model: ServedModel, token_ids: Sequence[int], logprobs: Logprobs) -> Json:
    """Return an entry for each token, with the likeliest tokens at its position."""

    def make_entry(token_id: int, value: float) -> Json:
        token_bytes = model.token_bytes(token_id)
        return {
            "token": token_bytes.decode(errors="replace"),
            "logprob": max(value, _MIN_LOGPROB),
            "bytes": list(token_bytes),
        }

    def make_entries(run_token_ids: Sequence[int], run_logprobs: list[Logprob]) -> list[Json]:
        entries = []
        for token_id, logprob in zip(run_token_ids, run_logprobs, strict=True):
            entry = make_entry(token_id, logprob.value)
            entry["top_logprobs"] = list(map(make_entry, logprob.top_ids, logprob.top_values))
            entries.append(entry)
        return entries

    if len(token_ids) <= _TOKENS_PER_RUN:
        return {"content": make_entries(token_ids, logprobs[:]), "refusal": None}
    runs = _split_into_runs(token_ids, logprobs)
    content = deferred_array(encode_items(make_entries(*run)) for run in runs)
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Renders the four columns of a completion's logprobs. It must get the tokens in order."""

    def __init__(self, model: ServedModel) -> None:
        self.text_offset = 0  # This is where the next token's text begins.
        self._model = model

    def render(
        self, token_ids: Sequence[int], logprobs: Logprobs, prompt: "PromptLogprobs | None" = None
    ) -> Json:
        """Return the columns of these tokens, after those of the echoed prompt if there is one."""
        if prompt is None and len(token_ids) <= _TOKENS_PER_RUN:
            run = (token_ids, logprobs[:])
            return {name: render(*run) for name, render in self._columns.items()}

        def encode_whole_column(name: str) -> Iterator[bytes]:
            if prompt:
                yield from prompt.encode_column(name)
                self.text_offset = prompt.num_chars
            yield from self.encode_column(name, _split_into_runs(token_ids, logprobs))

        return {name: deferred_array(encode_whole_column(name)) for name in self._columns}

    def encode_column(self, name: str, runs: Iterable[Run]) -> Iterator[bytes]:
        """Yield one column's items, a run at a time."""
        for run in runs:
            yield encode_items(self._columns[name](*run))

    @property
    def _columns(self) -> dict[str, Callable[..., list[Any]]]:
        """This maps each column's name to the method that renders a run of it."""
        return {
            "tokens": self._tokens,
            "token_logprobs": self._token_logprobs,
            "top_logprobs": self._top_logprobs,
            "text_offset": self._text_offsets,
        }

    def _tokens(self, token_ids: Sequence[int], _: object) -> list[str]:
        return [self._token_text(token_id) for token_id in token_ids]

    def _token_logprobs(self, _: object, logprobs: list[Logprob | None]) -> list[float | None]:
        return [max(each.value, _MIN_LOGPROB) if each else None for each in logprobs]

    def _top_logprobs(
        self, token_ids: Sequence[int], logprobs: list[Logprob | None]
    ) -> list[dict[str, float] | None]:
        return [
            self._likeliest_by_text(token_id, logprob) if logprob else None
            for token_id, logprob in zip(token_ids, logprobs, strict=True)
        ]

    def _text_offsets(self, token_ids: Sequence[int], _: object) -> list[int]:
        text_offsets = []
        for token_id in token_ids:
            text_offsets.append(self.text_offset)
            self.text_offset += _num_chars_begun(self._model.token_bytes(token_id))
        return text_offsets

    def _likeliest_by_text(self, chosen_id: int, logprob: Logprob) -> dict[str, float]:
        """Return the logprobs of the likeliest tokens, and always of the chosen one."""
        top_logprobs: dict[str, float] = {}
        for token_id, value in zip(logprob.top_ids, logprob.top_values, strict=True):
            top_logprobs.setdefault(self._token_text(token_id), max(value, _MIN_LOGPROB))
        top_logprobs.setdefault(self._token_text(chosen_id), max(logprob.value, _MIN_LOGPROB))
        return top_logprobs

    def _token_text(self, token_id: int) -> str:
        token_bytes = self._model.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            # The token is a part of a character. This is how OpenAI spells one.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


class PromptLogprobs:
    """Renders an echoed prompt's columns once, for all the choices of that prompt."""

    def __init__(
        self, model: ServedModel, token_ids: list[int], logprobs: LogprobTable, *, is_shared: bool
    ) -> None:
        self._renderer = CompletionLogprobs(model)
        self._token_ids = token_ids
        self._logprobs = logprobs
        self._is_shared = is_shared
        self._encoded_columns: dict[str, list[bytes]] = {}

    @property
    def num_chars(self) -> int:
        """This is the length of the prompt's text, once its offsets have been rendered."""
        return self._renderer.text_offset

    def encode_column(self, name: str) -> Iterator[bytes]:
        """Yield one column's items. One choice must have read them all before the next begins."""
        if name in self._encoded_columns:
            yield from self._encoded_columns[name]
            return
        for items in self._renderer.encode_column(name, self._runs()):
            if self._is_shared:
                self._encoded_columns.setdefault(name, []).append(items)
            yield items

    def _runs(self) -> Iterator[Run]:
        # Nothing predicts the prompt's first token, so it has no logprob.
        yield self._token_ids[:1], [None]
        yield from _split_into_runs(self._token_ids[1:], self._logprobs)


def _split_into_runs(
    token_ids: Sequence[int], logprobs: Logprobs
) -> Iterator[tuple[Sequence[int], list[Logprob]]]:
    for start in range(0, len(token_ids), _TOKENS_PER_RUN):
        positions = slice(start, start + _TOKENS_PER_RUN)
        yield token_ids[positions], logprobs[positions]


def _num_chars_begun(utf8: bytes) -> int:
    """Count the characters whose first byte is here. Any further byte looks like 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
