"""This module renders a completion's logprobs, which are four columns with an item for a token."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from splitflash.messages import Logprob, LogprobTable
from splitflash.router.api.fragments import deferred_array, encode_items
from splitflash.router.api.logprobs import MIN_LOGPROB, TOKENS_PER_RUN, Logprobs, split_into_runs
from splitflash.router.text.output_processor import ChoiceDelta, ChoiceOutput
from splitflash.router.text.served_model import ServedModel
from splitflash.router.text.text_offsets import TextOffsets

Json = dict[str, Any]
EncodedColumns = dict[str, Iterator[bytes]]
"""This maps each column's name to its items, which are encoded a run at a time as they are read."""

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionLogprobs:
    """Renders the logprobs of one choice. It must get the choice's outputs in order."""

    def __init__(
        self, model: ServedModel, num_top: int, offsets: TextOffsets, echoed: EncodedColumns | None
    ) -> None:
        self._columns = _Columns(model, num_top)
        self._offsets = offsets
        self._echoed = echoed
        # A stream holds back text that may begin a stop string. The tokens in it wait too, since
        # their offsets depend on whether it is cut off.
        self._held_token_ids: list[int] = []
        self._held_logprobs: list[Logprob] = []
        self._held_offsets: list[int] = []

    def render(self, output: ChoiceDelta | ChoiceOutput, num_chars: int) -> Json:
        """Return the columns. With this output, the choice's text has `num_chars` characters."""
        token_ids: Sequence[int]
        logprobs: Logprobs
        offsets: Iterable[int]
        if isinstance(output, ChoiceDelta):
            token_ids, logprobs, offsets = self._release(output, num_chars)
        else:
            token_ids, logprobs = output.token_ids, output.logprobs
            offsets = map(self._offsets.push, token_ids)
        # A token that a stop string has cut off points at the end of the text.
        offsets = (min(offset, num_chars) for offset in offsets)

        echoed, self._echoed = self._echoed, None
        if not echoed and len(token_ids) <= TOKENS_PER_RUN:
            return self._columns.render(token_ids, logprobs[:], offsets)
        columns = self._columns.encode(token_ids, logprobs, offsets)
        if echoed:
            columns = {name: itertools.chain(echoed[name], columns[name]) for name in _COLUMNS}
        return {name: deferred_array(items) for name, items in columns.items()}

    def _release(
        self, delta: ChoiceDelta, num_chars: int
    ) -> tuple[list[int], list[Logprob], list[int]]:
        """Add a delta's tokens to those held, and take out all whose offsets are certain."""
        self._held_token_ids += delta.token_ids
        self._held_logprobs += delta.logprobs
        self._held_offsets += map(self._offsets.push, delta.token_ids)
        end = None if delta.finish_reason else bisect.bisect_right(self._held_offsets, num_chars)
        released = self._held_token_ids[:end], self._held_logprobs[:end], self._held_offsets[:end]
        del self._held_token_ids[:end], self._held_logprobs[:end], self._held_offsets[:end]
        return released


def echoed_columns(
    model: ServedModel,
    token_ids: list[int],
    logprobs: LogprobTable,
    offsets: Iterable[int],
    *,
    num_top: int,
    num_choices: int,
) -> list[EncodedColumns]:
    """Return a prompt's columns for each of its choices. They are rendered only once."""
    columns = _Columns(model, num_top)
    offsets = iter(offsets)
    # Nothing predicts the prompt's first token, so it has no logprob.
    first = columns.render(token_ids[:1], [None], [next(offsets)])
    rest = columns.encode(token_ids[1:], logprobs, offsets)
    copies = {
        name: itertools.tee(itertools.chain([encode_items(first[name])], rest[name]), num_choices)
        for name in _COLUMNS
    }
    return [{name: copies[name][index] for name in _COLUMNS} for index in range(num_choices)]


class _Columns:
    """Turns tokens and their logprobs into columns."""

    def __init__(self, model: ServedModel, num_top: int) -> None:
        self._model = model
        self._num_top = num_top

    def render(
        self, token_ids: Sequence[int], logprobs: Sequence[Logprob | None], offsets: Iterable[int]
    ) -> Json:
        return {
            "tokens": self._tokens(token_ids),
            "token_logprobs": self._token_logprobs(logprobs),
            "top_logprobs": self._top_logprobs(token_ids, logprobs),
            "text_offset": list(offsets),
        }

    def encode(
        self, token_ids: Sequence[int], logprobs: Logprobs, offsets: Iterable[int]
    ) -> EncodedColumns:
        offsets = iter(offsets)
        starts = range(0, len(token_ids), TOKENS_PER_RUN)
        runs: dict[str, Iterator[list[Any]]] = {
            "tokens": (self._tokens(token_ids[start : start + TOKENS_PER_RUN]) for start in starts),
            "token_logprobs": (
                self._token_logprobs(run) for _, run in split_into_runs(token_ids, logprobs)
            ),
            "top_logprobs": (
                self._top_logprobs(*run) for run in split_into_runs(token_ids, logprobs)
            ),
            "text_offset": (list(itertools.islice(offsets, TOKENS_PER_RUN)) for _ in starts),
        }
        return {name: map(encode_items, items) for name, items in runs.items()}

    def _tokens(self, token_ids: Sequence[int]) -> list[str]:
        return [self._token_text(token_id) for token_id in token_ids]

    def _token_logprobs(self, logprobs: Sequence[Logprob | None]) -> list[float | None]:
        return [max(each.value, MIN_LOGPROB) if each else None for each in logprobs]

    def _top_logprobs(
        self, token_ids: Sequence[int], logprobs: Sequence[Logprob | None]
    ) -> list[dict[str, float] | None]:
        return [
            self._likeliest_by_text(token_id, logprob) if logprob else None
            for token_id, logprob in zip(token_ids, logprobs, strict=True)
        ]

    def _likeliest_by_text(self, chosen_id: int, logprob: Logprob) -> dict[str, float]:
        """Return the logprobs of the likeliest tokens, and always of the chosen one."""
        top_logprobs: dict[str, float] = {}
        # A prompt has more of them if `prompt_logprobs` asked for more.
        top_ids = logprob.top_ids[: self._num_top]
        for token_id, value in zip(top_ids, logprob.top_values, strict=False):
            top_logprobs.setdefault(self._token_text(token_id), max(value, MIN_LOGPROB))
        top_logprobs.setdefault(self._token_text(chosen_id), max(logprob.value, MIN_LOGPROB))
        return top_logprobs

    def _token_text(self, token_id: int) -> str:
        token_bytes = self._model.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            # The token is a part of a character. This is how OpenAI spells one.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
