"""What follows from a cluster's GPUs: the device, the ranks' order, and advice on a shared card."""

import pytest

from splitflash.cluster.actor import RankInfo
from splitflash.cluster.gpus import order_by_gpu
from splitflash.cluster.placement import Placement
from splitflash.cluster.worker_pool import WorkerPool, _WorkerHandle
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import OutOfGpuMemoryError, SetupError

JOINED = {
    "cluster.ray_address": "auto",
    "prefill.resources": {"prefill": 1},
    "decode.resources": {"decode": 1},
}


def placement_on(monkeypatch, nodes, settings=JOINED):
    """Place workers on a cluster that has the first node, and gains another with every sleep."""
    joined, waiting = nodes[:1], nodes[1:]

    def list_nodes():
        return [{"Alive": True, "NodeManagerAddress": "", "Resources": node} for node in joined]

    monkeypatch.setattr("ray.nodes", list_nodes)
    monkeypatch.setattr("ray.cluster_resources", dict)
    monkeypatch.setattr("time.sleep", lambda _: joined.append(waiting.pop(0)))
    return Placement(override(Config(), settings))


@pytest.mark.parametrize(("head_gpus", "worker_gpus", "device"), [(0, 1, "cuda"), (1, 0, "cpu")])
def test_auto_goes_by_the_workers_nodes_once_they_have_joined(
    monkeypatch, head_gpus, worker_gpus, device
):
    workers = [{"CPU": 8, "GPU": worker_gpus, role: 1} for role in ("prefill", "decode")]
    placement = placement_on(monkeypatch, [{"CPU": 8, "GPU": head_gpus}, *workers])
    assert placement.device == device
    assert placement.bundles("decode")[0].get("GPU", 0) == worker_gpus


def test_auto_waits_no_longer_than_the_placement_timeout(monkeypatch):
    with pytest.raises(SetupError, match=r"no room for 1 prefill worker.*placement_timeout_s"):
        placement_on(monkeypatch, [{"CPU": 8}], JOINED | {"cluster.placement_timeout_s": 1e-9})


@pytest.mark.parametrize(
    ("gpu_ids", "order"),
    [(["10", "2", "0", "3"], [2, 1, 3, 0]), ([None, None], [0, 1]), (["GPU-b", "GPU-a"], [0, 1])],
)
def test_ranks_follow_the_numbers_of_their_gpus(gpu_ids, order):
    assert order_by_gpu([RankInfo("host", gpu_id, 0) for gpu_id in gpu_ids]) == order


@pytest.mark.parametrize(
    ("decode_host", "decode_gpu", "is_shared"),
    [("a", "0", True), ("a", "1", False), ("b", "0", False)],
)
def test_running_out_of_memory_on_a_shared_card_advises_one_worker(
    monkeypatch, decode_host, decode_gpu, is_shared
):
    monkeypatch.setattr("ray.cluster_resources", dict)
    pool = WorkerPool(override(Config(), {"device": "cuda"}), None, None)

    def start():
        for role, host, gpu_id in [("prefill", "a", "0"), ("decode", decode_host, decode_gpu)]:
            pool._workers[role] = _WorkerHandle(role, role, None, ranks=[RankInfo(host, gpu_id, 0)])
        raise OutOfGpuMemoryError("no room.")

    monkeypatch.setattr(pool, "_start_first_workers", start)
    monkeypatch.setattr(pool, "_remove_all", lambda: None)
    with pytest.raises(SetupError, match="no room") as refusal, pool:
        pass
    assert ("--topology aggregated" in str(refusal.value)) == is_shared
