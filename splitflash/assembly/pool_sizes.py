"""Divides the KV cache between the pool that keeps every token and the pools that slide.

Short requests fill all pools at one rate, and long ones fill only the full pool. So no fixed split
is the best for both, and the one here loses the same share on either.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from splitflash.engine.cache.spec import pages_for
from splitflash.engine.spec import SchedulerLimits

PagesByWindow = dict[int | None, int]
"""The number of pages in each of the target's pools. The full pool has the window None."""

# A window pool has room for the chunks of so many long prompts, beside its requests' windows. One
# prompt can take a whole step, and the second is ready to go on when the first ends.
_NUM_PROMPTS_IN_PROGRESS = 2
# Windows that only the prefix cache holds may take this share of the full pool's memory.
_CACHED_WINDOWS_SHARE = 0.25


def max_held_tokens(window: int, page_size: int, limits: SchedulerLimits) -> int:
    """Return an upper bound of the room that one request takes in a window pool of the target."""
    span = window + 2 * page_size  # a window may begin and end anywhere in a page
    # A prompt holds the window of its prefix cache hit, and a window of its own.
    return 2 * span + limits.max_prefill_tokens_in_flight + limits.num_lookahead_tokens


def pages_while_decoding(window: int, page_size: int, limits: SchedulerLimits) -> int:
    """Return the most pages that a request holds in a window pool once its prompt is computed."""
    # A request keeps the pages that its lookups took.
    num_tokens_ahead = max(limits.num_lookahead_tokens, 1 + limits.max_lookup_tokens)
    # What it keeps may start anywhere in a page, which takes up to one page more.
    return pages_for(window + num_tokens_ahead, page_size) + 1


@dataclass(frozen=True)
class PoolSizer:
    """Chooses how many pages each of the target's pools has."""

    page_bytes: dict[int | None, int]  # of each pool, by its window
    page_size: int
    limits: SchedulerLimits
    prefix_reuse: bool
    max_window_tokens: int | None  # the setting, which overrules the window pools' size

    @property
    def has_split(self) -> bool:
        """Whether there is both a full pool and a window pool. If not, all pools have one size."""
        return None in self.page_bytes and bool(self._windows)

    @property
    def longest_request_pages(self) -> int:
        """A request of `max_model_len` fits so many pages of a pool that frees none."""
        return self.limits.max_positions // self.page_size + 1

    @property
    def min_window_tokens(self) -> int:
        """With less room in a window pool, a long prompt might never be admitted."""
        return max(map(self._min_window_pages, self._windows)) * self.page_size

    def for_pages(self, num_pages: int) -> PagesByWindow:
        """Return a full pool of this size, and window pools so large that it fills up first."""
        return self._split(num_pages, num_window_pages=num_pages)

    def smallest_for(self, num_pages: int) -> PagesByWindow:
        """Return a full pool of this size, and window pools that serve just one long request."""
        return self._split(num_pages, num_window_pages=0)

    def balanced(self, num_pages: int) -> PagesByWindow:
        """Return pools that suit short and long requests equally, given the full pool's size.

        Larger window pools help short requests, and hurt the longest. Both get at least half of
        what the best split for their length would hold, if

            window pages / full pages = a longest request's bytes / its bytes if no layer slid
        """
        longest = self.limits.max_model_len
        held_bytes = sum((window or longest) * size for window, size in self.page_bytes.items())
        ratio = held_bytes / (longest * sum(self.page_bytes.values()))
        return self._split(num_pages, num_window_pages=math.ceil(num_pages * ratio))

    def largest_fitting(
        self, page_counts: range, fits: Callable[[PagesByWindow], bool]
    ) -> PagesByWindow | None:
        """Return the largest balanced pools that fit, with one of these sizes for the full pool."""
        num_pages = _last_where(page_counts, lambda count: fits(self.balanced(count)))
        if num_pages is None:
            return None
        # The window pools give up room if a request of `max_model_len` then fits.
        longest = self.longest_request_pages
        if num_pages < longest and fits(self.smallest_for(longest)):
            num_pages = longest

        def with_window_pages(count: int) -> PagesByWindow:
            return self._split(num_pages, num_window_pages=count)

        count = _last_where(range(num_pages + 1), lambda count: fits(with_window_pages(count)))
        assert count is not None
        return with_window_pages(count)

    @property
    def _windows(self) -> list[int]:
        return [window for window in self.page_bytes if window is not None]

    def _split(self, num_pages: int, num_window_pages: int) -> PagesByWindow:
        """Return these sizes, but with no window pool too small to work or too large to fill."""
        sizes = dict.fromkeys(self.page_bytes, num_pages)
        if not self.has_split:
            return sizes
        for window in self._windows:
            if self.max_window_tokens is None:
                size = min(num_window_pages, self._max_window_pages(window, num_pages))
                size = max(size, self._min_window_pages(window))
            else:
                size = self.max_window_tokens // self.page_size
            sizes[window] = min(size, num_pages)
        return sizes

    def _min_window_pages(self, window: int) -> int:
        num_tokens = max_held_tokens(window, self.page_size, self.limits)
        return min(pages_for(num_tokens, self.page_size), self.longest_request_pages)

    def _max_window_pages(self, window: int, num_full_pages: int) -> int:
        """Return the pages for a window in every request slot, for chunks, and for cached windows.

        A lease keeps its request's slot, so the windows that await a hand-off are counted too.
        """
        limits = self.limits
        num_pages = limits.max_running * pages_while_decoding(window, self.page_size, limits)
        num_prompts = min(_NUM_PROMPTS_IN_PROGRESS, limits.max_running)
        num_pages += num_prompts * pages_for(limits.max_prefill_tokens_in_flight, self.page_size)
        if self.prefix_reuse:
            cached_bytes = _CACHED_WINDOWS_SHARE * num_full_pages * self.page_bytes[None]
            num_pages += int(cached_bytes / sum(self.page_bytes[each] for each in self._windows))
        # Admission leaves up to two pages free for each running request.
        return num_pages + 2 * limits.max_running


def _last_where(counts: range, holds: Callable[[int], bool]) -> int | None:
    """Return the last count for which a condition holds. It must hold for all before that one."""
    num_holding = bisect.bisect(counts, False, key=lambda count: not holds(count))
    return counts[num_holding - 1] if num_holding else None
