"""Reserves a prompt's pages, pulls them, confirms the lease, and decodes.

On any doubt about a hand-off it falls back, and computes the prompt itself.
"""

import itertools
import logging

from msgspec.structs import replace

from splitflash.decode_worker.peers import Peer, Peers
from splitflash.decode_worker.pull import Pull, WantedPages
from splitflash.decode_worker.quarantine import Quarantine
from splitflash.engine.core import Engine
from splitflash.engine.outputs import SampledTokens
from splitflash.engine.request import Request, RequestStatus
from splitflash.messages import (
    AddPeer,
    Cancel,
    Confirm,
    Confirmed,
    Fetch,
    Heartbeat,
    Job,
    LeaseId,
    Message,
    Offer,
    PeerMetadata,
    PrefillStats,
    Probe,
    RemovePeer,
    Submit,
    WorkerStatus,
)
from splitflash.transfer.handshake import common_groups
from splitflash.transfer.transport import TransferError, Transport
from splitflash.worker.base import HEARTBEAT_S, ROUTER, Worker

log = logging.getLogger(__name__)

_READ_POLL_S = 0.001  # NIXL has nothing to wait on
_SLOW_POLL_S = 0.05  # for reads that no request waits for


class DecodeWorker(Worker):
    route = "local"

    def __init__(
        self,
        name: str,
        incarnation: str,
        engine: Engine,
        transport: Transport | None,
        transfer_timeout_s: float,
    ) -> None:
        super().__init__(name, incarnation, engine, transport, transfer_timeout_s)
        self._peers = Peers(transport, self.clock, transfer_timeout_s)
        # These requests wait for pages here, and will then fetch from the peer of that name.
        self._pending_fetches: dict[Request, str] = {}
        self._pulls: dict[str, Pull] = {}  # by job id
        self._quarantine = Quarantine(self.scheduler.kv_cache)
        self._attempt_counter = itertools.count()
        self._num_fallbacks = 0
        self._last_unblocked_at = 0.0

    def receive(self, sender: str, message: Message) -> None:
        self._peers.note_answer(sender)
        match message:
            case Submit(job=job, prefill_worker=peer_name, is_failover=is_failover) if (
                peer_name and peer_name in self._peers
            ):
                self._add_remote_prefill(job, peer_name, at_front=is_failover)
            case Heartbeat(leases=lease_ids):
                for lease_id in lease_ids:
                    self._renew_pull(lease_id)
            case Offer():
                if pull := self._renew_pull(message.lease):
                    self._on_offer(pull, message)
            case Confirmed():
                if pull := self._renew_pull(message.lease):
                    self._on_confirmed(pull, message)
            case AddPeer(peer_metadata=peer):
                self._add_peer(peer)
            case Probe(peer_metadata=peer):
                groups = common_groups(peer, self.peer_metadata())
                self._peers.request_probe(sender, message, groups)
            case RemovePeer(name=name):
                self._remove_peer(name)
            case _:
                super().receive(sender, message)

    def poll_handoffs(self) -> None:
        for pull in list(self._pulls.values()):
            try:
                self._poll_pull(pull)
            except TransferError as error:
                self._fall_back(pull.request, str(error))
        for addressee, message in self._peers.poll():
            self.outbox[addressee].append(message)
        # The queue may be long, so it is not walked without need.
        if unreachable_names := self._peers.unreachable_names:
            for request, peer_name in list(self._pending_fetches.items()):
                if peer_name in unreachable_names:
                    self._fall_back(request, f"{peer_name} is unreachable")
        self._quarantine.release_ended()

    def after_launch(self) -> None:
        # Prefill hears of a prompt only once we hold its pages. Otherwise two full pools could wait
        # for each other.
        for request in self.scheduler.running:
            is_waiting = request.status is RequestStatus.WAITING_FOR_REMOTE_KV
            if is_waiting and request in self._pending_fetches:
                self._fetch(request, self._peers[self._pending_fetches.pop(request)])
        self._check_not_blocked()

    def max_sleep_s(self) -> float:
        if self._peers.is_timing or any(pull.open_reads for pull in self._pulls.values()):
            return _READ_POLL_S
        sleep_s = HEARTBEAT_S
        if self._quarantine or self._peers.has_open_probes:
            sleep_s = _SLOW_POLL_S
        for pull in self._pulls.values():
            sleep_s = min(sleep_s, pull.deadline - self.clock())
        return max(0, sleep_s)

    def end_request(self, request: Request, reason: str) -> None:
        self._abandon_handoff(request)
        super().end_request(request, reason)

    def status(self) -> WorkerStatus:
        return replace(
            super().status(),
            open_transfers=len(self._pulls) + len(self._quarantine),
            fallbacks=self._num_fallbacks,
            unreachable=self._peers.unreachable_names,
        )

    def _add_peer(self, peer: PeerMetadata) -> None:
        own = self.peer_metadata()
        self._peers.add(peer, common_groups(peer, own))
        # Its pages would be saved under our key, and so would all that we compute from them.
        if self.engine.tiers and peer.arithmetic != own.arithmetic:
            self.engine.tiers.stop_saving(
                f"{peer.name} rounds differently ({peer.arithmetic}, against {own.arithmetic})"
            )

    # A hand-off, in order.

    def _add_remote_prefill(self, job: Job, peer_name: str, *, at_front: bool) -> None:
        request = Request(job, remote_prefill=True)
        # Only the drafter's groups may stay behind. It then sees the answer, and not the prompt.
        if len(self._peers[peer_name].groups) < len(self.engine.spec.cache.groups):
            request.draft_context_start = len(job.prompt_token_ids)
        self._pending_fetches[request] = peer_name
        self.add_request(request, at_front=at_front)

    def _fetch(self, request: Request, peer: Peer) -> None:
        job = request.job
        lease_id = LeaseId(job.id, next(self._attempt_counter), peer.metadata.incarnation)
        wanted = {group: self._wanted_pages(request, group) for group in peer.groups}
        deadline = self.clock() + self.transfer_timeout_s
        self._pulls[job.id] = Pull(lease_id, peer.metadata, request, wanted, deadline)
        first_missing = {group: pages.first_missing_index for group, pages in wanted.items()}
        self.outbox[peer.metadata.name].append(Fetch(lease_id, job, first_missing))

    def _wanted_pages(self, request: Request, group: str) -> WantedPages:
        manager = self.scheduler.kv_cache.manager_of(group)
        table = request.block_tables[manager.spec.name]
        num_prompt_tokens = request.num_prefill_tokens
        first_needed = manager.first_needed_position(request, num_prompt_tokens)
        return WantedPages(
            first_missing_index=table.first_new_index,
            first_needed_index=max(table.first_new_index, first_needed // manager.page_size),
            local_page_ids=table.page_ids[: manager.spec.num_table_entries(num_prompt_tokens)],
        )

    def _renew_pull(self, lease_id: LeaseId) -> Pull | None:
        """Return the pull under a lease, and put off its deadline, since the peer has spoken.

        There is none for a message from an earlier attempt, or from an earlier incarnation.
        """
        pull = self._pulls.get(lease_id.job_id)
        if pull is None or pull.lease != lease_id:
            return None
        pull.deadline = self.clock() + self.transfer_timeout_s
        return pull

    def _on_offer(self, pull: Pull, offer: Offer) -> None:
        assert self.transport
        if offer.first_outputs and all(output.finish_reason for output in offer.first_outputs):
            self.outbox[ROUTER] += offer.first_outputs
            self.end_request(pull.request, "its first token was its last")
            return
        pull.first_outputs = offer.first_outputs
        pull.num_computed_tokens = offer.num_computed_tokens
        pull.last_offer_at = self.clock()
        if offer.runs:
            try:
                pull.start_read(self.transport, offer.runs, self.clock())
            except TransferError as error:
                self._fall_back(pull.request, str(error))

    def _poll_pull(self, pull: Pull) -> None:
        pull.poll(self.clock)
        if pull.first_outputs and not pull.open_reads and not pull.is_confirming:
            pull.check_complete()
            pull.is_confirming = True
            pull.deadline = self.clock() + self.transfer_timeout_s
            self.outbox[pull.peer.name].append(Confirm(pull.lease))
        elif self.clock() >= pull.deadline:
            self._peers[pull.peer.name].is_unreachable = True
            raise TransferError(
                f"nothing came from {pull.peer.name} for {self.transfer_timeout_s:g} s"
            )

    def _on_confirmed(self, pull: Pull, confirmed: Confirmed) -> None:
        if confirmed.was_valid and pull.is_confirming:
            self._start_decoding(pull)
            return
        if pull.open_reads and self.clock() - pull.reading_since > self.transfer_timeout_s / 2:
            # The lease ran out because reads hang.
            self._peers[pull.peer.name].is_unreachable = True
        self._fall_back(pull.request, "its lease did not stand")

    def _start_decoding(self, pull: Pull) -> None:
        del self._pulls[pull.request.job.id]
        prefill_stats = self._prefill_stats(pull)
        first_tokens = [
            SampledTokens(output.token_ids, output.logprobs, error=output.error)
            for output in pull.first_outputs
        ]
        pull.request.prompt_logprobs = pull.first_outputs[0].prompt_logprobs
        for output in self.scheduler.finish_remote_prefill(pull.request, first_tokens):
            self.send_output(output, prefill_stats)

    def _prefill_stats(self, pull: Pull) -> PrefillStats:
        """Add this side of the hand-off to what the prefill worker has reported."""
        request = pull.request
        remote = pull.first_outputs[0].prefill_stats
        assert remote
        groups = self.engine.spec.cache.groups.values()
        draft_bytes = sum(pull.num_bytes[group.name] for group in groups if group.for_drafter)
        return replace(
            remote,
            queue_s=remote.queue_s + request.admitted_at - request.arrived_at,
            handoff_s=self.clock() - pull.last_offer_at,
            transfer_s=pull.reading_s,
            target_bytes=pull.num_bytes.total() - draft_bytes,
            draft_bytes=draft_bytes,
        )

    # What happens when a hand-off goes wrong.

    def _fall_back(self, request: Request, reason: str) -> None:
        log.warning("[%s] %s computes the prompt itself: %s", request.job.id, self.name, reason)
        self._num_fallbacks += 1
        self._abandon_handoff(request)
        request.draft_context_start = 0  # what is computed here has draft KV
        self.scheduler.requeue(request)

    def _abandon_handoff(self, request: Request) -> None:
        self._pending_fetches.pop(request, None)
        pull = self._pulls.pop(request.job.id, None)
        if pull is None:
            return
        self.outbox[pull.peer.name].append(Cancel(pull.lease))
        for read, page_reads in pull.open_reads:
            self._quarantine.add(read, page_reads)

    def _remove_peer(self, name: str) -> None:
        requests = [request for request, peer in self._pending_fetches.items() if peer == name]
        requests += [pull.request for pull in self._pulls.values() if pull.peer.name == name]
        for request in requests:
            self._fall_back(request, f"{name} is gone")
        self._peers.remove(name)

    def _check_not_blocked(self) -> None:
        """Give up if reads that never end block all work, since only a new worker helps then."""
        makes_progress = bool(self._pulls) or self.engine.is_busy
        if makes_progress or not self._quarantine or not self.requests:
            self._last_unblocked_at = self.clock()
        elif self.clock() - self._last_unblocked_at > self.transfer_timeout_s:
            raise RuntimeError("reads that never end hold the pages that every request waits for")
