"""What the scheduler tells the runner, and what comes back. Neither side changes either."""

from dataclasses import dataclass, field

from splitflash.messages import Job, Logprob


@dataclass(frozen=True, slots=True)
class Join:
    """A request takes over a slot."""

    slot: int
    job: Job
    length: int  # positions that have KV already
    context_start: int
    answer: tuple[int, ...]  # so far. Its last token is the anchor.


@dataclass(frozen=True, slots=True)
class TableUpdate:
    table: str
    slot: int
    first_index: int
    pages: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Block:
    """Draft, verify and commit. Only the device knows where it starts, if a step is in flight."""

    slot: int
    max_start: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Known tokens to compute KV for."""

    slot: int
    start: int
    tokens: tuple[int, ...]
    samples: bool  # it ends a prompt, and yields the first token
    scores: bool  # its prompt's logprobs, if the job wants any, are still to be reported


@dataclass(frozen=True, slots=True)
class PageCopy:
    table: str
    source: int
    destination: int


@dataclass(frozen=True, slots=True)
class DraftLength:
    """How many drafts each block verifies."""

    most: int
    # By the drafter's chance that a slot stands, where it gives one:
    bar: float = 0.0  # the first slot below this is not verified
    bar_to_go_on: float = 0.0  # and after one below this, no other is guessed
    chosen_for: int = 1  # blocks. The step may have room for fewer.


@dataclass(frozen=True, slots=True)
class Plan:
    joins: tuple[Join, ...] = ()
    updates: tuple[TableUpdate, ...] = ()
    blocks: tuple[Block, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    width: DraftLength = DraftLength(0)
    padding: int = 0  # blocks that only fill the batch to its bucket
    copies: tuple[PageCopy, ...] = ()


@dataclass(frozen=True, slots=True)
class Drafting:
    """How it went, for all of a step's blocks, under a width that has bars."""

    promised: float = 0.0  # the drafts of a block that the drafter expected to stand
    guesses: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Sampled:
    tokens: list[int]
    logprobs: list[Logprob] = field(default_factory=list)
    error: str = ""  # why its grammar cannot go on
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    siblings: list["Sampled"] = field(default_factory=list)  # their first tokens
    drafts: int = 0  # that were verified
    drafting: Drafting = Drafting()


StepResult = list[Sampled]
"""What each block, and then each chunk, yielded."""
