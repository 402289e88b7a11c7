"""A worker without its sockets: messages go in by `receive`, and come out in `outbox`."""

import hashlib
import logging
from collections import defaultdict

from splitflash.engine.core import Engine
from splitflash.engine.outputs import EngineOutput
from splitflash.engine.request import Request, RequestStatus
from splitflash.engine.tiers.identity import describe_arithmetic
from splitflash.messages import (
    PROTOCOL_VERSION,
    Abort,
    GroupMetadata,
    Hello,
    JobOutput,
    Message,
    PeerMetadata,
    PrefillStats,
    Route,
    Submit,
    WorkerStatus,
)
from splitflash.models.cache_groups import CacheGroup
from splitflash.transfer.transport import Transport

log = logging.getLogger(__name__)

ROUTER = "router"  # its name as a sender, and as a key of the outbox
HEARTBEAT_S = 1.0


class Worker:
    """Runs the jobs that it is given whole. Each role adds its half of the hand-off."""

    route: Route  # what the router is told of a prompt that was computed here

    def __init__(
        self,
        name: str,
        incarnation: str,
        engine: Engine,
        transport: Transport | None,
        transfer_timeout_s: float,
    ) -> None:
        self.name = name
        self.incarnation = incarnation
        self.engine = engine
        self.scheduler = engine.scheduler
        self.clock = engine.clock
        self.transport = transport  # an aggregated server has none
        self.transfer_timeout_s = transfer_timeout_s
        self.outbox: defaultdict[str, list[Message]] = defaultdict(list)  # by addressee
        self.requests: dict[str, Request] = {}  # by job id, those whose tokens go to the router
        self._last_status: WorkerStatus | None = None
        self._next_status_at = 0.0

    def receive(self, sender: str, message: Message) -> None:
        match message:
            case Hello():
                self._last_status = None
            case Submit(job=job, is_failover=is_failover):
                self.add_request(Request(job, will_decode=job.max_tokens > 1), at_front=is_failover)
            case Abort(id=job_id):
                if job_id in self.requests:
                    self.end_request(self.requests[job_id], "aborted")
            case _:
                log.warning("%s ignores a %s from %s", self.name, type(message).__name__, sender)

    def poll(self) -> None:
        """Do all that can be done now, without waiting."""
        for output in self.engine.commit():
            self.send_output(output)
        self.poll_handoffs()
        self.engine.launch()
        self.after_launch()
        self._send_status()

    def poll_handoffs(self) -> None:
        """Move hand-offs on. This runs between a commit and the next plan."""

    def after_launch(self) -> None:
        """Act on the requests that the last plan has admitted."""

    def max_sleep_s(self) -> float:
        """Return how long the next `poll` can wait, if no message comes and no step ends."""
        return HEARTBEAT_S

    def add_request(self, request: Request, *, at_front: bool) -> None:
        self.requests[request.job.id] = request
        self.scheduler.add_request(request, at_front=at_front)

    def end_request(self, request: Request, reason: str) -> None:
        log.info(
            "[%s] %s ends it: %s, after %d tokens",
            request.job.id,
            self.name,
            reason,
            request.num_output_tokens,
        )
        self.requests.pop(request.job.id, None)
        self.scheduler.finish_request(request)

    def send_output(self, output: EngineOutput, prefill_stats: PrefillStats | None = None) -> None:
        request = output.request
        self.outbox[ROUTER].append(self.to_job_output(output, prefill_stats))
        if output.finish_reason:
            self.end_request(request, output.finish_reason)
        else:
            self.requests[request.job.id] = request  # a choice that has just forked is new here

    def to_job_output(
        self, output: EngineOutput, prefill_stats: PrefillStats | None = None
    ) -> JobOutput:
        request = output.request
        sampled = output.sampled
        is_first_output = request.num_output_tokens == len(sampled.token_ids)
        if prefill_stats is None and is_first_output:
            prefill_stats = PrefillStats(
                route=self.route,
                cached_tokens=request.num_cached_tokens,
                queue_s=max(0.0, self.clock() - request.arrived_at - request.prefill_s),
                prefill_s=request.prefill_s,
            )
        return JobOutput(
            id=request.job.id,
            token_ids=sampled.token_ids,
            finish_reason=output.finish_reason,
            prefill_stats=prefill_stats,
            num_draft_tokens=sampled.num_draft_tokens,
            logprobs=sampled.logprobs,
            prompt_logprobs=request.prompt_logprobs if prefill_stats else None,
            error=sampled.error,
        )

    def status(self) -> WorkerStatus:
        num_pages_in_use, num_pages = self.scheduler.kv_cache.usage()
        admitted = self.scheduler.running
        # A prompt that has pages, and no chunk in flight, is still queueing.
        num_queued = sum(
            request.is_prefilling and not request.num_steps_in_flight for request in admitted
        )
        num_queued += sum(request.status is RequestStatus.LOADING for request in admitted)
        return WorkerStatus(
            running=len(admitted) - num_queued,
            waiting=len(self.scheduler.waiting) + num_queued,
            pages_in_use=num_pages_in_use,
            pages_total=num_pages,
            cache_groups=self.scheduler.kv_cache.usage_by_group(),
            limited_by=self.scheduler.limited_by,
            preemptions=self.scheduler.num_preemptions,
            eager_steps=self.engine.runner.num_eager_steps,
            step_s=int(self.engine.busy_s),
            tiers=self.engine.tiers.status() if self.engine.tiers else None,
        )

    def peer_metadata(self) -> PeerMetadata:
        """Return what a peer needs in order to check, and then to read, this worker's pages."""
        assert self.transport
        cache = self.engine.spec.cache
        return PeerMetadata(
            name=self.name,
            incarnation=self.incarnation,
            protocol_version=PROTOCOL_VERSION,
            groups={name: self._describe(cache.groups[name]) for name in cache.transferred_groups},
            agents=self.transport.agents,
            arithmetic=describe_arithmetic(self.engine.runner),
        )

    def _describe(self, group: CacheGroup) -> GroupMetadata:
        spec = self.engine.spec
        models = self.engine.runner.loaded_models
        layout = "paged"
        weights = models.target_fingerprint
        maths: object = spec.model.architecture
        if group.for_drafter:
            assert spec.drafter
            layout = spec.cache.draft_layout
            weights = models.draft_fingerprint
            maths = (spec.drafter.architecture, spec.drafter.context_maths)
        return GroupMetadata(
            kind=group.kind,
            for_drafter=group.for_drafter,
            dtype=group.dtype or spec.dtype,
            page_size=spec.cache.pool_of[group.name].page_size,
            num_layers=len(group.layer_ids),
            num_heads=group.num_heads,
            head_dim=group.head_dim,
            window=group.window,
            layout=layout,
            quantization=spec.quantization.name.lower() if spec.quantization else "none",
            weights=weights,
            config=hashlib.sha256(repr(maths).encode()).hexdigest()[:16],
        )

    def _send_status(self) -> None:
        """Tell the router of every change, and of no change once a heartbeat."""
        status = self.status()
        if status != self._last_status or self.clock() >= self._next_status_at:
            self._last_status = status
            self._next_status_at = self.clock() + HEARTBEAT_S
            self.outbox[ROUTER].append(status)
