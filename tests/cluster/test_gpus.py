"""What follows from a cluster's GPUs: the device, the ranks' order, and advice on a shared card."""

from types import SimpleNamespace

import pytest

from splitflash.cluster.actor import RankInfo
from splitflash.cluster.gpus import advice_on_shared_gpus, order_by_gpu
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


def autoscaling_cluster(monkeypatch, head, spare_nodes):
    """Stand in for a Ray that adds a node for each placement group. Return the open groups."""
    nodes = [head]
    groups = []

    def list_nodes():
        return [{"Alive": True, "NodeManagerAddress": "", "Resources": node} for node in nodes]

    def reserve(bundles, strategy):
        groups.append(SimpleNamespace(bundles=bundles, ready=object))
        return groups[-1]

    def wait(refs, num_returns, timeout):
        nodes.extend(spare_nodes[: len(groups)])
        return refs[: len(spare_nodes)], refs[len(spare_nodes) :]

    monkeypatch.setattr("ray.nodes", list_nodes)
    monkeypatch.setattr("ray.cluster_resources", dict)
    monkeypatch.setattr("ray.wait", wait)
    monkeypatch.setattr("splitflash.cluster.placement.placement_group", reserve)
    monkeypatch.setattr("splitflash.cluster.placement.remove_placement_group", groups.remove)
    return groups


@pytest.mark.parametrize(("head_gpus", "worker_gpus", "device"), [(0, 1, "cuda"), (1, 0, "cpu")])
def test_auto_asks_for_the_workers_nodes_and_goes_by_their_gpus(
    monkeypatch, head_gpus, worker_gpus, device
):
    spare_nodes = [{"CPU": 8, "GPU": worker_gpus, role: 1} for role in ("prefill", "decode")]
    groups = autoscaling_cluster(monkeypatch, {"CPU": 8, "GPU": head_gpus}, spare_nodes)
    placement = Placement(override(Config(), JOINED))
    assert placement.device == device
    assert placement.bundles("decode")[0].get("GPU", 0) == worker_gpus
    assert groups == []  # or they would hold the workers' room


def test_auto_says_what_is_lacking_if_no_node_comes(monkeypatch):
    autoscaling_cluster(monkeypatch, {"CPU": 8}, spare_nodes=[])
    with pytest.raises(SetupError, match=r"no room for 1 prefill worker.*placement_timeout_s"):
        Placement(override(Config(), JOINED))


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

    def start(roles):
        for role, host, gpu_id in [("prefill", "a", "0"), ("decode", decode_host, decode_gpu)]:
            pool._workers[role] = _WorkerHandle(role, role, None, ranks=[RankInfo(host, gpu_id, 0)])
        raise OutOfGpuMemoryError("no room.")

    monkeypatch.setattr(pool, "_start_first_workers", start)
    monkeypatch.setattr(pool, "_remove_all", lambda: None)
    with pytest.raises(SetupError, match="no room") as refusal, pool:
        pass
    assert ("--topology aggregated" in str(refusal.value)) == is_shared


def test_decode_workers_that_share_a_card_are_told_to_be_fewer():
    """`--topology aggregated` alone would keep them all."""
    ranks = [RankInfo("host", "0", 0)]
    advice = advice_on_shared_gpus({"decode-0": ranks, "decode-1": ranks})
    assert "decode.replicas" in advice
