"""Joins a worker's ranks, and checks their collectives before any weights load."""

import os

import torch

from splitflash.errors import SetupError
from splitflash.models.tensor_parallel import TensorParallelGroup

_NCCL_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",  # a worker's ranks are on one host
    # Cards without peer access talk through host memory. Where NCCL shares that by CUDA's cuMem
    # calls, their first collective can fail with error 217. This takes /dev/shm instead.
    "NCCL_CUMEM_HOST_ENABLE": "0",
}
# NCCL picks its algorithm by size, so a GPU's gathers range from 4 bytes to 64 MiB for each rank.
_GATHER_SIZES = {"cpu": [1, 1024], "cuda": [4**power for power in range(13)]}


def join_ranks(
    rank: int, world_size: int, store_path: str, device: str, timeout_s: float
) -> TensorParallelGroup:
    """Return this rank's group, once it has passed `check_collectives`."""
    if device == "cuda":
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
    group = TensorParallelGroup.join(rank, world_size, store_path, device, timeout_s)
    check_collectives(group, device)
    return group


def check_collectives(group: TensorParallelGroup, device: str) -> None:
    """Raise SetupError unless gathers come in the order of the ranks, and a sum is right.

    NCCL's NVLS gather orders its parts by GPU, whatever the ranks are. Nothing would fail if the
    two orders differed: the logits' columns would be shuffled, and the answers nonsense.
    """
    ranks = list(range(group.world_size))
    try:
        # Every rank makes all the calls before any judges them, or the others would wait for it.
        orders = [_gather_ranks(group, size, device) for size in _GATHER_SIZES[device]]
        total = group.all_reduce(torch.full((1,), group.rank + 1.0, device=device)).item()
    except RuntimeError as error:
        problem = " ".join(str(error).split())  # NCCL gives the cause in the last line
        advice = "Check that no rank has died."
        if device == "cuda":
            advice = "NCCL_DEBUG=WARN logs why. In a container, give /dev/shm 1 GiB or more."
        raise SetupError(f"the ranks' first collective has failed ({problem}). {advice}") from None
    if device == "cuda":
        torch.cuda.empty_cache()  # the pools are sized by the memory that is free

    for order in orders:
        if order != ranks:
            raise SetupError(
                f"a gather gave the ranks' parts in the order {order}. Set NCCL_NVLS_ENABLE=0, or "
                "list the GPUs in CUDA_VISIBLE_DEVICES by their numbers."
            )
    expected = sum(rank + 1 for rank in ranks)
    if total != expected:
        raise SetupError(
            f"a sum over the ranks gave {total:g} for {expected}. Try NCCL_P2P_DISABLE=1."
        )


def _gather_ranks(group: TensorParallelGroup, size: int, device: str) -> list[int | None]:
    """Return the rank that each part of a gather came from, or None for a part that is mixed."""
    parts = group.all_gather(torch.full((size,), float(group.rank), device=device))
    return [int(part[0]) if (part == part[0]).all() else None for part in parts]
