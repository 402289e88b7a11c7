"""An update's steps always fit the cluster, and keep a decode worker unless told they need not."""

import itertools
from types import SimpleNamespace

import pytest

from splitflash.cluster.placement import Placement
from splitflash.cluster.rollout import Replicas, Step, plan_rollout
from splitflash.cluster.room import Room, _free_bytes
from splitflash.config.load import load_config
from splitflash.errors import SetupError


def plan(prefill, decode, fits, allow_pause=False):
    goal = +Replicas(prefill=prefill, decode=decode)
    return plan_rollout(Step(goal, Replicas()), goal, fits, allow_pause=allow_pause)


def spelled(steps):
    return [" ".join(f"{each['prefill']}P{each['decode']}D" for each in step) for step in steps]


def room_for(num_workers):
    return lambda step: (step.old + step.new).total() <= num_workers


def one_node_for_each_role(step):
    return max((step.old + step.new).values(), default=0) <= 1


def test_with_room_all_new_workers_start_before_an_old_one_drains():
    assert spelled(plan(2, 3, room_for(10))) == ["2P3D 2P3D", "0P0D 2P3D"]


def test_the_only_decode_worker_borrows_the_prefill_workers_room():
    assert spelled(plan(1, 1, room_for(2))) == [
        "0P1D 0P0D",
        "0P1D 0P1D",
        "0P0D 0P1D",
        "0P0D 1P1D",
        "0P0D 1P1D",
    ]


def test_a_decode_worker_with_no_other_room_needs_a_pause_and_costs_no_prefill_worker():
    with pytest.raises(SetupError, match="--allow-pause"):
        plan(1, 1, one_node_for_each_role)
    steps = spelled(plan(1, 1, one_node_for_each_role, allow_pause=True))
    assert steps[:2] == ["1P0D 0P0D", "1P0D 0P1D"]


def test_new_workers_that_cannot_fit_at_all_are_refused():
    with pytest.raises(SetupError, match="no room for a new decode worker, even without"):
        plan(1, 2, lambda step: step.new["decode"] < 2, allow_pause=True)


@pytest.mark.parametrize(
    ("prefill", "decode", "spare"), list(itertools.product([0, 1, 3], [2, 5], [0, 1]))
)
def test_one_worker_at_most_is_missing_on_the_way_out_and_on_any_way_back(prefill, decode, spare):
    fits = room_for(prefill + decode + spare)
    steps = plan(prefill, decode, fits)
    goal = +Replicas(prefill=prefill, decode=decode)
    assert steps[-1] == Step(Replicas(), goal)
    rollbacks = [
        plan_rollout(Step(old=step.new, new=step.old), goal, fits, allow_pause=False)
        for step in steps
    ]
    for step in itertools.chain(steps, *rollbacks):
        workers = step.old + step.new
        assert fits(step)
        assert workers["decode"] > 0
        assert workers.total() >= goal.total() - (spare == 0)


def room_on_this_host(monkeypatch, resources, device, free_bytes):
    """Return the room beside a running 1P1D, whose workers take 100 bytes each."""
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": resources}])
    monkeypatch.setattr("ray.cluster_resources", lambda: resources)
    monkeypatch.setattr("splitflash.cluster.room._free_bytes", lambda: free_bytes)
    monkeypatch.setattr("splitflash.cluster.room._resident_bytes", lambda pid: 100)
    running = Replicas(prefill=1, decode=1)
    workers = [SimpleNamespace(role=role, rank_pids=[0]) for role in running]
    pool = SimpleNamespace(placement=Placement(load_config(), device), addresses=lambda: workers)
    return Room(pool, pool, running)


@pytest.mark.parametrize(
    ("num_gpus", "free_bytes", "num_spare"),
    [(0, 99, 0), (0, 100, 1), (0, 200, 2), (1, 999, 0), (2, 999, 0), (3, 0, 1), (4, 0, 2)],
)
def test_spare_room_is_a_free_gpu_or_on_a_cpu_free_memory(
    monkeypatch, num_gpus, free_bytes, num_spare
):
    device = "cuda" if num_gpus else "cpu"
    room = room_on_this_host(monkeypatch, {"CPU": 8, "GPU": num_gpus}, device, free_bytes)
    steps = plan(1, 1, room.fits)
    assert max((step.old + step.new).total() for step in steps) == 2 + num_spare


@pytest.mark.parametrize(("limit", "free_bytes"), [("max", 500), ("300", 180), ("9000", 500)])
def test_a_containers_limit_bounds_the_free_memory(monkeypatch, tmp_path, limit, free_bytes):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 100\nfile 170\nshmem 20\n")
    monkeypatch.setattr("splitflash.cluster.room._CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500))
    assert _free_bytes() == free_bytes
