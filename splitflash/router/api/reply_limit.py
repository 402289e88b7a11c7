"""This module holds a reply to `MAX_REPLY_ENTRIES`.

Most answers end long before `max_tokens`, which for chat is the whole context by default. So only
what is certain counts in advance, and the rest counts as it is generated.
"""

from splitflash.router.dispatch.prompt_queue import OutputLimit
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.input_processor import PreparedRequest


def output_limit(request: PreparedRequest) -> OutputLimit:
    """Return how many tokens the choices may generate in all. Raise if they must generate more."""
    body = request.body
    num_entries_left = limits.MAX_REPLY_ENTRIES - _num_prompt_entries(request)
    max_tokens = num_entries_left // (1 + (body.num_top_logprobs or 0))
    num_certain_tokens = 0
    for job in request.jobs:
        if body.echo:
            max_tokens -= body.n * len(job.prompt_token_ids)
        can_stop_early = job.stop_token_ids or body.stop
        min_tokens = max(body.min_tokens, 1) if can_stop_early else job.max_tokens
        num_certain_tokens += body.n * min_tokens
    if num_certain_tokens > max_tokens:
        raise _too_large()
    return OutputLimit(max_tokens, _too_large())


def _num_prompt_entries(request: PreparedRequest) -> int:
    """Count the entries of `prompt_token_ids` and `prompt_logprobs`."""
    body = request.body
    num_entries_per_token = 1 if body.return_token_ids else 0
    if body.prompt_logprobs is not None and not body.stream:
        num_entries_per_token += 1 + body.prompt_logprobs
    num_copies = 1 if isinstance(body, ChatRequest) else body.n
    num_prompt_tokens = sum(len(job.prompt_token_ids) for job in request.jobs)
    return num_copies * num_prompt_tokens * num_entries_per_token


def _too_large() -> ApiError:
    return ApiError(
        f"The reply is too large. It may have {limits.MAX_REPLY_ENTRIES:,} tokens and top logprobs "
        "over all its choices, echoed or scored prompts included. Ask for fewer choices, tokens or "
        "logprobs, or split the request.",
        code="reply_too_large",
    )
