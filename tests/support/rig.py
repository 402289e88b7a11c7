"""A deployment in one process: the real workers, with time, steps and reads under a test's control.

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

import torch

from splitflash import messages
from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.worker import WorkerBuilder
from splitflash.config.load import load_config
from splitflash.messages import Abort, AddPeer, AgentMetadata, Job, JobOutput, MemoryRegion, Submit
from splitflash.transfer.transport import TransferError
from tests.support.fake_accelerator import FakeAccelerator
from tests.support.invariants import check_pages


class ManualExecutor(Executor):
    """Runs a step only when it is told to."""

    def __init__(self):
        self.queue = deque()

    def submit(self, function, *args):
        future = Future()
        self.queue.append((future, function, args))
        return future

    def run_one(self):
        if self.queue:
            future, function, args = self.queue.popleft()
            if future.set_running_or_notify_cancel():
                future.set_result(function(*args))


class InlineExecutor(ManualExecutor):
    """Does its work at once, so that no grammar's mask is ever late."""

    def submit(self, function, *args):
        future = super().submit(function, *args)
        self.run_one()
        return future


@dataclass
class ManualRead:
    """Copies its pages only as it ends, the worst moment for a page that was reused too early."""

    remote_caches: dict
    local_caches: dict
    page_reads: list
    ended: bool = False
    failed: bool = False

    def finish(self):
        for group, remote_ids, local_ids in self.page_reads:
            values = torch.nan if self.failed else self.remote_caches[group][remote_ids]
            self.local_caches[group][local_ids] = values
        self.ended = True

    def done(self):
        if self.ended and self.failed:
            raise TransferError("the read failed")
        return self.ended


class CopyTransport:
    """Its "NIXL metadata" is the tensors themselves."""

    needs_staging = False

    def __init__(self, name, caches):
        self._tensors = caches.tensors
        regions = {
            group: MemoryRegion(
                address=0, page_bytes=cache[0].nbytes, num_pages=len(cache), gpu=None
            )
            for group, cache in caches.tensors.items()
        }
        self.agents = [AgentMetadata(nixl_metadata=caches.tensors, regions=regions)]
        self.pending_reads = []
        self.holds_reads = False

    def remove_peer(self, peer):
        pass

    def stage_pages(self, group, page_ids):
        pass

    def read(self, peer, page_reads):
        read = ManualRead(peer.agents[0].nixl_metadata, self._tensors, page_reads)
        if self.holds_reads:
            self.pending_reads.append(read)
        else:
            read.finish()
        return read


@dataclass
class Result:
    """Gathers what the router would get for one job."""

    job: Job
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token_id for output in self.outputs for token_id in output.token_ids]

    @property
    def trace(self):
        """Lists how many tokens each decode step yielded: its accepted drafts, and one more."""
        return [len(output.token_ids) for output in self.outputs[1:]]

    @property
    def prefill_stats(self):
        return self.outputs[0].prefill_stats

    @property
    def finish_reason(self):
        return self.outputs[-1].finish_reason if self.outputs else None


class Rig:
    """Plays the router and the network for a prefill and a decode worker, or for decode alone.

    With a `seed`, steps, reads and messages each lag at random. With `fast` paths, it runs as on a
    GPU, on a fake accelerator. Further ranks are threads with real gloo, and need a real
    transport.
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
        defaults = {
            "speculative.adaptive": False,
            "kernels.max_graph_tokens": 0,  # a fake accelerator is slow to capture
            "prefill.threads": threads,
            "decode.threads": threads,
        }
        self._config = load_config(flags=defaults | settings)
        self.models = find_models(self._config)
        self.deployment = resolve(self._config, self.models)
        self._open_transport = transport
        self._random = None if seed is None else random.Random(seed)
        self._checked = checked
        self._vocabulary = self.models.vocabulary if grammars else None
        self._kernels = kernels
        self._fast_paths = fast
        self._job_counter = itertools.count()

        self.now = 0.0
        self.results = {}  # by job id
        self.sent = []  # every message of every worker
        self.paused = set()  # the roles that neither receive nor poll
        self.paused_tier_threads = set()  # by name
        self.tamper = lambda message: [message]  # applied to messages between workers
        # These are all by role.
        self.workers = {}
        self.executors = {}
        self.tier_threads = {}  # the first rank's `searcher`, `loader` and `saver`, by name
        self.inboxes = {}
        self.ranks = {}  # each rank's `WorkerBuilder`, which has its runner and its transport

        for role, spec in self.deployment.engines.items():
            self._start_worker(role, spec)
        self.decode = self.workers["decode"]
        self.prefill = self.workers.get("prefill")
        if self.prefill:
            peer = self.prefill.peer_metadata()
            self.decode.receive("router", AddPeer(peer, endpoint=""))
            self.decode.transport.holds_reads = True

    def _start_worker(self, role, spec):
        if self._fast_paths:
            limits = spec.limits
            if self._fast_paths.graphs:
                max_tokens = self._config.kernels.max_graph_tokens
                limits = replace(limits, pad_batches=True, max_padded_tokens=max_tokens)
            spec = replace(spec, limits=limits, fast_paths=self._fast_paths)
        builders = [
            WorkerBuilder(role, role, self._config, rank) for rank in range(spec.world_size)
        ]
        first, *followers = builders
        if followers:  # they wait for each other as they load
            with ThreadPoolExecutor(len(builders)) as pool:
                list(pool.map(lambda rank: self._load(rank, spec, first.rendezvous), builders))
        else:
            self._load(first, spec, None)
        for follower in followers:
            threading.Thread(target=_follow, args=(follower,), daemon=True).start()
        self.ranks[role] = builders
        self.executors[role] = ManualExecutor()
        self.inboxes[role] = deque()
        self.workers[role] = first.build_worker(lambda: self.now, self.executors[role])
        self.workers[role].scheduler.grammars.new_executor = InlineExecutor
        self.tier_threads[role] = {}
        if tiers := self.workers[role].engine.tiers:
            for owner, name in (tiers, "searcher"), (first.store, "loader"), (first.store, "saver"):
                self.tier_threads[role][name] = ManualExecutor()
                setattr(owner, name, self.tier_threads[role][name])
            # Real times would decide between loading and computing. Without them, it always loads.
            tiers.costs.record_step = lambda plan, seconds: None

    def _load(self, builder, spec, rendezvous):
        builder.choose_kernels("cpu", spec.dtype)
        builder.kernels = self._kernels or builder.kernels
        builder.load(spec, rendezvous, device=FakeAccelerator() if self._fast_paths else None)
        builder.allocate(spec, self._vocabulary, self._open_transport)
        for cache in builder.runner.caches.values():
            if cache.nbytes < 64 << 20:
                cache[1:] = torch.nan  # any token that is read before it is written shows

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for leader in self.leaders:
            for connection in leader.connections:
                connection.close()

    @property
    def leaders(self):
        return [first.leader for first, *_ in self.ranks.values() if first.leader]

    @property
    def pending_reads(self):
        return getattr(self.decode.transport, "pending_reads", [])

    def submit(self, prompt, max_tokens, *, local=False, **fields):
        """Send a job to decode. With `local`, decode computes the prompt itself."""
        job = Job(f"r{next(self._job_counter)}", list(prompt), max_tokens, **fields)
        assert len(prompt) <= self.deployment.max_prompt
        assert len(prompt) + max_tokens <= self.deployment.max_length
        prefill_worker = "prefill" if self.prefill and not local else None
        self.inboxes["decode"].append(("router", Submit(job, prefill_worker)))
        for choice in job.choices():
            self.results[choice.id] = Result(choice)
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
            if self.leaders:
                time.sleep(0.0005)  # for the other ranks' reads
        raise AssertionError(f"stuck: {[worker.status() for worker in self.workers.values()]}")

    def tick(self, *, reads=True):
        """Let each worker receive, poll, and run one step and its tiers' tasks. Then reads end."""
        for leader in self.leaders:
            leader.poll()
        for role, worker in self.workers.items():
            if role in self.paused:
                continue
            while self.inboxes[role] and self._is_due():
                worker.receive(*self.inboxes[role].popleft())
                self._check(worker)
            worker.poll()
            self._check(worker)
            self._deliver(role, worker)
            if self._is_due():
                self.executors[role].run_one()
            for name, thread in self.tier_threads[role].items():
                if name not in self.paused_tier_threads and self._is_due():
                    thread.run_one()
        if reads:
            for read in list(self.pending_reads):
                if self._is_due():
                    self.pending_reads.remove(read)
                    read.finish()

    def assert_clean(self, fallbacks=0):
        """Run until nothing is held, and check how many hand-offs ended in a recompute."""

        def is_idle():
            statuses = [worker.status() for worker in self.workers.values()]
            held = (s.running + s.waiting + s.pages_in_use + s.open_transfers for s in statuses)
            return not any(held) and not any(self.inboxes.values())

        self.until(is_idle)
        assert self.decode.status().fallbacks == fallbacks

    def _check(self, worker):
        if self._checked:
            check_pages(worker)

    def _is_due(self):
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


def _follow(builder):
    try:
        builder.build_follower().run()
    except Exception:  # the first rank then fails the test, unless the test expects this
        traceback.print_exc()


def random_prompt(length, seed=0):
    rng = random.Random(f"{length}-{seed}")
    return [rng.randrange(4, 260) for _ in range(length)]
