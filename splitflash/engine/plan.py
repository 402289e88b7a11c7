"""What the scheduler tells the model runner to do in one step, like vLLM's `SchedulerOutput`.

A plan is immutable and holds no tensor, so the same one can be sent to every rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from splitflash.messages import Job


@dataclass(frozen=True, slots=True)
class NewRequest:
    """A request takes over a request slot. It may be new, or resume after a preemption."""

    slot: int
    job: Job
    num_computed_tokens: int
    draft_context_start: int
    output_token_ids: tuple[int, ...]  # so far. The last one is the anchor.


@dataclass(frozen=True, slots=True)
class BlockTableUpdate:
    """These pages are appended to a request slot's block table in one pool."""

    pool: str
    slot: int
    first_index: int
    page_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class PageCopy:
    """One page is copied in every group of a pool, as a choice forks or a state resumes."""

    pool: str
    source: int
    destination: int


@dataclass(frozen=True, slots=True)
class DecodeItem:
    """One request drafts tokens, and the target verifies them. Plain decoding has no drafts."""

    slot: int
    # While an earlier step is in flight, only the device knows the anchor's position.
    # This is its upper bound.
    max_start: int
    # These drafts were copied from its context. If it has any, the drafter does not run for it.
    lookup_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PrefillChunk:
    """One request computes KV for tokens that are already known."""

    slot: int
    start: int
    token_ids: tuple[int, ...]
    samples_first_token: bool  # the chunk ends a prompt
    # If the job wants prompt logprobs, they have yet to be reported.
    reports_prompt_logprobs: bool

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class DraftLength:
    """Says how many of the drafter's tokens each decode item of a step verifies."""

    max_tokens: int
    # Some drafters give the probability that a draft is accepted. A request's drafts end before
    # the first whose probability is below this threshold.
    verify_threshold: float = 0.0
    # The drafter runs again only if that is expected to gain so many tokens for each request.
    continue_threshold: float = 0.0
    # The length was chosen for so many decoding requests. The step may have room for fewer.
    batch_size: int = 1


@dataclass(frozen=True, slots=True)
class PassShape:
    """A short pass of the target is padded to so many tokens and sequences, to fit a CUDA graph."""

    num_tokens: int
    num_seqs: int

    def has_room_for(self, num_tokens: int, num_seqs: int) -> bool:
        """Padding is at least one sequence, and each of its sequences needs a token."""
        return 0 < self.num_seqs - num_seqs <= self.num_tokens - num_tokens

    def padding_lens(self, query_lens: Sequence[int]) -> list[int]:
        """Return the lengths of the sequences that fill the pass up, after those given."""
        ones = [1] * (self.num_seqs - len(query_lens) - 1)
        return [*ones, self.num_tokens - sum(query_lens) - len(ones)]


@dataclass(frozen=True, slots=True)
class StepPlan:
    new_requests: tuple[NewRequest, ...] = ()
    table_updates: tuple[BlockTableUpdate, ...] = ()
    page_copies: tuple[PageCopy, ...] = ()
    decodes: tuple[DecodeItem, ...] = ()
    chunks: tuple[PrefillChunk, ...] = ()
    draft_length: DraftLength = DraftLength(0)
    num_padding: int = 0  # decode items that only fill the batch up to a padded size
    pass_shape: PassShape | None = None  # only a short step with prefill chunks has one

    @property
    def has_lookups(self) -> bool:
        return any(item.lookup_token_ids for item in self.decodes)
