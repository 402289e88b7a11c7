"""A timed read over real NIXL tells TCP from other transports, and a GPU gets UCX's defaults."""

import os
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from splitflash.bench import checkup
from splitflash.errors import SetupError
from splitflash.messages import PeerMetadata, Probe, ProbeResult
from splitflash.transfer import nixl_agent
from splitflash.transfer.nixl_agent import NixlTransport
from splitflash.transfer.staging import StagedTransport
from splitflash.transfer.timed_read import TimedRead
from splitflash.transfer.transport import PageRead, RankCaches
from splitflash.transfer.ucx import users_ucx_settings
from tests.support.rig import Rig

PAGE_BYTES = 1 << 20


@pytest.fixture(autouse=True)
def only_loopback():
    others = {name: value for name, value in os.environ.items() if "UCX" not in name}
    with patch.dict(os.environ, others | {"UCX_NET_DEVICES": "lo"}, clear=True):
        yield


def caches_of(value):
    return RankCaches({"target": torch.full((3, 1, PAGE_BYTES), value, dtype=torch.uint8)})


def finish(read):
    while not read.done():
        time.sleep(0.001)


def timed_read(open_reader):
    """Return the rate of a read that takes two seconds by its clock, and the reader's pages."""
    source = NixlTransport("source", caches_of(7))
    caches = caches_of(0)
    peer = PeerMetadata("source", "source", 0, {}, source.agents)
    reader = open_reader(caches)
    read = TimedRead(reader, peer, ["target"], 0, clock=iter([1.0, 3.0]).__next__)
    finish(read)
    return read.rate, [page.unique().tolist() for page in caches.tensors["target"]]


@pytest.mark.parametrize("is_over_tcp", [False, True])
def test_tcp_is_told_apart_and_is_no_fault_for_host_memory(is_over_tcp):
    if is_over_tcp:
        os.environ["UCX_TLS"] = "tcp"
    rate, pages = timed_read(partial(NixlTransport, "reader"))
    assert rate.is_over_tcp == is_over_tcp
    assert rate.gib_per_s == 16 / 1024 / 2
    assert not rate.remedy
    assert pages == [[7], [0], [0]]


def test_a_gpus_pages_over_tcp_get_a_remedy_that_names_the_users_setting():
    os.environ["UCX_TLS"] = "tcp"
    # Only a GPU's pages are ever staged.
    rate, _ = timed_read(partial(StagedTransport, open_inner=partial(NixlTransport, "reader")))
    assert "UCX_TLS=tcp" in rate.remedy
    assert "--topology aggregated" in rate.remedy


def test_a_decode_worker_times_its_scratch_pages_and_polls_them_closely(tiny):
    rig = Rig(tiny.settings)
    rig.decode.receive("router", Probe(rig.prefill.peer_metadata(), 10, is_timed=True))
    rig.tick(reads=False)
    assert rig.decode.max_sleep_s() <= 0.001
    (read,) = rig.pending_reads
    num_bytes = 0
    for group, remote_ids, local_ids in read.page_reads:
        assert set(remote_ids) == set(local_ids) == {0}
        num_bytes += read.local_caches[group][local_ids].nbytes

    rig.now += 4
    rig.until(lambda: any(isinstance(message, ProbeResult) for message in rig.sent))
    (result,) = [message for message in rig.sent if isinstance(message, ProbeResult)]
    assert result.rate.gib_per_s == pytest.approx(num_bytes / 2**30 / 4, rel=0.05)


def test_only_a_gpu_gets_the_defaults_for_cuda_ipc_and_the_user_overrules_them(monkeypatch):
    NixlTransport("host", caches_of(0))
    assert not any("CUDA_IPC" in name for name in os.environ)

    describe = nixl_agent._describe_region
    monkeypatch.setattr(nixl_agent, "_describe_region", lambda *a: replace(describe(*a), gpu=0))
    for users_value, expected in [(None, "n"), ("y", "y")]:
        with patch.dict(os.environ, {"UCX_CUDA_IPC_CACHE": users_value} if users_value else {}):
            with pytest.raises(SetupError, match="cannot register GPU memory"):
                NixlTransport("gpu", caches_of(0))
            assert os.environ["UCX_CUDA_IPC_CACHE"] == expected
            assert os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"
            assert users_ucx_settings().get("UCX_CUDA_IPC_CACHE") == users_value


@pytest.mark.parametrize("is_reading", [False, True])
def test_nixl_unloads_a_lost_peer_once_no_read_is_open(is_reading):
    """Only that ends UCX's mapping of the peer's pool, whose room its replacement needs."""
    os.environ["UCX_TLS"] = "tcp"  # a read then lasts beyond its start
    source = NixlTransport("source", caches_of(7))
    peer = PeerMetadata("source", "source", 0, {}, source.agents)
    reader = NixlTransport("reader", caches_of(0))

    def is_loaded():
        no_pages = nixl_agent.nixl.nixlXferDList(nixl_agent.nixl.DRAM_SEG)
        return reader._agent.checkRemoteMD("source", no_pages) == nixl_agent.nixl.NIXL_SUCCESS

    read = reader.read(peer, [PageRead("target", [1] * 16, [1] * 16)])
    if not is_reading:
        finish(read)
    assert is_loaded()
    reader.remove_peer(peer)
    is_open = not read.done()
    assert is_loaded() == is_open
    finish(read)
    assert not is_loaded()


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ({}, "GPU memory"),
        ({"over_tcp": True}, "use --topology aggregated."),
        ({"staged": True}, "UCX_NET_DEVICES=lo."),
    ],
)
def test_doctor_warns_of_gpu_memory_on_a_slow_route(monkeypatch, fault, ending):
    runs = {"cuda": {"gib_per_s": 2.5, "over_tcp": False, "staged": False} | fault}
    monkeypatch.setattr("splitflash.bench.transfer.measure_rate", runs.__getitem__)
    monkeypatch.setattr("ray.available_resources", lambda: {"GPU": 1})
    finding = checkup._check_gpu_transfer_rate()
    assert finding.grade == ("warn" if fault else "ok")
    assert finding.detail.startswith("2.5 GiB/s")
    assert finding.detail.endswith(ending)
