"""Computes prompts for decode workers, and lends them the pages."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from splitflash.engine.core import Engine
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Emission
from splitflash.engine.spec import DRAFT, pages_for
from splitflash.messages import (
    Cancel,
    Confirm,
    Confirmed,
    Fetch,
    Heartbeat,
    JobOutput,
    LeaseId,
    Message,
    Offer,
    PageRun,
    Ping,
    PrefillStats,
    RemovePeer,
    WorkerStatus,
)
from splitflash.transfer.transport import Transport
from splitflash.worker.base import HEARTBEAT_S, Worker

log = logging.getLogger(__name__)


@dataclass
class Lease:
    """While it stands, the pages that were offered keep their contents."""

    id: LeaseId
    holder: str
    request: Request
    next_index: dict[str, int]  # by group: the first page not yet offered
    first_outputs: list[JobOutput] = field(default_factory=list)  # one for each choice
    expires_at: float | None = None  # set by the last offer


class PrefillWorker(Worker):
    route = "disaggregated"

    def __init__(
        self,
        name: str,
        incarnation: str,
        engine: Engine,
        transport: Transport,
        *,
        whole_draft: bool,
        timeout_s: float,
    ) -> None:
        super().__init__(name, incarnation, engine)
        self._transport, self._whole_draft, self._timeout_s = transport, whole_draft, timeout_s
        self._leases: dict[LeaseId, Lease] = {}
        self._lease_of: dict[str, Lease] = {}  # by the id of each choice
        self._reassure_at = 0.0

    def receive(self, sender: str, message: Message) -> None:
        match message:
            case Fetch(lease=id) if id.incarnation != self.incarnation:
                self.outbox[sender].append(Confirmed(id, stood=False))
            case Fetch(lease=id, job=job, wanted_from=wanted_from):
                if earlier := self._lease_of.get(job.id):
                    self._close(earlier.id)
                request = Request(job, decodes=False, whole_draft=self._whole_draft)
                lease = self._leases[id] = Lease(id, sender, request, dict(wanted_from))
                self._lease_of |= dict.fromkeys([job.id, *job.siblings], lease)
                self.scheduler.add(request)
            case Confirm(lease=id):
                self.outbox[sender].append(Confirmed(id, stood=id in self._leases))
                self._close(id)
            case Cancel(lease=id):
                self._close(id)
            case Ping():
                self.outbox[sender].append(Heartbeat([]))
            case RemovePeer(name=name):
                for lease in [lease for lease in self._leases.values() if lease.holder == name]:
                    self._close(lease.id)
            case _:
                super().receive(sender, message)

    def emit(self, emission: Emission, prefill_stats: PrefillStats | None = None) -> None:
        if (lease := self._lease_of.get(emission.request.job.id)) is None:
            super().emit(emission, prefill_stats)
        else:
            lease.first_outputs.append(self.output(emission))

    def tend(self) -> None:
        for request in list(self.scheduler.admitted):
            if (lease := self._lease_of.get(request.job.id)) is None:
                continue
            if lease.expires_at is None:
                self._offer(lease)
            elif self.clock() >= lease.expires_at:
                log.warning("[%s] %s did not confirm in time", lease.id.request, lease.holder)
                self.outbox[lease.holder].append(Confirmed(lease.id, stood=False))
                self._close(lease.id)
        self._reassure()

    def max_sleep_s(self) -> float:
        return min(HEARTBEAT_S, self._timeout_s / 4) if self._leases else HEARTBEAT_S

    def status(self) -> WorkerStatus:
        return replace(super().status(), open_transfers=len(self._leases))

    def _offer(self, lease: Lease) -> None:
        """Offer the pages that are finished: the full ones, and at the prompt's end its last."""
        request, runs = lease.request, []
        if lease.first_outputs and all(first.finish_reason for first in lease.first_outputs):
            self.outbox[lease.holder].append(Offer(lease.id, [], lease.first_outputs))
            self._close(lease.id)  # nothing is left to decode, so the rest need not travel
            return
        for group, start in lease.next_index.items():
            if group == DRAFT and not self._whole_draft and not lease.first_outputs:
                continue  # a window travels once the prompt is done
            size = self.engine.limits.groups[group].page_size
            end = (
                pages_for(request.computed, size)
                if lease.first_outputs
                else request.computed // size
            )
            table = self.scheduler.pages.table(request, group)
            start = max(start, table.first)
            if start < end:
                runs.append(PageRun(group, start, table.pages[start:end]))
                self._transport.publish(group, runs[-1].pages)
                lease.next_index[group] = end
        if runs or lease.first_outputs:
            self.outbox[lease.holder].append(Offer(lease.id, runs, lease.first_outputs))
        if lease.first_outputs:
            log.info(
                "[%s] %s has offered %d tokens to %s",
                request.job.id,
                self.name,
                request.computed,
                lease.holder,
            )
            lease.expires_at = self.clock() + self._timeout_s

    def _reassure(self) -> None:
        """A long queue is no failure, so decode's deadline is on our silence."""
        if self.clock() < self._reassure_at:
            return
        self._reassure_at = self.clock() + min(HEARTBEAT_S, self._timeout_s / 4)
        unfinished = defaultdict(list)
        for lease in self._leases.values():
            if lease.expires_at is None:
                unfinished[lease.holder].append(lease.id)
        for holder, ids in unfinished.items():
            self.outbox[holder].append(Heartbeat(ids))

    def _close(self, id: LeaseId) -> None:
        if lease := self._leases.pop(id, None):
            for choice in (lease.request.job.id, *lease.request.job.siblings):
                del self._lease_of[choice]
            self.scheduler.finish(lease.request)
