"""Ranks check their collectives as they join. These are real gloo ranks, each on a thread."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from splitflash.errors import SetupError
from splitflash.models.tensor_parallel import TensorParallelGroup
from splitflash.worker import collectives
from splitflash.worker.collectives import join_ranks
from tests.support.rig import Rig


def errors_of_ranks(tmp_path, world_size):
    with ThreadPoolExecutor(world_size) as pool:
        store_path = str(tmp_path / "store")
        ranks = [
            pool.submit(join_ranks, rank, world_size, store_path, "cpu", 30)
            for rank in range(world_size)
        ]
    return [rank.exception() for rank in ranks]


def test_sound_ranks_pass(tmp_path):
    assert errors_of_ranks(tmp_path, 3) == [None] * 3


def test_a_worker_is_refused_if_only_its_large_gathers_are_out_of_order(tiny, monkeypatch):
    gather = TensorParallelGroup.all_gather

    def gather_by_gpu(group, x):
        parts = gather(group, x)
        return parts[::-1] if x.numel() > 100 else parts

    monkeypatch.setattr(TensorParallelGroup, "all_gather", gather_by_gpu)
    with pytest.raises(SetupError, match=r"in the order \[1, 0\]\. Set NCCL_NVLS_ENABLE=0"):
        Rig(tiny.settings | {"prefill.replicas": 0, "decode.tensor_parallel": 2})


def test_a_wrong_sum_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorParallelGroup, "all_reduce", lambda _, x: x)
    first, second = errors_of_ranks(tmp_path, 2)
    assert "gave 1 for 3" in str(first)
    assert "gave 2 for 3" in str(second)


def test_a_collective_that_fails_becomes_a_refusal(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("unhandled cuda error\nLast error:\nno peer access")

    monkeypatch.setattr(TensorParallelGroup, "all_gather", fail)
    for error in errors_of_ranks(tmp_path, 2):
        assert isinstance(error, SetupError)
        assert "(unhandled cuda error Last error: no peer access)" in str(error)


def test_nccl_gets_its_defaults_before_it_starts_unless_the_user_has_set_them(monkeypatch):
    monkeypatch.setattr(TensorParallelGroup, "join", lambda *_: dict(os.environ))
    monkeypatch.setattr(collectives, "check_collectives", lambda *_: None)
    with patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": "eth7"}, clear=True):
        seen = join_ranks(0, 2, "", "cuda", 1)
    assert seen == {"NCCL_SOCKET_IFNAME": "eth7", "NCCL_CUMEM_HOST_ENABLE": "0"}
