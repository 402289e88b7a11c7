"""One attempt to read one prompt's pages from a prefill worker."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from splitflash.engine.request import Request
from splitflash.messages import JobOutput, LeaseId, PageRun, PeerMetadata
from splitflash.transfer.transport import PageRead, Read, TransferError, Transport


class WantedPages(NamedTuple):
    """Says which of one cache group's pages decode lacks, by their index in the block table."""

    first_missing_index: int
    # The offers have to begin no later than here. Prefill may lack the pages before it.
    first_needed_index: int
    local_page_ids: list[int]  # for every index up to the prompt's end, and none beyond


@dataclass
class Pull:
    """Starts a read for each offer, and checks that the offers add up to the prompt."""

    lease: LeaseId
    peer: PeerMetadata
    request: Request
    wanted: dict[str, WantedPages]  # by cache group
    deadline: float

    first_outputs: list[JobOutput] = field(default_factory=list)  # the last offer brings them
    num_computed_tokens: int = 0  # as the latest offer says
    last_offer_at: float = 0.0
    is_confirming: bool = False
    open_reads: list[tuple[Read, list[PageRead]]] = field(default_factory=list)
    reading_since: float = 0.0
    reading_s: float = 0.0  # in all, with a read open
    num_bytes: Counter[str] = field(default_factory=Counter)  # by cache group
    _next_index: dict[str, int] = field(default_factory=dict)

    def start_read(self, transport: Transport, runs: list[PageRun], now: float) -> None:
        """Start to read the offered pages into ours at the same positions."""
        page_reads = [self._match(run) for run in runs]
        if not self.open_reads:
            self.reading_since = now
        self.open_reads.append((transport.read(self.peer, page_reads), page_reads))
        for group, _, local_page_ids in page_reads:
            page_bytes = sum(agent.regions[group].page_bytes for agent in transport.agents)
            self.num_bytes[group] += len(local_page_ids) * page_bytes

    def poll(self, clock: Callable[[], float]) -> None:
        """Forget the reads that have ended. It raises `TransferError` for one that has failed."""
        if not self.open_reads:
            return
        # A read leaves the list before it is asked, so that one which raises is gone from it too.
        for _ in range(len(self.open_reads)):
            read, page_reads = self.open_reads.pop(0)
            if not read.done():
                self.open_reads.append((read, page_reads))
        if not self.open_reads:
            self.reading_s += clock() - self.reading_since

    def check_complete(self) -> None:
        if self.num_computed_tokens != self.request.num_prefill_tokens:
            raise TransferError(
                f"the offers hold {self.num_computed_tokens} tokens, and the prompt has "
                f"{self.request.num_prefill_tokens}"
            )
        for group, wanted in self.wanted.items():
            end_index = self._next_index.get(group, wanted.first_needed_index)
            if end_index < len(wanted.local_page_ids):
                raise TransferError(f"{group} pages are missing from the offers")

    def _match(self, run: PageRun) -> PageRead:
        """Pair a run of offered pages with ours, unless it does not follow the run before."""
        wanted = self.wanted.get(run.group)
        end_index = run.first_index + len(run.page_ids)
        if wanted is None or end_index > len(wanted.local_page_ids):
            raise TransferError(f"{run.group} pages were offered that the prompt does not have")
        if run.group in self._next_index:
            is_in_order = run.first_index == self._next_index[run.group]
        else:
            is_in_order = wanted.first_missing_index <= run.first_index <= wanted.first_needed_index
        if not is_in_order:
            raise TransferError(f"{run.group} pages were offered out of order")
        self._next_index[run.group] = end_index
        return PageRead(run.group, run.page_ids, wanted.local_page_ids[run.first_index : end_index])
