"""This module defines what `LLM` returns. The names and shapes are vLLM's."""

from dataclasses import dataclass

from splitflash import messages
from splitflash.offline.engine import LocalRequest
from splitflash.router.text.output_processor import ChoiceState
from splitflash.router.text.served_model import ServedModel


@dataclass(frozen=True)
class Logprob:
    """Holds one token's log-probability at one position."""

    logprob: float
    rank: int | None  # The likeliest token has 1. A chosen token outside the top ones has None.
    decoded_token: str


PositionLogprobs = dict[int, Logprob]
"""This maps token ids to logprobs: first the token at that position, then the likeliest others."""


@dataclass
class CompletionOutput:
    """Holds one of a prompt's `n` answers."""

    index: int
    text: str
    token_ids: list[int]  # These include a final EOS, and all the tokens of a stop string.
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: str  # This is "stop", "length", or "error" if a grammar could not be followed.
    stop_reason: str | int | None  # This is the stop string or stop token that was met, if any.
    # These are the tokens from each decode step: the accepted drafts, plus one.
    spec_accepted_per_step: list[int]


@dataclass
class RequestOutput:
    """Holds one prompt and its answers."""

    request_id: str
    prompt: str | None  # A chat has the text of its template here, and token ids have None.
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # The first token has None.
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def make_request_output(model: ServedModel, state: LocalRequest) -> RequestOutput:
    """Convert a request that has one prompt, and has ended."""
    (first_choice,) = state.processor.first_choices
    job = first_choice.job
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    if job.prompt_logprobs is not None:
        scored = _convert_logprobs(model, job.prompt_token_ids[1:], first_choice.prompt_logprobs[:])
        prompt_logprobs = [None, *scored]
    return RequestOutput(
        request_id=state.request.id,
        prompt=state.request.prompt_texts[0],
        prompt_token_ids=job.prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=[_make_completion_output(model, choice) for choice in state.processor.choices],
        num_cached_tokens=first_choice.prefill_stats.cached_tokens,
    )


def _make_completion_output(model: ServedModel, choice: ChoiceState) -> CompletionOutput:
    output = choice.output
    token_ids = output.token_ids.tolist()
    logprobs = None
    cumulative_logprob = None
    if choice.job.logprobs is not None:
        sampled_logprobs = output.logprobs[:]
        logprobs = _convert_logprobs(model, token_ids, sampled_logprobs)
        cumulative_logprob = sum(logprob.value for logprob in sampled_logprobs)
    return CompletionOutput(
        index=output.index,
        text=output.text,
        token_ids=token_ids,
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=output.finish_reason or "error",
        stop_reason=output.stop_reason,
        spec_accepted_per_step=choice.num_tokens_per_step.tolist(),
    )


def _convert_logprobs(
    model: ServedModel, token_ids: list[int], logprobs: list[messages.Logprob]
) -> list[PositionLogprobs]:
    def make_logprob(token_id: int, value: float, rank: int | None) -> Logprob:
        text = model.token_bytes(token_id).decode(errors="replace")
        return Logprob(logprob=value, rank=rank, decoded_token=text)

    positions = []
    # A request that failed at its first token has no logprobs for its prompt.
    for token_id, logprob in zip(token_ids, logprobs, strict=False):
        position = {token_id: make_logprob(token_id, logprob.value, rank=None)}
        top = zip(logprob.top_ids, logprob.top_values, strict=True)
        for rank, (top_id, value) in enumerate(top, start=1):
            position[top_id] = make_logprob(top_id, value, rank)
        positions.append(position)
    return positions
