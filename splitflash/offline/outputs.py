"""This module defines what `LLM` returns. The names and shapes are vLLM's."""

from dataclasses import dataclass

from splitflash.offline.engine import LocalRequest
from splitflash.router.api.logprobs import RankedLogprob, prompt_logprobs, ranked_logprobs
from splitflash.router.text.output_processor import ChoiceState
from splitflash.router.text.served_model import ServedModel

Logprob = RankedLogprob  # This is its name in vLLM.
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
    scored_prompt = None
    if job.prompt_logprobs is not None:
        table = first_choice.prompt_logprobs
        runs = prompt_logprobs(model, job.prompt_token_ids, table, job.prompt_logprobs)
        scored_prompt = [position for run in runs for position in run]
    return RequestOutput(
        request_id=state.request.id,
        prompt=state.request.prompt_texts[0],
        prompt_token_ids=job.prompt_token_ids,
        prompt_logprobs=scored_prompt,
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
        logprobs = [
            ranked_logprobs(model, token_id, logprob, choice.job.logprobs)
            for token_id, logprob in zip(token_ids, sampled_logprobs, strict=True)
        ]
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
