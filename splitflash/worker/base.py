"""A worker without its sockets: messages go in by `receive`, and come out in `outbox`."""

import hashlib
import logging
from collections import defaultdict

from splitflash.engine.core import Engine
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Emission
from splitflash.engine.spec import DRAFT, TARGET
from splitflash.messages import (
    PROTOCOL_VERSION,
    Abort,
    AgentMetadata,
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

log = logging.getLogger(__name__)

ROUTER = "router"
HEARTBEAT_S = 1.0


class Worker:
    """Computes the jobs that it is given whole. Each role adds its half of the hand-off."""

    route: Route

    def __init__(self, name: str, incarnation: str, engine: Engine) -> None:
        self.name, self.incarnation = name, incarnation
        self.engine, self.scheduler, self.clock = engine, engine.scheduler, engine.clock
        self.outbox: defaultdict[str, list[Message]] = defaultdict(list)  # by addressee
        self.requests: dict[str, Request] = {}  # those whose tokens go to the router
        self._reported: WorkerStatus | None = None
        self._report_at = 0.0

    def receive(self, sender: str, message: Message) -> None:
        match message:
            case Hello():
                self._reported = None
            case Submit(job=job, moved=moved):
                self.start(Request(job, decodes=job.max_tokens > 1), senior=moved)
            case Abort(id=id):
                if request := self.requests.get(id):
                    self.end(request, "aborted")
            case _:
                log.warning("%s ignores a %s from %s", self.name, type(message).__name__, sender)

    def poll(self) -> None:
        """Do all that can be done now, without waiting."""
        for emission in self.engine.commit():
            self.emit(emission)
        self.tend()
        self.engine.launch()
        self.launched()
        self._report()

    def tend(self) -> None:
        """Move hand-offs on, between a commit and the next plan."""

    def launched(self) -> None:
        """Act on what that plan admitted."""

    def max_sleep_s(self) -> float:
        """How long the next turn can wait, if no message comes and no step ends."""
        return HEARTBEAT_S

    def start(self, request: Request, *, senior: bool) -> None:
        self.requests[request.job.id] = request
        self.scheduler.add(request, senior=senior)

    def end(self, request: Request, reason: str) -> None:
        log.info(
            "[%s] %s ends it: %s, after %d tokens",
            request.job.id,
            self.name,
            reason,
            request.generated,
        )
        self.requests.pop(request.job.id, None)
        self.scheduler.finish(request)

    def emit(self, emission: Emission, prefill_stats: PrefillStats | None = None) -> None:
        request = emission.request
        self.outbox[ROUTER].append(self.output(emission, prefill_stats))
        if emission.finish_reason:
            self.end(request, emission.finish_reason)
        else:
            self.requests[request.job.id] = request  # a sibling is new here

    def output(self, emission: Emission, prefill_stats: PrefillStats | None = None) -> JobOutput:
        request, sampled = emission.request, emission.sampled
        if prefill_stats is None and request.generated == len(emission.tokens):
            queue_s = request.admitted_at - request.arrived_at
            prefill_stats = PrefillStats(
                self.route, request.cached, queue_s, self.clock() - request.admitted_at
            )
        return JobOutput(
            id=request.job.id,
            token_ids=emission.tokens,
            finish_reason=emission.finish_reason,
            prefill_stats=prefill_stats,
            num_draft_tokens=sampled.drafts,
            logprobs=sampled.logprobs[: len(emission.tokens)],
            prompt_logprobs=request.prompt_logprobs if prefill_stats else [],
            error=sampled.error,
        )

    def status(self) -> WorkerStatus:
        pools = self.scheduler.pages.pools.values()
        return WorkerStatus(
            running=len(self.scheduler.admitted),
            waiting=len(self.scheduler.waiting),
            pages_in_use=sum(pool.in_use for pool in pools),
            pages_total=sum(pool.total for pool in pools),
            preemptions=self.scheduler.preemptions,
            eager_steps=self.engine.runner.eager_steps,
            step_s=int(self.engine.busy_s),
        )

    def peer_metadata(self, addresses: list[AgentMetadata]) -> PeerMetadata:
        """Describes the groups that were registered with the transport."""
        groups = {group: self._describe(group) for group in addresses[0].regions}
        return PeerMetadata(self.name, self.incarnation, PROTOCOL_VERSION, groups, addresses)

    def _describe(self, group: str) -> GroupMetadata:
        runner = self.engine.runner
        spec, paging = runner.spec, runner.spec.limits.groups[group]
        drafter = spec.drafter if group == DRAFT else None
        arch = drafter.architecture if drafter else spec.model.architecture
        maths = repr((arch, drafter.context_maths if drafter else ()))
        return GroupMetadata(
            dtype=spec.dtype,
            page_size=paging.page_size,
            layers=runner.caches[group].shape[2],
            num_kv_heads=arch.num_kv_heads,
            head_dim=arch.head_dim,
            window=paging.window,
            layout="paged" if group == TARGET else spec.limits.layout,
            weights=runner.fingerprints[group],
            config=hashlib.sha256(maths.encode()).hexdigest()[:16],
        )

    def _report(self) -> None:
        status = self.status()
        if status != self._reported or self.clock() >= self._report_at:
            self._reported, self._report_at = status, self.clock() + HEARTBEAT_S
            self.outbox[ROUTER].append(status)
