"""Says where in a prompt a hybrid model's recurrent state is saved, for later prompts to resume.

The scheduler follows this, and the router guesses from it what each worker has cached.
"""

# A chat's next turn may part from this prompt a few tokens before its end, because templates drop
# the opening of the reasoning from earlier turns.
_TURN_MARGIN = 8
_MIN_INTERVAL = 2048
_MAX_INTERVALS = 8


def prompt_snapshot_positions(num_prompt_tokens: int, page_size: int) -> set[int]:
    """Return the numbers of tokens after which the state is saved. Each ends a page of KV."""
    # The interval doubles with the prompt, so that prompts of any length have positions in common.
    interval = -(-_MIN_INTERVAL // page_size) * page_size
    while interval * _MAX_INTERVALS < num_prompt_tokens:
        interval *= 2
    positions = set(range(interval, num_prompt_tokens, interval))
    next_turn = (num_prompt_tokens - _TURN_MARGIN) // page_size * page_size
    if next_turn > 0:
        positions.add(next_turn)
    return positions
