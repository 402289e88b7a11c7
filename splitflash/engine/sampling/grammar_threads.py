"""Compiles grammars and computes their masks, away from the step thread.

Each grammar in use has one thread, whatever the number of its choices, so a slow one holds up no
other. Processor time is counted for each grammar, and decides how it is treated:

- A quick one is worth a moment's wait. Its requests are in every step, and have drafts.
- A slow one is never waited for. Its requests sit out the steps for which their mask is late.
- One that stays too slow fails.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.heap import trim_heap

# A usual mask takes about a tenth of a millisecond.
QUICK_MASK_S = 0.002
QUICK_BURST_S = 0.05
MAX_MASK_S = 0.1
MAX_BURST_S = 2.0

_WAIT_S = 0.02
_WAIT_FOR_EACH_MASK_S = 0.0005
_TRIM_AFTER_S = 0.05  # a grammar that took less time than this has left little memory behind

# The result is one bit for each token, set if it is allowed. It is None if the grammar has failed.
MaskFuture = Future[bytes | None]


class _TimeBudget:
    """Is a token bucket of processor time, to which each of an answer's tokens adds a little."""

    def __init__(self, per_token_s: float, burst_s: float) -> None:
        self._per_token_s = per_token_s
        self._burst_s = burst_s
        self._balance_s = burst_s

    @property
    def is_spent(self) -> bool:
        return self._balance_s < 0

    def charge(self, seconds: float, num_tokens: int) -> None:
        balance_s = self._balance_s + num_tokens * self._per_token_s - seconds
        self._balance_s = min(max(balance_s, -self._burst_s), self._burst_s)


class GrammarThreads:
    """Holds a worker's grammars, like vLLM's `StructuredOutputManager`.

    Its methods are for the scheduler's thread.
    """

    def __init__(self, vocabulary: Vocabulary | None = None) -> None:
        """Without a `vocabulary`, no grammar can be served."""
        self.vocabulary = vocabulary
        # This is called on a grammar's thread, when a request that has sat out may be ready.
        self.on_mask_done: Callable[[], object] = lambda: None
        self.new_executor: Callable[[], Executor] = partial(ThreadPoolExecutor, 1, "grammar")
        self.processor_clock: Callable[[], float] = time.thread_time
        # Slow grammars take turns, so that together they keep only one core from the model.
        self.slow_turn = threading.Lock()
        self._threads: dict[str, _GrammarThread] = {}  # by the grammar's source

    def __len__(self) -> int:
        return len(self._threads)

    def open_choice(self, source: str, output_token_ids: list[int]) -> "ChoiceGrammar":
        """Start to follow an answer that has these tokens so far."""
        if source not in self._threads:
            self._threads[source] = _GrammarThread(self, source)
        return ChoiceGrammar(self._threads[source], output_token_ids)

    def close_unused(self, wanted_sources: Iterable[str]) -> None:
        """Free each grammar that no choice follows, unless a waiting request wants it."""
        unused = {source for source, thread in self._threads.items() if not thread.num_choices}
        if unused:
            for source in unused.difference(wanted_sources):
                self._threads.pop(source).close()


class _GrammarThread:
    """Compiles one grammar once, and does the work of all its choices in order."""

    def __init__(self, owner: GrammarThreads, source: str) -> None:
        self.owner = owner
        self.num_choices = 0
        self.is_late = True  # from a wait that was in vain, until some work ends
        self.compiled: Grammar | None = None
        self._quick_budget = _TimeBudget(QUICK_MASK_S, QUICK_BURST_S)
        self._max_budget = _TimeBudget(MAX_MASK_S, MAX_BURST_S)
        self.executor = owner.new_executor()
        self.executor.submit(self._compile, source)

    @property
    def is_quick(self) -> bool:
        return not self.is_late and not self._quick_budget.is_spent

    def close(self) -> None:
        self.executor.submit(self._free)
        self.executor.shutdown(wait=False)

    # The methods below run on the grammar's thread.

    def compute_mask(self, grammar: Grammar, token_ids: Sequence[int]) -> bytes | None:
        """Move `grammar` past these tokens, and return its next mask."""
        with self.owner.slow_turn if self._quick_budget.is_spent else nullcontext():
            started_at = self.owner.processor_clock()
            grammar.accept_tokens(token_ids)
            mask = grammar.compute_mask()
            seconds = self.owner.processor_clock() - started_at
        num_tokens = max(1, len(token_ids))
        self._quick_budget.charge(seconds, num_tokens)
        self._max_budget.charge(seconds, num_tokens)
        self.is_late = False
        # Another request may have the same grammar. It goes on as long as its own masks are quick.
        if self._max_budget.is_spent and seconds > num_tokens * MAX_MASK_S:
            grammar.error = "it is too slow to follow"
        return None if grammar.error else mask

    def _compile(self, source: str) -> None:
        """This time is charged to no budget, since the router has refused what takes too long."""
        assert self.owner.vocabulary
        self.compiled = Grammar(self.owner.vocabulary, source)
        self.compiled.compute_mask()  # every copy gets the lexer states that this builds

    def _free(self) -> None:
        self.compiled = None
        if self.owner.processor_clock() > _TRIM_AFTER_S:
            trim_heap()


class ChoiceGrammar:
    """Follows one running answer. Its methods only hand work to the grammar's thread."""

    def __init__(self, thread: _GrammarThread, output_token_ids: list[int]) -> None:
        self.thread = thread
        thread.num_choices += 1
        self._is_closed = False
        # Only the grammar's thread changes these two.
        self._answer: Grammar | None = None
        self._answer_with_drafts: Grammar | None = None
        self.accept_tokens(output_token_ids)

    @property
    def error(self) -> str:
        """Says why the answer cannot go on, and is empty while it can."""
        return self._answer.error if self._answer else ""

    def accept_tokens(self, token_ids: list[int]) -> None:
        """Add tokens to the answer, and start on `next_mask`, which is for the token after them."""
        self.next_mask: MaskFuture = self.thread.executor.submit(self._accept_tokens, token_ids)
        self.next_mask.add_done_callback(self._wake_scheduler)

    def add_draft(self, token_id: int) -> MaskFuture:
        """Start on the mask that follows one more draft. `accept_tokens` forgets the drafts."""
        return self.thread.executor.submit(self._add_draft, token_id)

    def close(self) -> None:
        """Drop the work that has not begun. No step that has this choice may be in flight."""
        self._is_closed = True
        self.thread.num_choices -= 1
        del self.next_mask  # its callback refers to this choice, which would outlive its request

    # The methods below run on the grammar's thread.

    def _accept_tokens(self, token_ids: list[int]) -> bytes | None:
        if self._is_closed:
            return None
        assert self.thread.compiled
        self._answer = self._answer or self.thread.compiled.copy()
        self._answer_with_drafts = None
        return self.thread.compute_mask(self._answer, token_ids)

    def _add_draft(self, token_id: int) -> bytes | None:
        if self._is_closed:
            return None
        # Drafts go to a copy, so that one which overruns a parser limit cannot fail the answer.
        assert self._answer
        self._answer_with_drafts = self._answer_with_drafts or self._answer.copy()
        return self.thread.compute_mask(self._answer_with_drafts, [token_id])

    def _wake_scheduler(self, _: MaskFuture) -> None:
        self.thread.owner.on_mask_done()


def wait_for_quick_masks(masks: dict[ChoiceGrammar, MaskFuture]) -> None:
    """Wait a moment for those masks whose grammars are quick. One that is late loses that name."""
    awaited = {
        mask: choice.thread
        for choice, mask in masks.items()
        if choice.thread.is_quick and not mask.done()
    }
    if not awaited:
        return
    _, late_masks = wait(awaited, timeout=_WAIT_S + len(awaited) * _WAIT_FOR_EACH_MASK_S)
    for mask in late_masks:
        awaited[mask].is_late = True
