"""Computes prompts for decode workers, and lends them the pages until they have been read."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from splitflash.engine.core import Engine
from splitflash.engine.outputs import EngineOutput
from splitflash.engine.request import Request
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
    """While a lease stands, the pages that were offered under it keep their contents."""

    id: LeaseId
    holder: str  # the decode worker's name
    request: Request
    next_page_index: dict[str, int]  # by cache group, of the first page not yet offered
    first_outputs: list[JobOutput] = field(default_factory=list)  # one for each choice
    expires_at: float | None = None  # the last offer sets it


class PrefillWorker(Worker):
    route = "disaggregated"
    transport: Transport

    def __init__(
        self,
        name: str,
        incarnation: str,
        engine: Engine,
        transport: Transport,
        transfer_timeout_s: float,
    ) -> None:
        super().__init__(name, incarnation, engine, transport, transfer_timeout_s)
        self._leases: dict[LeaseId, Lease] = {}
        self._lease_by_job: dict[str, Lease] = {}  # under the job id of each choice
        self._heartbeat_s = min(HEARTBEAT_S, transfer_timeout_s / 4)
        self._next_heartbeat_at = 0.0

    def receive(self, sender: str, message: Message) -> None:
        match message:
            case Fetch(lease=lease_id) if lease_id.incarnation != self.incarnation:
                self.outbox[sender].append(Confirmed(lease_id, was_valid=False))
            case Fetch():
                self._open_lease(sender, message)
            case Confirm(lease=lease_id):
                self.outbox[sender].append(Confirmed(lease_id, was_valid=lease_id in self._leases))
                self._close_lease(lease_id)
            case Cancel(lease=lease_id):
                self._close_lease(lease_id)
            case Ping():
                self.outbox[sender].append(Heartbeat(leases=[]))
            case RemovePeer(name=name):
                for lease in list(self._leases.values()):
                    if lease.holder == name:
                        self._close_lease(lease.id)
            case _:
                super().receive(sender, message)

    def send_output(self, output: EngineOutput, prefill_stats: PrefillStats | None = None) -> None:
        lease = self._lease_by_job.get(output.request.job.id)
        if lease is None:
            super().send_output(output, prefill_stats)
        else:
            lease.first_outputs.append(self.to_job_output(output))  # for the last offer

    def poll_handoffs(self) -> None:
        for request in list(self.scheduler.running):
            lease = self._lease_by_job.get(request.job.id)
            if lease is None:
                continue
            if lease.expires_at is None:
                self._offer_finished_pages(lease)
            elif self.clock() >= lease.expires_at:
                log.warning("[%s] %s did not confirm in time", request.job.id, lease.holder)
                self.outbox[lease.holder].append(Confirmed(lease.id, was_valid=False))
                self._close_lease(lease.id)
        self._send_heartbeats()

    def max_sleep_s(self) -> float:
        return self._heartbeat_s if self._leases else HEARTBEAT_S

    def status(self) -> WorkerStatus:
        return replace(super().status(), open_transfers=len(self._leases))

    def _open_lease(self, holder: str, fetch: Fetch) -> None:
        job = fetch.job
        if job.id in self._lease_by_job:  # from an earlier attempt
            self._close_lease(self._lease_by_job[job.id].id)
        request = Request(job, remote_decode=True, will_decode=False)
        lease = Lease(fetch.lease, holder, request, dict(fetch.first_missing_pages))
        self._leases[lease.id] = lease
        for job_id in (job.id, *job.siblings):
            self._lease_by_job[job_id] = lease
        self.scheduler.add_request(request)

    def _close_lease(self, lease_id: LeaseId) -> None:
        lease = self._leases.pop(lease_id, None)
        if lease is None:
            return
        job = lease.request.job
        for job_id in (job.id, *job.siblings):
            del self._lease_by_job[job_id]
        self.scheduler.finish_request(lease.request)

    def _offer_finished_pages(self, lease: Lease) -> None:
        request = lease.request
        is_prompt_done = bool(lease.first_outputs)
        if is_prompt_done and all(output.finish_reason for output in lease.first_outputs):
            # Nothing is left to decode, so the remaining pages need not travel.
            self.outbox[lease.holder].append(Offer(lease.id, [], lease.first_outputs))
            self._close_lease(lease.id)
            return

        runs = []
        for group in lease.next_page_index:
            if run := self._next_run(lease, group, is_prompt_done):
                self.transport.stage_pages(group, run.page_ids)
                lease.next_page_index[group] = run.first_index + len(run.page_ids)
                runs.append(run)
        if runs or is_prompt_done:
            offer = Offer(lease.id, runs, lease.first_outputs, request.num_computed_tokens)
            self.outbox[lease.holder].append(offer)
        if is_prompt_done:
            lease.expires_at = self.clock() + self.transfer_timeout_s
            log.info(
                "[%s] %s has offered %d tokens to %s",
                request.job.id,
                self.name,
                request.num_computed_tokens,
                lease.holder,
            )

    def _next_run(self, lease: Lease, group: str, is_prompt_done: bool) -> PageRun | None:
        """Return the group's pages that are finished and have not been offered, if any."""
        request = lease.request
        pool = self.engine.spec.cache.pool_of[group]
        if is_prompt_done:
            end_index = pool.num_table_entries(request.num_computed_tokens)
        elif pool.sends_chunk_by_chunk:
            end_index = request.num_computed_tokens // pool.page_size  # only the full pages
        else:
            return None
        table = request.block_tables[pool.name]
        first_index = max(lease.next_page_index[group], table.first_held_index)
        if first_index >= end_index:
            return None
        return PageRun(group, first_index, table.page_ids[first_index:end_index])

    def _send_heartbeats(self) -> None:
        """Vouch for the unfinished prompts. Decode times our silence, and not a long queue."""
        if self.clock() < self._next_heartbeat_at:
            return
        self._next_heartbeat_at = self.clock() + self._heartbeat_s
        unfinished = defaultdict(list)
        for lease in self._leases.values():
            if lease.expires_at is None:
                unfinished[lease.holder].append(lease.id)
        for holder, lease_ids in unfinished.items():
            self.outbox[holder].append(Heartbeat(lease_ids))
