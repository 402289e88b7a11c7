"""Turns a request into jobs that workers can trust: whatever cannot be served is refused here."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from splitflash.config.schema import ToolFormat
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.errors import SetupError
from splitflash.messages import Constraints, Job, SamplingOptions
from splitflash.router.api.errors import ApiError
from splitflash.router.api.schema import Generation, SamplingFields
from splitflash.router.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5  # dividing by less could overflow
_serials = itertools.count()


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    max_tokens: int | None


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    defaults: Defaults
    max_prompt: int  # these two allow for the pools as well as the model
    max_length: int
    verification: str
    tool_format: ToolFormat

    def check_name(self, name: str) -> None:
        if name and name != self.name:
            message = f"The model {name[:200]!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_prompt * self.tokenizer.longest_token:  # spares seconds of work
            raise self.too_long(f"The prompt has over {self.max_prompt} tokens", "prompt")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def too_long(self, problem: str, param: str) -> ApiError:
        message = f"{problem}: the maximum context length is {self.max_length} tokens."
        return ApiError(message, param, code="context_length_exceeded")


def read_defaults(generation_config: dict[str, Any]) -> Defaults:
    try:
        sampling = SamplingFields.model_validate(generation_config).model_dump()
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(f"generation_config.json: {error['loc'][0]}: {error['msg']}") from None
    return Defaults(sampling, generation_config.get("max_new_tokens"))


def make_jobs(
    model: ServedModel,
    id: str,
    prompts: list[list[int]],
    options: Generation,
    *,
    grammar: str = "",
    echo: bool = False,
) -> list[Job]:
    """One for each prompt. The other `n - 1` choices are its siblings."""
    unset = model.defaults.sampling.keys() - options.model_fields_set
    options = options.model_copy(update={key: model.defaults.sampling[key] for key in unset})
    _check_ids(model, options.stop_token_ids, "stop_token_ids")
    # Only EOS can end a grammar.
    eos = model.vocabulary.eos_token_ids if grammar or not options.ignore_eos else ()
    stops, rules = frozenset([*eos, *options.stop_token_ids]), _rules(model, options, grammar)
    jobs = []
    for prompt in prompts:
        _check_ids(model, prompt, "prompt")
        # A client may choose the request's id, so a serial number is what makes a job's unique.
        seeds = {f"{id}/{next(_serials)}": _seed(options.seed, n) for n in range(options.n)}
        own = next(iter(seeds))
        job = Job(
            id=own,
            prompt_token_ids=prompt,
            max_tokens=_max_tokens(model, len(prompt), options, echo),
            sampling=_sampling(model, options, seeds.pop(own)),
            stop_token_ids=stops,
            cache_salt=options.cache_salt,
            constraints=rules,
            logprobs=options.top_count,
            prompt_logprobs=options.top_count if echo else None,
            siblings=seeds,
        )
        jobs.append(job)
    return jobs


def _check_ids(model: ServedModel, tokens: Iterable[int], param: str) -> None:
    if max(tokens, default=0) >= model.vocabulary.size:
        raise ApiError(f"{param}: token ids go from 0 to {model.vocabulary.size - 1}.", param)


def _max_tokens(model: ServedModel, prompt: int, options: Generation, echo: bool) -> int:
    room, asked = model.max_length - prompt, options.max_completion_tokens or options.max_tokens
    if prompt == 0:
        raise ApiError("The prompt is empty.", "prompt")
    if prompt > model.max_prompt:
        problem = f"The prompt has {prompt} tokens, and may have {model.max_prompt}"
        raise model.too_long(problem, "prompt")
    if asked == 0 and not echo:
        raise ApiError("max_tokens must be at least 1, except with echo.", "max_tokens")
    if asked is None:
        asked = min(room, model.defaults.max_tokens or room)
    if asked > room:
        problem = f"The prompt has {prompt} tokens, which leaves {room}, and not {asked}"
        raise model.too_long(problem, "max_tokens")
    if options.min_tokens > asked:
        raise ApiError(f"min_tokens is more than max_tokens, {asked}.", "min_tokens")
    return max(asked, 1)


def _seed(seed: int | None, choice: int) -> int:
    """Choice 0 has the request's seed, so that `n` does not change the first answer."""
    if seed is None:
        seed = secrets.randbits(64)
    elif choice:
        seed = int.from_bytes(hashlib.sha256(f"{seed}/{choice}".encode()).digest()[:8])
    return (seed + 2**63) % 2**64 - 2**63


def _sampling(model: ServedModel, options: Generation, seed: int) -> SamplingOptions:
    if options.temperature < _GREEDY_BELOW:
        return SamplingOptions()
    seeded = options.seed is not None
    return SamplingOptions(
        temperature=options.temperature,
        top_k=options.top_k if 0 < options.top_k < model.vocabulary.size else 0,
        top_p=options.top_p,
        min_p=options.min_p,
        seed=seed,
        coupled=seeded if model.verification == "auto" else model.verification == "coupled",
    )


def _rules(model: ServedModel, options: Generation, grammar: str) -> Constraints | None:
    rules = Constraints(
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias={int(token): bias for token, bias in options.logit_bias.items()},
        min_tokens=options.min_tokens,
        grammar=grammar,
    )
    _check_ids(model, rules.logit_bias, "logit_bias")
    return None if rules == Constraints() else rules
