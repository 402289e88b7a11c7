"""This module keeps the list of live workers, and picks the workers for each job."""

from dataclasses import dataclass

from splitflash.config.schema import Config, RoleName
from splitflash.messages import AddPeer, Job, RemovePeer
from splitflash.models.cache_groups import RECURRENT_STATE
from splitflash.router.dispatch.balancer import LoadBalancer, WorkerLoad
from splitflash.router.dispatch.connection import WorkerConnection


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
        self._max_running = {role: config.role(role).scheduler.max_running for role in config.roles}
        self._local_prefill_below = config.router.local_prefill_below
        self._balancers = {
            role: LoadBalancer(config.router.policy, config.role(role).kv_cache.page_size)
            for role in config.roles
        }

    def add(self, worker: WorkerConnection) -> None:
        """Register a worker, so that every decode worker knows of every prefill worker."""
        for other in self.loads:
            if worker.role == "prefill" and other.role == "decode":
                _introduce(prefill_worker=worker, decode_worker=other)
            elif worker.role == "decode" and other.role == "prefill":
                _introduce(prefill_worker=other, decode_worker=worker)
        states = worker.status.cache_groups.get(RECURRENT_STATE)
        self.loads[worker] = self._balancers[worker.role].add_worker(
            num_pages=worker.status.pages_total, num_states=states.pages_total if states else 0
        )

    def remove(self, worker: WorkerConnection) -> None:
        """Forget a worker, and tell the workers of the other role that it is gone."""
        self._balancers[worker.role].remove_worker(self.loads.pop(worker))
        for other in self.loads:
            if other.role != worker.role:
                other.send(RemovePeer(worker.name))

    def ready_workers(self, role: RoleName) -> list[WorkerConnection]:
        return [worker for worker in self.loads if worker.role == role and worker.ready]

    def num_request_slots(self) -> int:
        """Return how many jobs the ready workers can run at once, in the role that can run most."""
        return max(
            max_running * len(self.ready_workers(role))
            for role, max_running in self._max_running.items()
        )

    def assign(self, job: Job, *, force_local_prefill: bool = False) -> Assignment | None:
        """Pick the workers for a job, or return None if no worker can take it now."""
        is_short = len(job.prompt_token_ids) < self._local_prefill_below
        is_resumed = bool(job.output_token_ids)
        if force_local_prefill or is_short or is_resumed:
            prefill_workers = []
        else:
            prefill_workers = self.ready_workers("prefill")

        if prefill_workers and job.max_tokens == 1:
            # Prefill samples the only token, so no page needs to travel.
            worker = self._choose(prefill_workers, job, computes_prompt=True)
            return Assignment(owner=worker, prefill_worker=worker)

        decode_workers = self.ready_workers("decode")
        if not decode_workers:
            return None
        owner = self._choose(decode_workers, job, computes_prompt=not prefill_workers)
        reachable = [each for each in prefill_workers if each.name not in owner.status.unreachable]
        if not reachable:
            return Assignment(owner=owner, prefill_worker=owner)
        prefill_worker = self._choose(reachable, job, computes_prompt=True)
        return Assignment(owner=owner, prefill_worker=prefill_worker)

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


def _introduce(*, prefill_worker: WorkerConnection, decode_worker: WorkerConnection) -> None:
    address = prefill_worker.address
    if address.peer_metadata:
        decode_worker.send(AddPeer(address.peer_metadata, address.endpoint))
