"""Everything that an engine needs to start, with no `auto` left to resolve."""

from dataclasses import dataclass
from functools import cached_property

from splitflash.config.schema import Layout
from splitflash.drafters.base import DrafterSpec
from splitflash.models.spec import ModelSpec

TARGET, DRAFT = "target", "draft"


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


@dataclass(frozen=True)
class Paging:
    """How one cache group's rows are cut into pages."""

    page_size: int
    pages: int  # besides the scratch page
    window: int | None = None  # a query sees only keys that are less than this far back
    lookback: int | None = 0  # how many earlier rows a row is made from. None is all of them.


@dataclass(frozen=True)
class Limits:
    """All that the scheduler knows: counts of tokens and pages."""

    max_batch_tokens: int
    prefill_chunk: int
    max_running: int
    max_length: int
    target: Paging
    draft: Paging | None = None
    layout: Layout = "paired"
    max_draft_tokens: int = 0  # K
    max_decode_tokens: int = 1  # rows that a decode step may write past a request's length
    steps_in_flight: int = 1
    prefix_reuse: bool = True
    pad_batches: bool = False

    @property
    def lookahead(self) -> int:
        return self.max_decode_tokens * self.steps_in_flight

    @property
    def groups(self) -> dict[str, Paging]:
        return {TARGET: self.target} | ({DRAFT: self.draft} if self.draft else {})

    @cached_property
    def buckets(self) -> list[int]:
        """The sizes of padded batches: powers of two, and from 12 on those halfway between."""
        powers = [1 << power for power in range(self.max_running.bit_length())]
        sizes = {*powers, *(size * 3 // 2 for size in powers[3:]), self.max_running}
        return sorted(size for size in sizes if size <= self.max_running)

    def bucket(self, blocks: int) -> int:
        return next(size for size in self.buckets if size >= blocks)

    def most_blocks(self, width: int, reserved: int = 0) -> int:
        """In one step, beside so many tokens of prompts."""
        return min(max(1, (self.max_batch_tokens - reserved) // (width + 1)), self.max_running)

    def table_of(self, group: str) -> str:
        """The group whose page table addresses this one."""
        return TARGET if self.layout == "paired" else group


@dataclass(frozen=True)
class FastPaths:
    """Each needs an accelerator, and changes no bit of a result."""

    graphs: bool = False  # a step of blocks alone is one launch
    side_store: bool = False  # draft KV is stored beside verification, and not after it
    folded_commit: bool = False  # the launch that accepts drafts also advances their slots


@dataclass(frozen=True)
class EngineSpec:
    model: ModelSpec
    drafter: DrafterSpec | None
    limits: Limits
    dtype: str
    device: str
    adaptive: bool = False
    fast: FastPaths = FastPaths()
    ranks: int = 1

    @property
    def shortcuts(self) -> bool:
        """Whether drafting may lean on the host, which queued steps and ranks cannot wait for."""
        return self.adaptive and self.device == "cpu" and not self.fast.graphs and self.ranks == 1
