"""This module holds a reply to `MAX_REPLY_ENTRIES`.

Most answers end long before `max_tokens`, which for chat is the whole context by default. So only
what is certain counts in advance, and the rest counts as it is generated.
"""

from splitflash.router.dispatch.prompt_queue import OutputLimit
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.input_processor import PreparedRequest


def output_limit(request: PreparedRequest) -> OutputLimit:
    """Return how many tokens the choices may generate in all. Raise if they must generate more."""
    body = request.body
    max_tokens = limits.MAX_REPLY_ENTRIES // (1 + (body.num_top_logprobs or 0))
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


def _too_large() -> ApiError:
    return ApiError(
        f"The reply is too large. It may have {limits.MAX_REPLY_ENTRIES:,} tokens and top logprobs "
        "over all its choices, echoed prompts included. Ask for fewer choices, tokens or "
        "logprobs, or split the request.",
        code="reply_too_large",
    )
