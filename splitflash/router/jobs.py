"""Turns a request into jobs that workers can trust: whatever cannot be served is refused here."""

import secrets
from dataclasses import dataclass

from splitflash.messages import Job, Sampling
from splitflash.router.errors import ApiError
from splitflash.router.schema import Generation
from splitflash.router.text import Tokenizer

_GREEDY_BELOW = 1e-5  # dividing by less could overflow


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    eos_token_ids: frozenset[int]
    max_prompt: int  # these two allow for the pools as well as the model
    max_length: int
    verification: str


def make_job(model: ServedModel, id: str, prompt: list[int], options: Generation) -> Job:
    if not prompt:
        raise ApiError("The prompt is empty.", "prompt")
    if not 0 <= min(prompt) <= max(prompt) < model.vocab_size:
        raise ApiError(f"Token ids go from 0 to {model.vocab_size - 1}.", "prompt")
    return Job(
        id=id,
        prompt=prompt,
        max_tokens=_max_tokens(model, len(prompt), options.max_tokens),
        sampling=_sampling(model, options),
        stop_token_ids=frozenset() if options.ignore_eos else model.eos_token_ids,
        cache_salt=options.cache_salt or "",
    )


def _max_tokens(model: ServedModel, prompt: int, asked: int | None) -> int:
    room = model.max_length - prompt
    if prompt > model.max_prompt:
        problem = f"The prompt has {prompt} tokens, and may have {model.max_prompt}"
    elif asked is not None and asked > room:
        problem = (
            f"The prompt has {prompt} tokens, which leaves {room} and not the {asked} asked for"
        )
    else:
        return room if asked is None else asked
    raise ApiError(
        f"{problem}: the maximum context length is {model.max_length} tokens.",
        "max_tokens" if prompt <= model.max_prompt else "prompt",
        code="context_length_exceeded",
    )


def _sampling(model: ServedModel, options: Generation) -> Sampling:
    temperature = 1.0 if options.temperature is None else options.temperature
    if temperature < _GREEDY_BELOW:
        return Sampling()
    seeded = options.seed is not None
    seed = secrets.randbits(64) if options.seed is None else options.seed
    return Sampling(
        temperature=temperature,
        top_k=min(max(options.top_k or 0, 0), model.vocab_size),
        top_p=options.top_p or 1.0,
        seed=(seed + 2**63) % 2**64 - 2**63,
        coupled=seeded if model.verification == "auto" else model.verification == "coupled",
    )
