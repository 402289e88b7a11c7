"""This module renders logprobs with an entry for each token: a chat's, and `prompt_logprobs`.

Few tokens are rendered at once. More are deferred, and rendered a run of tokens at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from splitflash.messages import Logprob, LogprobTable
from splitflash.router.api.fragments import deferred_array, encode_items
from splitflash.router.text.served_model import ServedModel

Json = dict[str, Any]
Logprobs = list[Logprob] | LogprobTable

TOKENS_PER_RUN = 64
MIN_LOGPROB = -9999.0  # This stands for minus infinity, which JSON lacks.


def chat_logprobs(model: ServedModel, token_ids: Sequence[int], logprobs: Logprobs) -> Json:
    """Return an entry for each token, with the likeliest tokens at its position."""

    def make_entry(token_id: int, value: float) -> Json:
        token_bytes = model.token_bytes(token_id)
        return {
            "token": token_bytes.decode(errors="replace"),
            "logprob": max(value, MIN_LOGPROB),
            "bytes": list(token_bytes),
        }

    def make_entries(run_token_ids: Sequence[int], run_logprobs: list[Logprob]) -> list[Json]:
        entries = []
        for token_id, logprob in zip(run_token_ids, run_logprobs, strict=True):
            entry = make_entry(token_id, logprob.value)
            entry["top_logprobs"] = list(map(make_entry, logprob.top_ids, logprob.top_values))
            entries.append(entry)
        return entries

    if len(token_ids) <= TOKENS_PER_RUN:
        return {"content": make_entries(token_ids, logprobs[:]), "refusal": None}
    runs = split_into_runs(token_ids, logprobs)
    content = deferred_array(encode_items(make_entries(*run)) for run in runs)
    return {"content": content, "refusal": None}


@dataclass(frozen=True)
class RankedLogprob:
    """Holds one token's log-probability at one position, as vLLM reports it."""

    logprob: float
    rank: int  # The likeliest token has 1.
    decoded_token: str


def ranked_logprobs(
    model: ServedModel, token_id: int, logprob: Logprob, num_top: int
) -> dict[int, RankedLogprob]:
    """Map token ids to logprobs: first the token at this position, then the likeliest others."""

    def make_entry(token_id: int, value: float, rank: int) -> RankedLogprob:
        text = model.token_bytes(token_id).decode(errors="replace")
        return RankedLogprob(logprob=max(value, MIN_LOGPROB), rank=rank, decoded_token=text)

    entries = {token_id: make_entry(token_id, logprob.value, logprob.rank)}
    for index, top_id in enumerate(logprob.top_ids[:num_top]):
        entries[top_id] = make_entry(top_id, logprob.top_values[index], rank=index + 1)
    return entries


def prompt_logprobs(
    model: ServedModel, token_ids: list[int], logprobs: LogprobTable, num_top: int
) -> Iterator[list[dict[int, RankedLogprob] | None]]:
    """Yield vLLM's `prompt_logprobs`, a run of tokens at a time."""
    yield [None]  # Nothing predicts the prompt's first token.
    for run in split_into_runs(token_ids[1:], logprobs):
        # A request that failed at its first token has no logprobs for its prompt.
        yield [ranked_logprobs(model, *scored, num_top) for scored in zip(*run, strict=False)]


def split_into_runs(
    token_ids: Sequence[int], logprobs: Logprobs
) -> Iterator[tuple[Sequence[int], list[Logprob]]]:
    for start in range(0, len(token_ids), TOKENS_PER_RUN):
        positions = slice(start, start + TOKENS_PER_RUN)
        yield token_ids[positions], logprobs[positions]
