"""This module makes the jobs for tokenized prompts.

Workers trust a job, so whatever they could not serve is refused here.
"""

import hashlib
import itertools
import secrets
from collections.abc import Iterable

from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.served_model import ServedModel

# A lower temperature means greedy sampling, since dividing logits by it could overflow.
_MIN_TEMPERATURE = 1e-5
# A client may choose its request's id, so a serial number is what makes a job's id unique.
_job_serials = itertools.count()


def make_jobs(
    model: ServedModel,
    request_id: str,
    prompts: list[list[int]],
    body: GenerationRequest,
    *,
    grammar: str = "",
    echo: bool = False,
) -> list[Job]:
    """Return one job for each prompt. The prompt's other `n - 1` choices are the job's siblings."""
    body = _with_model_defaults(model, body)
    stop_token_ids = _stop_token_ids(model, body, has_grammar=bool(grammar))
    constraints = _constraints(model, body, grammar)

    jobs = []
    for prompt_token_ids in prompts:
        check_prompt_length(model, len(prompt_token_ids))
        _check_token_ids(model, prompt_token_ids, "prompt")
        job_ids = [f"{request_id}/{next(_job_serials)}" for _ in range(body.n)]
        seeds = [_choice_seed(body.seed, choice_index) for choice_index in range(body.n)]
        job = Job(
            id=job_ids[0],
            prompt_token_ids=prompt_token_ids,
            max_tokens=_max_tokens(model, body, len(prompt_token_ids), echo=echo),
            sampling=_sampling_options(model, body, seeds[0]),
            stop_token_ids=stop_token_ids,
            cache_salt=body.cache_salt,
            priority=body.priority,
            constraints=constraints,
            logprobs=body.num_top_logprobs,
            prompt_logprobs=_num_prompt_logprobs(body, echo=echo),
            siblings=dict(zip(job_ids[1:], seeds[1:], strict=True)),
        )
        jobs.append(job)
    return jobs


def _with_model_defaults(model: ServedModel, body: GenerationRequest) -> GenerationRequest:
    """Fill the sampling fields that the client left out from the model's generation config."""
    missing = model.default_sampling.keys() - body.model_fields_set
    return body.model_copy(update={name: model.default_sampling[name] for name in missing})


def _check_token_ids(model: ServedModel, token_ids: Iterable[int], param: str) -> None:
    if max(token_ids, default=0) >= model.vocabulary.size:
        raise ApiError(f"{param}: token ids go from 0 to {model.vocabulary.size - 1}.", param)


def check_prompt_length(model: ServedModel, num_prompt_tokens: int) -> None:
    if num_prompt_tokens == 0:
        raise ApiError("The prompt is empty.", "prompt")
    if num_prompt_tokens > model.max_prompt_tokens:
        raise model.too_long_prompt_error(num_prompt_tokens)


def _stop_token_ids(
    model: ServedModel, body: GenerationRequest, *, has_grammar: bool
) -> frozenset[int]:
    _check_token_ids(model, body.stop_token_ids, "stop_token_ids")
    # A complete grammar allows nothing but EOS, so with a grammar EOS cannot be ignored.
    if body.ignore_eos and not has_grammar:
        return frozenset(body.stop_token_ids)
    return frozenset([*model.vocabulary.eos_token_ids, *body.stop_token_ids])


def _max_tokens(
    model: ServedModel, body: GenerationRequest, num_prompt_tokens: int, *, echo: bool
) -> int:
    """Return the job's limit, or refuse a limit for which the prompt leaves no room."""
    num_tokens_left = model.max_model_len - num_prompt_tokens
    max_tokens = body.requested_max_tokens
    if max_tokens == 0 and not echo:
        raise ApiError("max_tokens must be at least 1, except with echo.", "max_tokens")
    if max_tokens is None:
        max_tokens = min(num_tokens_left, model.default_max_tokens or num_tokens_left)
    elif body.max_tokens_is_ceiling:
        max_tokens = min(num_tokens_left, max_tokens)
    if max_tokens > num_tokens_left:
        raise model.too_long_answer_error(num_prompt_tokens, max_tokens)
    if body.min_tokens > max_tokens:
        raise ApiError(f"min_tokens is more than max_tokens, {max_tokens}.", "min_tokens")
    # A worker always samples a token. If the client asked for none, `ChoiceState` drops it.
    return max(max_tokens, 1)


def _num_prompt_logprobs(body: GenerationRequest, *, echo: bool) -> int | None:
    """Return how many top logprobs serve both `echo` and `prompt_logprobs`, if either asks."""
    counts = [body.num_top_logprobs] if echo else []
    if not body.stream:
        counts.append(body.prompt_logprobs)
    elif body.prompt_logprobs:
        # Chunks have no place for them. vLLM refuses this too, and lets a 0 pass.
        raise ApiError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
    return max((count for count in counts if count is not None), default=None)


def _choice_seed(request_seed: int | None, choice_index: int) -> int:
    """Return a choice's seed as a signed 64-bit number.

    The first choice has the request's own seed, so that `n` does not change the first answer.
    """
    if request_seed is None:
        seed = secrets.randbits(64)
    elif choice_index == 0:
        seed = request_seed
    else:
        digest = hashlib.sha256(f"{request_seed}/{choice_index}".encode()).digest()
        seed = int.from_bytes(digest[:8])
    return (seed + 2**63) % 2**64 - 2**63


def _sampling_options(model: ServedModel, body: GenerationRequest, seed: int) -> SamplingOptions:
    # A top_p of 0 leaves only the likeliest token.
    if body.temperature < _MIN_TEMPERATURE or body.top_p == 0:
        return SamplingOptions()
    if model.verification == "auto":
        # Only coupled verification gives a seed the same text whatever is drafted.
        coupled = body.seed is not None
    else:
        coupled = model.verification == "coupled"
    return SamplingOptions(
        temperature=body.temperature,
        top_k=body.top_k if 0 < body.top_k < model.vocabulary.size else 0,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=seed,
        coupled=coupled,
    )


def _constraints(model: ServedModel, body: GenerationRequest, grammar: str) -> Constraints | None:
    """Return None if nothing changes the logits, so that workers can skip that stage."""
    constraints = Constraints(
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias={int(token_id): bias for token_id, bias in body.logit_bias.items()},
        min_tokens=body.min_tokens,
        grammar=grammar,
    )
    _check_token_ids(model, constraints.logit_bias, "logit_bias")
    return None if constraints == Constraints() else constraints
