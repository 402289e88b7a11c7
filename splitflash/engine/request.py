"""A request as the host sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from splitflash.messages import FinishReason, Job, Logprob


class Stage(Enum):
    WAITING = auto()  # for a slot and pages
    FILLING = auto()  # it has them, and a peer's KV is on its way into them
    RUNNING = auto()
    FINISHED = auto()


@dataclass
class PageTable:
    """One request's pages in one pool, by position."""

    pages: list[int] = field(default_factory=list)
    first: int = 0  # earlier entries are the scratch page: behind the window, or never needed
    on_device: int = 0  # how many entries the slot's line has been sent

    @property
    def held(self) -> list[int]:
        return self.pages[self.first :]


@dataclass(eq=False)
class Request:
    job: Job
    remote_prompt: bool = False  # it enters with filled pages, and not as a prompt to compute
    decodes: bool = True  # otherwise it stops at its first token, and keeps its pages for a peer
    context_start: int = 0  # the drafter does not see earlier positions: their KV never came
    whole_draft: bool = False  # draft pages behind the window are wanted too, because they travel

    stage: Stage = Stage.WAITING
    tokens: list[int] = field(init=False)  # the prompt, then the answer so far
    slot: int | None = None
    tables: dict[str, PageTable] = field(default_factory=dict)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    page_digests: list[bytes] = field(default_factory=list)
    published: int = 0  # pages that the prefix cache has been told of

    # In tokens. computed <= scheduled <= prefill_end, until decoding moves computed on.
    cached: int = 0
    computed: int = 0
    scheduled: int = 0
    prefill_end: int = 0

    joined: bool = False  # whether a plan has set up its slot
    steps_in_flight: int = 0
    tokens_in_flight: int = 0  # the fewest that those steps will yield
    last_step: int = 0

    arrival: int = 0  # order of seniority
    arrived_at: float = 0.0
    admitted_at: float = 0.0

    def __post_init__(self) -> None:
        self.tokens = self.job.prompt_token_ids + self.job.output_token_ids

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt_token_ids)

    @property
    def held(self) -> dict[str, list[int]]:
        return {name: table.held for name, table in self.tables.items()}

    @property
    def wants_block(self) -> bool:
        more = self.generated + self.tokens_in_flight < self.job.max_tokens
        return self.decodes and more and self.scheduled == self.prefill_end

    def sibling(self, job: Job) -> "Request":
        """Another answer to this prompt, with its history. The scheduler has yet to place it."""
        return Request(
            job,
            decodes=self.decodes,
            context_start=self.context_start,
            stage=Stage.FINISHED,
            cached=self.cached,
            arrival=self.arrival,
            arrived_at=self.arrived_at,
            admitted_at=self.admitted_at,
        )

    def accept(self, tokens: list[int]) -> tuple[list[int], FinishReason | None]:
        """Take tokens one at a time, up to the earliest stop. Every token enters here."""
        for count, token in enumerate(tokens, start=1):
            self.tokens.append(token)
            if token in self.job.stop_token_ids:
                return tokens[:count], "stop"
            if self.generated == self.job.max_tokens:
                return tokens[:count], "length"
        return tokens, None
