"""What the scheduler tells the runner, and what comes back. Neither side changes either."""

from dataclasses import dataclass

from splitflash.messages import Job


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


@dataclass(frozen=True, slots=True)
class Plan:
    joins: tuple[Join, ...]
    updates: tuple[TableUpdate, ...]
    blocks: tuple[Block, ...]
    chunks: tuple[Chunk, ...]
    width: int  # drafts to verify in each block
    padding: int  # blocks that only fill the batch to its bucket


StepResult = list[list[int]]
"""The tokens that each block, and then each chunk, yielded."""
