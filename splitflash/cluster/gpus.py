"""Orders a worker's ranks by the GPUs that Ray gave them, and finds workers that share a GPU."""

from collections import defaultdict

from splitflash.cluster.actor import RankInfo


def order_by_gpu(processes: list[RankInfo]) -> list[int]:
    """Return the indices of one worker's processes, in the order in which they become its ranks.

    NCCL's NVLS gather is right only if the ranks are in the order of their GPUs, and Ray hands out
    a placement group's GPUs in any order. UUIDs tell no order, so Ray's then stands, and the
    ranks' check of their collectives is the only guard.
    """
    indices = list(range(len(processes)))
    gpu_ids = [process.gpu_id or "" for process in processes]
    if all(gpu_id.isdecimal() for gpu_id in gpu_ids):
        indices.sort(key=lambda index: int(gpu_ids[index]))
    return indices


def advice_on_shared_gpus(ranks_by_worker: dict[str, list[RankInfo]]) -> str | None:
    """Return how to save memory if some workers share a GPU, as 1P1D does on a single card."""
    names_by_gpu: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, ranks in ranks_by_worker.items():
        for rank in ranks:
            if rank.gpu_id is not None:
                names_by_gpu[rank.host, rank.gpu_id].append(name)
    names = max(names_by_gpu.values(), key=len, default=[])
    if len(names) < 2:
        return None
    return (
        f"{' and '.join(names)} share a GPU, and each has its own copy of the weights. "
        "To leave that memory to the KV cache, use `--topology aggregated`, with no more "
        "decode.replicas than GPUs."
    )
