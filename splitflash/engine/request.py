"""The scheduler's state for one request."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from splitflash.engine.cache.block_table import BlockTable
from splitflash.engine.lookup.matcher import ContextMatcher
from splitflash.engine.sampling.grammar_threads import ChoiceGrammar
from splitflash.messages import FinishReason, Job, LogprobTable


class RequestStatus(Enum):
    WAITING = auto()  # for a request slot and pages
    WAITING_FOR_REMOTE_KV = auto()  # it has them, and a prefill worker's KV is on its way
    LOADING = auto()  # it has them, and a cache tier's pages are on their way
    RUNNING = auto()
    FINISHED = auto()


class UnloadedPage(NamedTuple):
    """A request holds this page as a prefix cache hit, and a cache tier has yet to fill it."""

    pool: str
    page_index: int  # it is cached under the hash of this page of the request's tokens
    page_id: int


@dataclass(eq=False)
class Request:
    job: Job

    # The engine has no roles. These fields say how a request enters and leaves it.
    remote_prefill: bool = False  # another worker computes its prompt
    remote_decode: bool = False  # another worker reads its pages, and decodes
    will_decode: bool = True  # otherwise it stops at its first token, and keeps its pages
    # The drafter sees no position before this one, because that draft KV never came.
    draft_context_start: int = 0

    status: RequestStatus = RequestStatus.WAITING
    token_ids: list[int] = field(init=False)  # the prompt, and then the answer so far
    # These are packed chunk by chunk. Packing a long prompt's at once would pause every stream.
    prompt_logprobs: LogprobTable | None = None

    slot: int | None = None  # its request slot, which is its row of all state on the device
    is_on_device: bool = False  # a plan has set up that slot
    block_tables: dict[str, BlockTable] = field(default_factory=dict)  # by pool
    page_hashes: list[bytes] = field(default_factory=list)
    # These two are set only during its admission. The pages at the indices in the first, by pool,
    # count as cached because a tier has them. The second lists those that its hit has then taken.
    loadable_pages: dict[str, set[int]] = field(default_factory=dict)
    unloaded_pages: list[UnloadedPage] = field(default_factory=list)
    grammar: ChoiceGrammar | None = None  # if its job has one, for as long as it has a slot
    matcher: ContextMatcher | None = None  # with lookups, from its first decode step on

    # During prefill, cached <= computed <= scheduled <= prefill. Decoding moves only computed on.
    num_cached_tokens: int = 0
    num_computed_tokens: int = 0
    num_scheduled_tokens: int = 0
    num_prefill_tokens: int = 0
    # The prefix cache had the KV of so many tokens. A hybrid model reuses fewer, unless it also has
    # a snapshot of the state at that position.
    num_matched_tokens: int = 0
    # The full pool alone had so many. That is more if the window which ends there was evicted.
    num_full_pool_hit_tokens: int = 0

    num_steps_in_flight: int = 0
    min_tokens_in_flight: int = 0  # those steps yield at least so many
    has_lookups_in_flight: bool = False
    last_step_number: int = 0

    arrival_order: int = 0
    # Prompts of so many tokens were admitted past it, while it was first in line and lacked pages.
    num_overtaking_tokens: int = 0
    waits_for_pool: str | None = None  # this pool had no room at the last try to give it pages
    arrived_at: float = 0.0
    admitted_at: float = 0.0
    prefill_s: float = 0.0  # its share of the steps that have computed its prompt

    def __post_init__(self) -> None:
        self.token_ids = self.job.prompt_token_ids + self.job.output_token_ids

    @property
    def serving_order(self) -> tuple[int, int]:
        """The request with the lowest is served first, and preempted last."""
        return self.job.priority, self.arrival_order

    @property
    def output_token_ids(self) -> list[int]:
        return self.token_ids[len(self.job.prompt_token_ids) :]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.job.prompt_token_ids)

    @property
    def num_unscheduled_prefill_tokens(self) -> int:
        return self.num_prefill_tokens - self.num_scheduled_tokens

    @property
    def held_pages(self) -> dict[str, list[int]]:
        return {pool: table.held_page_ids for pool, table in self.block_tables.items()}

    @property
    def is_ready_to_decode(self) -> bool:
        """Whether its prompt is all scheduled, and the steps in flight may leave it unfinished."""
        return (
            self.will_decode
            and self.status is RequestStatus.RUNNING
            and self.num_scheduled_tokens == self.num_prefill_tokens
            and self.num_output_tokens + self.min_tokens_in_flight < self.job.max_tokens
        )

    @property
    def is_prefilling(self) -> bool:
        """Whether a part of its prompt is still to be scheduled on this worker."""
        return self.status is RequestStatus.RUNNING and self.num_unscheduled_prefill_tokens > 0

    @property
    def waits_for_mask(self) -> bool:
        """Whether its grammar has yet to say which tokens may come next."""
        return self.grammar is not None and not self.grammar.next_mask.done()

    @property
    def has_yet_to_fork(self) -> bool:
        """Whether its prompt's other choices have yet to start from its pages."""
        return bool(self.job.siblings) and self.num_output_tokens == 0

    @property
    def holds_up_planning(self) -> bool:
        """Whether its step in flight has to commit before another step is planned.

        Its next mask or its next lookups depend on that step's tokens, so with overlap it would
        otherwise miss every other step.
        """
        return self.has_lookups_in_flight or bool(self.grammar and self.min_tokens_in_flight)

    def new_sibling(self, job: Job) -> "Request":
        """Return the request for another choice of this prompt.

        It is in none of the scheduler's lists, so it counts as finished until it is placed.
        """
        return Request(
            job,
            will_decode=self.will_decode,
            draft_context_start=self.draft_context_start,
            status=RequestStatus.FINISHED,
            num_cached_tokens=self.num_cached_tokens,
            arrival_order=self.arrival_order,
            arrived_at=self.arrived_at,
            admitted_at=self.admitted_at,
            prefill_s=self.prefill_s,
        )

    def append_tokens(self, token_ids: list[int]) -> tuple[int, FinishReason | None]:
        """Append tokens up to the earliest stop, and return how many that was.

        Every token of every answer enters here.
        """
        for num_appended, token_id in enumerate(token_ids, start=1):
            self.token_ids.append(token_id)
            if token_id in self.job.stop_token_ids:
                return num_appended, "stop"
            if self.num_output_tokens == self.job.max_tokens:
                return num_appended, "length"
        return len(token_ids), None
