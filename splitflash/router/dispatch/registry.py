"""This module keeps the list of live workers, and picks the workers for each job."""

from collections import Counter
from dataclasses import dataclass

from splitflash.config.schema import Config, RoleName
from splitflash.messages import AddPeer, Job, RemovePeer
from splitflash.models.cache_groups import RECURRENT_STATE
from splitflash.router.dispatch.balancer import LoadBalancer, WorkerLoad
from splitflash.router.dispatch.connection import WorkerConnection
from splitflash.router.dispatch.profile import Requirements, WorkerProfile


@dataclass(frozen=True)
class Assignment:
    """Names the workers that serve one job."""

    owner: WorkerConnection  # This worker is sent the job, and sends its tokens back.
    prefill_worker: WorkerConnection  # This worker computes the prompt. It may be the owner.

    @property
    def is_disaggregated(self) -> bool:
        return self.prefill_worker is not self.owner


class WorkerRegistry:
    """Tracks the workers and their loads, and tells each of them of its peers."""

    def __init__(self, config: Config) -> None:
        self.loads: dict[WorkerConnection, WorkerLoad] = {}
        # These kinds of decode worker are replaced when they are lost. None stands for every kind.
        self.expected_profiles: list[WorkerProfile] | None = None
        self._settings = {role: config.role(role) for role in config.roles}
        self._local_prefill_below = config.router.local_prefill_below
        self._balancers = {
            role: LoadBalancer(config.router.policy, settings.kv_cache.page_size)
            for role, settings in self._settings.items()
        }

    def add(self, worker: WorkerConnection) -> None:
        """Register a worker, so that each decode worker knows its generation's prefill workers."""
        for peer in self._peers_of(worker):
            if worker.role == "prefill":
                _introduce(prefill_worker=worker, decode_worker=peer)
            else:
                _introduce(prefill_worker=peer, decode_worker=worker)
        # The balancer counts in the pages that the server began with, whatever an update has set.
        page_size = self._settings[worker.role].kv_cache.page_size
        num_tokens = worker.status.pages_total * (worker.address.profile.page_size or page_size)
        states = worker.status.cache_groups.get(RECURRENT_STATE)
        self.loads[worker] = self._balancers[worker.role].add_worker(
            num_pages=num_tokens // page_size, num_states=states.pages_total if states else 0
        )

    def remove(self, worker: WorkerConnection) -> None:
        """Forget a worker, and tell its peers that it is gone."""
        self._balancers[worker.role].remove_worker(self.loads.pop(worker))
        for peer in self._peers_of(worker):
            peer.send(RemovePeer(worker.name))

    def ready_workers(self, role: RoleName) -> list[WorkerConnection]:
        return [worker for worker in self.loads if worker.role == role and worker.ready]

    def decode_workers_for(self, requirements: Requirements) -> list[WorkerConnection]:
        """Return the decode workers that may take a request's jobs now.

        A draining worker is the last resort, for a request that has begun on its weights, or
        that is too long for the workers which replace it.
        """
        suitable = [
            worker
            for worker in self.loads
            if worker.role == "decode" and worker.address.profile.can_decode(requirements)
        ]
        if ready := [worker for worker in suitable if worker.ready]:
            return ready
        if requirements.weights is None and self.expects_worker_for(requirements):
            return []
        return suitable

    def expects_worker_for(self, requirements: Requirements) -> bool:
        """Tell whether a decode worker for such a request will be started if there is none."""
        if self.expected_profiles is None:
            return True
        return any(profile.can_decode(requirements) for profile in self.expected_profiles)

    def num_request_slots(self) -> int:
        """Return how many jobs the workers can run at once, in the role that can run most."""
        num_slots = Counter[RoleName]()
        # If all workers are draining, they still finish the lists that have begun on them.
        for worker in [each for each in self.loads if each.ready] or self.loads:
            default = self._settings[worker.role].scheduler.max_running
            num_slots[worker.role] += worker.address.profile.max_running or default
        return max(num_slots.values(), default=0)

    def assign(
        self, job: Job, requirements: Requirements, *, force_local_prefill: bool = False
    ) -> Assignment | None:
        """Pick the workers for a job, or return None if no worker can take it now."""
        is_short = len(job.prompt_token_ids) < self._local_prefill_below
        is_resumed = bool(job.output_token_ids)
        if force_local_prefill or is_short or is_resumed:
            prefill_workers = []
        else:
            prefill_workers = [
                worker
                for worker in self.ready_workers("prefill")
                if worker.address.profile.has_weights_for(requirements)
                and len(job.prompt_token_ids) <= worker.address.profile.max_tokens
            ]

        if job.max_tokens == 1:
            # Prefill samples the only token, so no page needs to travel.
            owners = [each for each in prefill_workers if self._may_own(each, requirements)]
            if owners:
                worker = self._choose(owners, job, computes_prompt=True)
                return Assignment(owner=worker, prefill_worker=worker)

        decode_workers = self.decode_workers_for(requirements)
        if not decode_workers:
            return None
        owner = self._choose(decode_workers, job, computes_prompt=not prefill_workers)
        reachable = [
            worker
            for worker in prefill_workers
            if _are_peers(worker, owner) and worker.name not in owner.status.unreachable
        ]
        if not reachable:
            return Assignment(owner=owner, prefill_worker=owner)
        prefill_worker = self._choose(reachable, job, computes_prompt=True)
        return Assignment(owner=owner, prefill_worker=prefill_worker)

    def _may_own(self, prefill_worker: WorkerConnection, requirements: Requirements) -> bool:
        """Keep a request from beginning on weights whose decode workers an update has retired.

        A prefill worker does not stay for the rest of a list, so nothing could finish it.
        """
        if requirements.weights is not None:
            return True
        weights = prefill_worker.address.profile.weights
        return self.expects_worker_for(Requirements(requirements.num_tokens, weights))

    def _peers_of(self, worker: WorkerConnection) -> list[WorkerConnection]:
        return [other for other in self.loads if _are_peers(worker, other)]

    def _choose(
        self, workers: list[WorkerConnection], job: Job, *, computes_prompt: bool
    ) -> WorkerConnection:
        """Pick one of some workers that have the same role."""
        workers_by_load = {self.loads[worker]: worker for worker in workers}
        chosen_load = self._balancers[workers[0].role].choose(
            list(workers_by_load),
            job.prompt_token_ids,
            job.cache_salt,
            computes_prompt=computes_prompt,
        )
        return workers_by_load[chosen_load]


def _are_peers(worker: WorkerConnection, other: WorkerConnection) -> bool:
    """Pages travel only within a generation, whose workers have all passed one handshake."""
    is_same_generation = worker.address.profile.generation == other.address.profile.generation
    return is_same_generation and worker.role != other.role


def _introduce(*, prefill_worker: WorkerConnection, decode_worker: WorkerConnection) -> None:
    address = prefill_worker.address
    if address.peer_metadata:
        decode_worker.send(AddPeer(address.peer_metadata, address.endpoint))
