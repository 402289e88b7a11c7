"""This module lets requests with much work to do take turns on the event loop."""

import asyncio
from functools import lru_cache


async def wait_for_turn() -> None:
    """Pause between two bounded pieces of work, while the loop serves everything else.

    One caller goes on in each pass of the loop. So a hundred large replies delay a stream no more
    than one does.
    """
    async with _lock_of(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _lock_of(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Return the loop's one lock. A lock cannot be used from a second loop."""
    return asyncio.Lock()
