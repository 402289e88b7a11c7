"""Divides a step's tokens among prompts. A short one goes ahead, and a long one never starves."""

from splitflash.engine.request import Request


def choose_chunk_sizes(
    prefilling: list[Request], token_budget: int, max_chunk_size: int
) -> dict[Request, int]:
    """Return the size of each request's chunk. `prefilling` is in the scheduler's order.

    Half of the budget is kept for the first request. Within each priority, the rest goes to the
    prompts with the least left to compute. So prompts of one length are still served one by one.
    """
    if not prefilling:
        return {}
    first = prefilling[0]
    sizes = {first: min(_largest_chunk(first, max_chunk_size), -(-token_budget // 2))}
    token_budget -= sizes[first]

    def urgency(request: Request) -> tuple[int, int]:
        return request.job.priority, request.num_unscheduled_prefill_tokens

    for request in sorted(prefilling, key=urgency):
        if token_budget == 0:
            break
        size = sizes.get(request, 0)
        num_added = min(_largest_chunk(request, max_chunk_size) - size, token_budget)
        sizes[request] = size + num_added
        token_budget -= num_added
    return sizes


def _largest_chunk(request: Request, max_chunk_size: int) -> int:
    end = request.num_prefill_tokens
    # The drafter's context begins at the start of a chunk. Otherwise its first entry could be made
    # from the hidden token before it.
    if request.num_scheduled_tokens < request.draft_context_start:
        end = request.draft_context_start
    return min(end - request.num_scheduled_tokens, max_chunk_size)
