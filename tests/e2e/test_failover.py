"""2P2D, with workers that die, freeze, come and go."""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import chaos
from tests.support.checkpoints import edited_copy
from tests.support.rig import random_prompt
from tests.support.server import COMMAND, Server, eventually, gone, ids, refusal, streamed_ids

ENDLESS = {"ignore_eos": True}
PORTS = range(21400, 21500)


@pytest.fixture(scope="module")
def running(tiny):
    settings = {
        "cluster.stall_timeout_s": 4,
        "cluster.port_range": f"{PORTS[0]}-{PORTS[-1]}",
        "router.local_prefill_below": 8,
        "scheduler.prefill_chunk": 32,
        "prefill.threads": 1,
        "decode.threads": 1,
    }
    with Server(tiny.settings | settings, "--topology=2P2D") as server:
        yield server


@pytest.fixture
def cluster(running, tiny):
    yield running
    running.assert_clean(fallbacks=None, timeout_s=15)
    assert ids(running.generate(random_prompt(30), 9, **ENDLESS)) == tiny.ref(random_prompt(30), 9)


def failovers(server):
    return float(
        re.search(r"^splitflash:failovers_total.* (\S+)$", server.http.get("/metrics").text, re.M)[
            1
        ]
    )


def test_ports_and_routes(cluster):
    for worker in cluster.workers():
        ports = [
            c.laddr.port
            for c in psutil.Process(worker["pid"]).net_connections()
            if c.status == "LISTEN"
        ]
        assert sum(port in PORTS for port in ports) == len(ports) - 1  # that one is Ray's
    routes = [
        cluster.generate(random_prompt(n), 3, **ENDLESS)["meta_info"]["route"] for n in (7, 8)
    ]
    assert routes == ["local", "disaggregated"]


def test_d2_a_stream_moves_with_its_penalties_stops_and_grammar(cluster):
    options = {
        "temperature": 1,
        "seed": 3,
        "frequency_penalty": 0.5,
        "regex": r"([a-z]{5,9}, ){50}END",
    }
    options |= {"stop": ", END", "logprobs": 1}
    (expected,) = cluster.generate(random_prompt(20), 600, **options)["choices"]
    stream, before = cluster.stream(random_prompt(20), 600, **options), failovers(cluster)
    chunks = [next(stream) for _ in range(5)]
    (busy,) = [worker for worker in cluster.workers("decode") if worker["running"]]
    os.kill(busy["pid"], signal.SIGKILL)
    times = [time.monotonic()]
    for chunk in stream:
        chunks.append(chunk)
        times.append(time.monotonic())
    print(f"the longest pause was {max(b - a for a, b in itertools.pairwise(times)):.2f} s")
    assert streamed_ids(chunks) == expected["token_ids"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]
    assert (chunks[-1]["choices"][0]["stop_reason"], failovers(cluster)) == (", END", before + 1)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("count", "faults"), [(100, 5), pytest.param(1000, 30, marks=pytest.mark.slow)]
)
def test_d2_chaos(cluster, count, faults):
    cluster.settle(2, 2)
    requests, processes, resident = list(chaos.traffic(count)), set(), []
    with ThreadPoolExecutor(12) as pool:
        undisturbed = list(pool.map(lambda request: chaos.answers(cluster, request), requests))
    before, launcher = failovers(cluster), psutil.Process(cluster.process.pid)

    def watch():
        resident.append(launcher.memory_info().rss / 2**20)
        for worker in cluster.workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.add(psutil.Process(worker["pid"]))

    watch()
    sizes = [process.memory_info().rss / 2**20 for process in processes]
    stayed = chaos.run(cluster, requests, faults, watch)
    assert stayed == {index: undisturbed[index] for index in stayed}
    assert failovers(cluster) > before

    cluster.settle(2, 2)
    watch()
    live = {worker["pid"] for worker in cluster.workers()}
    eventually(lambda: all(gone(process) or process.pid in live for process in processes), 30)
    sizes_after = [psutil.Process(pid).memory_info().rss / 2**20 for pid in live]
    print(f"{len(stayed)} answers equal, {failovers(cluster) - before:.0f} moved")
    print(
        f"MiB: router {resident[0]:.0f} to {resident[-1]:.0f}, "
        f"largest worker {max(sizes):.0f} to {max(sizes_after):.0f}"
    )
    assert max(resident) < resident[0] + 40
    assert max(sizes_after) < max(sizes) + 40


def test_scale(cluster):
    def scale(*arguments):
        command = [*COMMAND, "scale", f"--url={cluster.url}", *arguments]
        return subprocess.check_output(command, text=True)

    assert "runs 0P1D" in scale("--prefill=0", "--decode=1")
    assert [worker["role"] for worker in cluster.workers()] == ["decode"]
    assert cluster.generate(random_prompt(40), 3, **ENDLESS)["meta_info"]["route"] == "local"
    assert "no room for" in refusal("scale", "1P1000D", f"--url={cluster.url}")
    for header in ({"X-Forwarded-For": "192.0.2.1"}, {"Origin": "https://example.com"}):
        assert cluster.http.post("/scale", json={"decode": 2}, headers=header).status_code == 403
    assert "runs 1P1D" in scale("1P1D")
    assert (
        cluster.generate(random_prompt(41), 3, **ENDLESS)["meta_info"]["route"] == "disaggregated"
    )


@contextlib.contextmanager
def step_thread_frozen(pid):
    """The process goes on answering. Its step thread is the busiest but the main one."""
    threads = [thread for thread in psutil.Process(pid).threads() if thread.id != pid]
    thread = max(threads, key=lambda thread: thread.user_time).id
    libc, seize, interrupt, any_thread = ctypes.CDLL(None), 0x4206, 0x4207, 0x40000000
    if libc.ptrace(seize, thread, None, None) or libc.ptrace(interrupt, thread, None, None):
        pytest.skip("ptrace is not allowed here")
    os.waitpid(thread, any_thread)
    yield
    os.waitpid(thread, any_thread)  # a traced thread stays until its tracer has seen it end


@contextlib.contextmanager
def process_frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    yield


@pytest.mark.parametrize(
    ("freeze", "cause"),
    [(process_frozen, "it has been silent"), (step_thread_frozen, "a step has taken")],
)
def test_d3_the_only_decode_worker_stalls(cluster, tiny, freeze, cause):
    cluster.settle(1, 1)
    (worker,), prompt = cluster.workers("decode"), random_prompt(25)
    process = psutil.Process(worker["pid"])
    with ThreadPoolExecutor(100) as pool:
        load = [pool.submit(cluster.generate, prompt, 100, **ENDLESS) for _ in range(100)]
        while not all(reply.done() for reply in load):
            assert cluster.http.get("/health").status_code == 200, "saturation is no stall"
            time.sleep(0.05)
        cluster.assert_clean(fallbacks=None)
        with freeze(worker["pid"]):
            reply = pool.submit(cluster.generate, prompt, 100, **ENDLESS)
            eventually(lambda: cluster.http.get("/health").status_code == 503, 20)
            assert cluster.http.get("/live").status_code == 200
            assert ids(reply.result()) == tiny.ref(prompt, 100)
    assert f"{worker['name']} is lost: {cause}" in cluster.log
    eventually(lambda: gone(process), 30)


def test_a_server_that_cannot_replace_its_worker_says_so_and_exits(tiny, tmp_path):
    model = edited_copy(tiny.model, tmp_path)
    settings = {"model": model, "prefill.replicas": 0, "cluster.failover_timeout_s": 1}
    with Server(tiny.settings | settings) as server:
        (tmp_path / "model.safetensors").unlink()
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert server.post("a").status_code == 503
        assert server.process.wait(30) == 1


def test_d6_a_second_server_with_a_long_tmpdir_leaves_no_orphans(cluster, tiny, tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    with Server(tiny.settings, env={"TMPDIR": str(folder)}) as second:
        assert ids(second.generate(random_prompt(30), 9, **ENDLESS)) == tiny.ref(
            random_prompt(30), 9
        )
        family = second.family()
        second.stop(signal.SIGKILL)
        eventually(lambda: all(map(gone, family)), 15)
