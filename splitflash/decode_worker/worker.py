"""Reserves a prompt's pages, pulls them, confirms the lease, and decodes. In doubt, recomputes."""

import itertools
import logging
import time

from msgspec.structs import replace

from splitflash.decode_worker.pull import Pull, Want
from splitflash.decode_worker.quarantine import Quarantine
from splitflash.decode_worker.silence import SilentPeers, read_scratch
from splitflash.engine.core import Engine
from splitflash.engine.plan import Sampled
from splitflash.engine.request import Request, Stage
from splitflash.engine.spec import DRAFT, TARGET, pages_for
from splitflash.messages import (
    AddPeer,
    Cancel,
    Confirm,
    Confirmed,
    Fetch,
    Heartbeat,
    LeaseId,
    Message,
    Offer,
    PeerMetadata,
    Ping,
    RemovePeer,
    Submit,
    WorkerStatus,
)
from splitflash.transfer.handshake import common_groups
from splitflash.transfer.transport import TransferError, Transport
from splitflash.worker.base import HEARTBEAT_S, ROUTER, Worker

log = logging.getLogger(__name__)

_READ_POLL_S = 0.001  # NIXL has nothing to wait on
_SLOW_POLL_S = 0.05  # for reads that no request waits on


class DecodeWorker(Worker):
    route = "local"

    def __init__(
        self,
        name: str,
        incarnation: str,
        engine: Engine,
        transport: Transport | None,
        *,
        whole_draft: bool,
        timeout_s: float,
    ) -> None:
        super().__init__(name, incarnation, engine)
        self._transport, self._whole_draft, self._timeout_s = transport, whole_draft, timeout_s
        self._peers: dict[str, tuple[PeerMetadata, list[str]]] = {}  # with the groups that travel
        self._silent = SilentPeers()
        self._unasked: dict[Request, str] = {}  # they wait for pages, and then ask this peer
        self._pulls: dict[str, Pull] = {}  # by request id
        self._quarantine = Quarantine(self.scheduler.pages, engine.limits)
        self._attempts = itertools.count()
        self._fallbacks, self._unblocked_at = 0, 0.0

    def probe(self, peer: PeerMetadata) -> None:
        """Before serving: check that we agree with a peer, and that its pages can be read."""
        assert self._transport
        read = read_scratch(self._transport, peer, self._groups_shared_with(peer))
        deadline = time.monotonic() + max(self._timeout_s, 10)
        while not read.done():
            if time.monotonic() > deadline:
                raise TransferError("a read got no answer")
            time.sleep(_READ_POLL_S)

    def receive(self, sender: str, message: Message) -> None:
        if sender in self._silent and self._transport:
            self._silent.answered(self._transport, *self._peers[sender])
        match message:
            case Submit(job=job, prefill_worker=peer, moved=moved) if peer in self._peers:
                has_draft = DRAFT in self._peers[peer][1]
                request = Request(
                    job,
                    remote_prompt=True,
                    context_start=0 if has_draft else len(job.prompt_token_ids),
                    whole_draft=has_draft and self._whole_draft,
                )
                self._unasked[request] = peer
                self.start(request, senior=moved)
            case Heartbeat(leases=leases):
                for pull in filter(None, map(self._pull_under, leases)):
                    pull.deadline = self.clock() + self._timeout_s
            case Offer(lease=lease) | Confirmed(lease=lease):
                if (current := self._pull_under(lease)) is not None:
                    self._hear(current, message)
            case AddPeer(peer_metadata=peer_metadata):
                self._peers[peer_metadata.name] = (
                    peer_metadata,
                    self._groups_shared_with(peer_metadata),
                )
            case RemovePeer(name=name):
                self._forget(name)
            case _:
                super().receive(sender, message)

    def tend(self) -> None:
        for pull in list(self._pulls.values()):
            try:
                self._advance(pull)
            except TransferError as error:
                self._fall_back(pull.request, str(error))
        for request, peer in list(self._unasked.items()) if self._silent else ():
            if peer in self._silent:
                self._fall_back(request, f"{peer} is unreachable")
        self._quarantine.release_ended()
        for peer in self._silent.tend(self.clock()):
            self.outbox[peer].append(Ping())

    def launched(self) -> None:
        """Prefill hears of a prompt only once we hold its pages, or two pools could deadlock."""
        for request in self.scheduler.admitted:
            if request.stage is Stage.FILLING and request in self._unasked:
                self._ask(request, *self._peers[self._unasked.pop(request)])
        self._check_not_blocked()

    def max_sleep_s(self) -> float:
        if any(pull.reads for pull in self._pulls.values()):
            return _READ_POLL_S
        waiting = self._quarantine or any(self._silent.values())
        deadlines = [pull.deadline - self.clock() for pull in self._pulls.values()]
        return max(0, min([_SLOW_POLL_S if waiting else HEARTBEAT_S, *deadlines]))

    def end(self, request: Request, reason: str) -> None:
        self._abandon(request)
        super().end(request, reason)

    def status(self) -> WorkerStatus:
        return replace(
            super().status(),
            open_transfers=len(self._pulls) + len(self._quarantine),
            fallbacks=self._fallbacks,
            unreachable=frozenset(self._silent),
        )

    def _groups_shared_with(self, peer: PeerMetadata) -> list[str]:
        assert self._transport
        return common_groups(peer, self.peer_metadata(self._transport.addresses))

    def _ask(self, request: Request, peer: PeerMetadata, groups: list[str]) -> None:
        lease = LeaseId(request.job.id, next(self._attempts), peer.incarnation)
        wants = {group: self._want(request, group) for group in groups}
        deadline = self.clock() + self._timeout_s
        self._pulls[request.job.id] = Pull(lease, peer, request, wants, deadline)
        wanted_from = {group: want.first for group, want in wants.items()}
        self.outbox[peer.name].append(Fetch(lease, request.job, wanted_from))

    def _want(self, request: Request, group: str) -> Want:
        limits, pages = self.engine.limits, self.scheduler.pages
        size, table = limits.groups[group].page_size, pages.table(request, group)
        first = needed = request.cached // size
        if limits.table_of(group) != TARGET:
            first = table.first
            needed = pages.draft_needed_from(request, request.prefill_end) // size
        return Want(first, needed, table.pages[: pages_for(request.prefill_end, size)])

    def _pull_under(self, lease: LeaseId) -> Pull | None:
        """None for a message from an earlier attempt, or from an earlier incarnation."""
        pull = self._pulls.get(lease.request)
        return pull if pull and pull.lease == lease else None

    def _hear(self, pull: Pull, message: Offer | Confirmed) -> None:
        assert self._transport
        now = self.clock()
        pull.deadline = now + self._timeout_s
        if isinstance(message, Confirmed):
            if message.stood and pull.confirming:
                self._arrive(pull)
            else:
                if pull.reads and now - pull.reading_since > self._timeout_s / 2:
                    self._silent.setdefault(pull.peer.name)  # it ran out because reads hang
                self._fall_back(pull.request, "its lease did not stand")
        elif message.first_outputs and all(first.finish_reason for first in message.first_outputs):
            self.outbox[ROUTER] += message.first_outputs
            self.end(pull.request, "its first token was its last")
        else:
            pull.first_outputs, pull.first_at = message.first_outputs, now
            try:
                if message.runs:
                    pull.read(self._transport, message.runs, now)
            except TransferError as error:
                self._fall_back(pull.request, str(error))

    def _advance(self, pull: Pull) -> None:
        pull.poll(self.clock)
        if pull.first_outputs and not pull.reads and not pull.confirming:
            pull.check_complete()
            pull.confirming, pull.deadline = True, self.clock() + self._timeout_s
            self.outbox[pull.peer.name].append(Confirm(pull.lease))
        elif self.clock() >= pull.deadline:
            self._silent.setdefault(pull.peer.name)
            raise TransferError(f"nothing came from {pull.peer.name} for {self._timeout_s:g} s")

    def _arrive(self, pull: Pull) -> None:
        request, remote = pull.request, pull.first_outputs[0].prefill_stats
        assert remote
        prefill_stats = replace(
            remote,
            queue_s=remote.queue_s + request.admitted_at - request.arrived_at,
            handoff_s=self.clock() - pull.first_at,
            transfer_s=pull.reading_s,
            target_bytes=pull.bytes_read[TARGET],
            draft_bytes=pull.bytes_read[DRAFT],
        )
        del self._pulls[request.job.id]
        own, *siblings = (
            Sampled(f.token_ids, f.logprobs, f.error, f.prompt_logprobs) for f in pull.first_outputs
        )
        own.siblings.extend(siblings)
        for emission in self.scheduler.filled(request, own):
            self.emit(emission, prefill_stats)

    def _fall_back(self, request: Request, reason: str) -> None:
        log.warning("[%s] %s computes the prompt itself: %s", request.job.id, self.name, reason)
        self._fallbacks += 1
        self._abandon(request)
        request.context_start = 0  # what is computed here has draft KV
        self.scheduler.requeue(request)

    def _abandon(self, request: Request) -> None:
        self._unasked.pop(request, None)
        if pull := self._pulls.pop(request.job.id, None):
            self.outbox[pull.peer.name].append(Cancel(pull.lease))
            for read, copies in pull.reads:
                self._quarantine.add(read, copies)

    def _forget(self, name: str) -> None:
        asking = [request for request, peer in self._unasked.items() if peer == name]
        for request in asking + [p.request for p in self._pulls.values() if p.peer.name == name]:
            self._fall_back(request, f"{name} is gone")
        self._silent.pop(name, None)
        if self._transport and name in self._peers:
            self._transport.forget(self._peers.pop(name)[0])

    def _check_not_blocked(self) -> None:
        """A read cannot be called off. If one blocks all work, only a new worker helps."""
        if not self._quarantine or not self.requests or self._pulls or self.engine.busy:
            self._unblocked_at = self.clock()
        elif self.clock() - self._unblocked_at > self._timeout_s:
            raise RuntimeError("reads that never end hold the pages that every request waits for")
