"""A deployment in one process: the real workers, with time, steps and reads under a test's hand.

Messages are encoded as on the wire. Pages move by plain copies, unless a test passes NIXL.
"""

import itertools
import random
import threading
import time
import traceback
from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from splitflash import messages
from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.bench.gpu.replayer import Replayer
from splitflash.config.load import load_config
from splitflash.decode_worker.worker import DecodeWorker
from splitflash.engine.core import Engine
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.loader import load_networks
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import TARGET
from splitflash.kernels.select import select_kernels
from splitflash.messages import Abort, AddPeer, AgentMetadata, Job, JobOutput, MemoryRegion, Submit
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.prefill_worker.worker import PrefillWorker
from splitflash.transfer.transport import RankCaches, TransferError
from splitflash.worker.ranks import Crew, Follower
from splitflash.worker.rendezvous import Venue
from tests.support.invariants import check_pages


class HeldStream(Executor):
    """Runs a step only when told to."""

    def __init__(self):
        self.queue = deque()

    def submit(self, function, *args):
        self.queue.append((future := Future(), function, args))
        return future

    def run_one(self):
        if self.queue:
            future, function, args = self.queue.popleft()
            future.set_result(function(*args))


@dataclass
class HeldRead:
    """Copies as it ends, the worst moment for a page that was reused too early."""

    source: dict
    sink: dict
    copies: list
    ended: bool = False
    failed: bool = False

    def finish(self):
        for group, theirs, ours in self.copies:
            self.sink[group][ours] = torch.nan if self.failed else self.source[group][theirs]
        self.ended = True

    def done(self):
        if self.ended and self.failed:
            raise TransferError("the read failed")
        return self.ended


class CopyTransport:
    stages = False

    def __init__(self, name, pools):
        caches = pools.caches
        regions = {group: MemoryRegion(0, c[0].nbytes, len(c), None) for group, c in caches.items()}
        self.addresses = [AgentMetadata(metadata=caches, regions=regions)]
        self.pending, self.holding = [], False

    def forget(self, peer):
        pass

    def publish(self, group, pages):
        pass

    def read(self, peer, copies):
        read = HeldRead(peer.addresses[0].metadata, self.addresses[0].metadata, copies)
        self.pending.append(read) if self.holding else read.finish()
        return read


@dataclass
class Result:
    job: Job
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.token_ids]

    @property
    def trace(self):
        return [len(output.token_ids) for output in self.outputs[1:]]

    @property
    def prefill_stats(self):
        return self.outputs[0].prefill_stats

    @property
    def finish_reason(self):
        return self.outputs[-1].finish_reason if self.outputs else None


class Rig:
    """With a `seed`, steps, reads and messages each lag at random.

    With `fast` paths, it runs as on a GPU, on the replayer. Further ranks are threads, with
    real gloo. Their pages need a real transport.
    """

    def __init__(
        self,
        settings,
        *,
        transport=CopyTransport,
        seed=None,
        checked=True,
        grammars=False,
        threads=1,
        kernels=None,
        fast=None,
    ):
        config = load_config(flags={"speculative.adaptive": False} | settings)
        self.models = find_models(config)
        self.deployment = resolve(config, self.models)
        self._vocabulary = self.models.vocabulary if grammars else None
        self.now, self.results, self.sent = 0.0, {}, []
        self.paused = set()  # workers that neither hear nor turn
        self.tamper = lambda message: [message]
        self._random = None if seed is None else random.Random(seed)
        self._check = check_pages if checked else lambda worker: None
        self._ids, self._kernels, self._fast = itertools.count(), kernels, fast
        self.workers, self.streams, self.transports, self.inboxes = {}, {}, {}, {}
        self.ranks, self._crews = {}, []  # by role: each one's runner and transport
        for role, spec in self.deployment.engines.items():
            self._start(role, spec, config, transport, threads)
        self.decode, self.prefill = self.workers["decode"], self.workers.get("prefill")
        if self.prefill:
            peer_metadata = self.prefill.peer_metadata(self.transports["prefill"].addresses)
            self.decode.probe(peer_metadata)
            self.decode.receive("router", AddPeer(peer_metadata, endpoint=""))
            self.transports["decode"].holding = True

    def _start(self, role, spec, config, transport_class, threads):
        if self._fast:
            fast = replace(self._fast, graphs=self._fast.graphs and role == "decode")
            limits = replace(spec.limits, pad_batches=spec.limits.pad_batches or fast.graphs)
            spec = replace(spec, limits=limits, fast=fast)
        venue = Venue() if spec.ranks > 1 else None
        start = partial(self._rank, role, spec, config, transport_class, threads, venue)
        with ThreadPoolExecutor(spec.ranks) as pool:
            self.ranks[role] = list((pool.map if venue else map)(start, range(spec.ranks)))
        (runner, transport), *followers = self.ranks[role]
        self.streams[role], self.inboxes[role] = HeldStream(), deque()
        engine = Engine(runner, lambda: self.now, self.streams[role])

        def follow(rank, own):
            try:
                Follower(venue.meeting.attend(rank), *own).run()
            except Exception:  # the first rank then fails the test, unless it expects this
                traceback.print_exc()

        for rank, own in enumerate(followers, start=1):
            threading.Thread(target=follow, args=(rank, own), daemon=True).start()
        if venue:
            self._crews.append(crew := Crew(venue.admit(len(followers)), transport, 30))
            engine.on_plan, transport = crew.run, transport and crew
        if transport:
            self.transports[role] = transport
        whole = self.deployment.draft_transfer == "full"
        worker = PrefillWorker if role == "prefill" else DecodeWorker
        self.workers[role] = worker(
            role, "first", engine, transport, whole_draft=whole, timeout_s=config.transfer.timeout_s
        )

    def _rank(self, role, spec, config, transport_class, threads, venue, rank):
        dtype = getattr(torch, spec.dtype)
        kernels = self._kernels or select_kernels(config.kernels.backend, "cpu", dtype, threads)
        ranks = (
            TensorParallelGroup.join(rank, spec.ranks, venue.meeting.store, "cpu", 60)
            if venue
            else SINGLE_RANK
        )
        networks = load_networks(spec, kernels, tp_group=ranks)
        runner = ModelRunner(spec, kernels, self._vocabulary, networks, self._fast and Replayer())
        if spec.fast.graphs:
            runner.capture(graph_shapes(spec))
        for cache in runner.caches.values():
            if cache.nbytes < 64 << 20:
                cache[1:] = torch.nan  # any row that is read before it is written shows
        if "prefill" not in config.roles:
            return runner, None
        off = self.deployment.draft_transfer == "off"
        caches = {TARGET: runner.caches[TARGET]} if off else runner.caches
        return runner, transport_class(
            f"{role}-{rank}", RankCaches(caches, runner.first_heads, rank)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in (link for crew in self._crews for link in crew.links):
            link.close()

    @property
    def pending_reads(self):
        return getattr(self.transports.get("decode"), "pending", [])

    def submit(self, prompt, max_tokens, *, local=False, **fields):
        job = Job(f"r{next(self._ids)}", list(prompt), max_tokens, **fields)
        assert len(prompt) <= self.deployment.max_prompt
        assert len(prompt) + max_tokens <= self.deployment.max_length
        peer = "prefill" if self.prefill and not local else None
        self.inboxes["decode"].append(("router", Submit(job, peer)))
        self.results |= {choice.id: Result(choice) for choice in job.choices()}
        return self.results[job.id]

    def abort(self, result):
        self.inboxes["decode"].append(("router", Abort(result.job.id)))

    def generate(self, prompt, max_tokens, **fields):
        return self.finish(self.submit(prompt, max_tokens, **fields))[0]

    def finish(self, *results):
        self.until(lambda: all(result.finish_reason for result in results))
        return results

    def until(self, condition, *, reads=True):
        for _ in range(20_000):
            if condition():
                return
            self.tick(reads=reads)
            if self._crews:
                time.sleep(0.0005)  # for the other ranks' reads
        raise AssertionError(f"stuck: {[worker.status() for worker in self.workers.values()]}")

    def tick(self, *, reads=True):
        for role, worker in self.workers.items():
            if role in self.paused:
                continue
            while self.inboxes[role] and self._ready():
                worker.receive(*self.inboxes[role].popleft())
                self._check(worker)
            worker.poll()
            self._check(worker)
            self._deliver(role, worker)
            if self._ready():
                self.streams[role].run_one()
        for read in list(self.pending_reads) if reads else []:
            if self._ready():
                self.pending_reads.remove(read)
                read.finish()

    def assert_clean(self, fallbacks=0):
        def idle():
            statuses = [worker.status() for worker in self.workers.values()]
            busy = (s.running + s.waiting + s.pages_in_use + s.open_transfers for s in statuses)
            return not any(busy) and not any(self.inboxes.values())

        self.until(idle)
        assert self.decode.status().fallbacks == fallbacks

    def _ready(self):
        return self._random is None or self._random.random() < 0.6

    def _deliver(self, sender, worker):
        for addressee, batch in worker.outbox.items():
            for message in messages.decode(messages.encode(batch)):
                self.sent.append(message)
                if addressee != "router":
                    self.inboxes[addressee].extend((sender, m) for m in self.tamper(message))
                elif isinstance(message, JobOutput):
                    self.results[message.id].outputs.append(message)
        worker.outbox.clear()


def random_prompt(length, seed=0):
    rng = random.Random(f"{length}-{seed}")
    return [rng.randrange(4, 260) for _ in range(length)]
