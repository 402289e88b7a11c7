"""A 2P2D server keeps its answers exact while workers die, freeze, are added and are drained."""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers import AutoTokenizer

from tests.support import chaos
from tests.support.checkpoints import MAX_LENGTH, edited_copy
from tests.support.neighbours import NEIGHBOURS, Target, find_lone_byte_token_id
from tests.support.rig import random_prompt
from tests.support.server import COMMAND, Server, eventually, gone, ids, refusal, streamed_ids
from tests.support.tiers import on_disk
from tests.support.updates import ADMIN_KEY, with_a_wrong_shape, with_nan

PORTS = range(21400, 21500)  # below the ports that the kernel gives to other tests' sockets
LOCAL_PREFILL_BELOW = 8
MAX_WORKER_GROWTH_MIB = 40
MAX_ROUTER_GROWTH_MIB = 95  # 100 MB
SETTINGS = {
    "cluster.stall_timeout_s": 4,
    "router.local_prefill_below": LOCAL_PREFILL_BELOW,
    "scheduler.prefill_chunk": 32,
    "prefill.threads": 1,
    "decode.threads": 1,
}
LIGHT_NEIGHBOURS = ["long_prompt", "invalid_text"]

PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207
WAIT_FOR_ANY_THREAD = 0x40000000  # __WALL


@pytest.fixture(scope="module")
def failover_server(tiny):
    settings = SETTINGS | {"cluster.port_range": f"{PORTS[0]}-{PORTS[-1]}"}
    with Server(tiny.settings | settings, "--topology=2P2D") as server:
        yield server


@pytest.fixture
def cluster(failover_server, tiny):
    """Give the module's server, and check afterwards that it holds nothing and still serves."""
    yield failover_server
    failover_server.assert_clean(fallbacks=None, timeout_s=15)
    assert_serves(failover_server, tiny)


def assert_serves(server, tiny):
    prompt = random_prompt(30)
    assert ids(server.generate(prompt, 9, ignore_eos=True)) == tiny.ref(prompt, 9)


def num_failovers(server):
    return server.metrics()["splitflash:failovers_total"]


def route_of(server, prompt_len):
    return server.generate(random_prompt(prompt_len), 3, ignore_eos=True)["meta_info"]["route"]


def assert_was_probed_before_it_was_ready(server, role):
    (name,) = [worker["name"] for worker in server.workers(role)]
    log_until_ready, _, _ = server.log.partition(f"{name} is ready")
    assert f"{name} has passed 1 of 1 test reads" in log_until_ready


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def test_workers_listen_in_the_port_range(cluster):
    for worker in cluster.workers():
        connections = psutil.Process(worker["pid"]).net_connections()
        listening = [each.laddr.port for each in connections if each.status == "LISTEN"]
        outside = [port for port in listening if port not in PORTS]
        assert len(outside) == 1  # that one is Ray's
        assert len(listening) > 1


def test_only_a_short_prompt_is_computed_by_decode(cluster):
    assert route_of(cluster, LOCAL_PREFILL_BELOW - 1) == "local"
    assert route_of(cluster, LOCAL_PREFILL_BELOW) == "disaggregated"


def test_a_stream_moves_to_another_worker_with_its_penalties_stops_and_grammar(cluster):
    prompt = random_prompt(20)
    options = {
        "temperature": 1,
        "seed": 3,
        "frequency_penalty": 0.5,
        "regex": r"([a-z]{5,9}, ){50}END",
        "stop": ", END",
        "logprobs": 1,
    }
    (expected,) = cluster.generate(prompt, 600, **options)["choices"]
    failovers_before = num_failovers(cluster)

    stream = cluster.stream(prompt, 600, **options)
    chunks = [next(stream) for _ in range(5)]
    (busy_worker,) = [worker for worker in cluster.workers("decode") if worker["running"]]
    os.kill(busy_worker["pid"], signal.SIGKILL)
    arrival_times = [time.monotonic()]
    for chunk in stream:
        chunks.append(chunk)
        arrival_times.append(time.monotonic())
    pauses_s = [later - earlier for earlier, later in itertools.pairwise(arrival_times)]
    print(f"the longest pause was {max(pauses_s):.2f} s")

    assert streamed_ids(chunks) == expected["token_ids"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]
    assert chunks[-1]["choices"][0]["stop_reason"] == ", END"
    assert num_failovers(cluster) == failovers_before + 1


@pytest.mark.timeout(1800)
def test_a_few_faults_change_no_answer_and_leak_nothing(cluster, tiny):
    saboteur = chaos.Saboteur(cluster)
    assert_survives_chaos(cluster, tiny, saboteur, 100, chaos.QUICK_FAULTS, LIGHT_NEIGHBOURS)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_chaos_with_updates_and_a_damaged_disk_tier_changes_no_answer(tiny, tmp_path):
    tier_folder = tmp_path / "tier"
    # No drafter, page size or folder changes a seeded answer, so each has one right text.
    copy = edited_copy(tiny.model, tmp_path / "copy")
    updates = {
        "update": [
            {"model": copy, "scheduler.max_running": 32},
            {"speculative.model": "ngram"},
            {"speculative.model": tiny.draft, "kv_cache.page_size": 32},
            {"model": tiny.model, "kv_cache.page_size": 16},
        ],
        "broken update": [
            {"model": with_a_wrong_shape(tiny.model, tmp_path / "shape")},
            {"model": with_nan(tiny.model, tmp_path / "nan")},
        ],
    }
    settings = tiny.settings | SETTINGS | on_disk(tier_folder) | {"admin_key": ADMIN_KEY}
    with Server(settings, "--topology=2P2D") as server:
        server.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        saboteur = chaos.Saboteur(server, tier_folder, updates)
        faults = chaos.ALL_FAULTS * 5
        tiers = assert_survives_chaos(server, tiny, saboteur, 1000, faults, list(NEIGHBOURS))
        server.assert_clean(fallbacks=None, timeout_s=15)
        assert_serves(server, tiny)

        outcomes = Counter((fault, each["state"]) for fault, each in saboteur.update_results)
        assert outcomes == {("update", "succeeded"): 5, ("broken update", "failed"): 5}
        totals = {key: sum(each[key] for each in tiers) for key in ("hit_tokens", "damaged_pages")}
        print(f"{saboteur.num_damaged_files} files were damaged, and the workers report {totals}")
        assert min(totals.values()) > 0


def assert_survives_chaos(cluster, tiny, saboteur, num_requests, faults, neighbours):
    """Assert that no answer changes and nothing leaks. Return each worker's last tier status."""
    cluster.settle(prefill=2, decode=2)
    requests = chaos.make_requests(num_requests)
    with ThreadPoolExecutor(chaos.NUM_CLIENTS) as pool:
        expected = list(pool.map(lambda request: chaos.stream_choices(cluster, request), requests))
    failovers_before = num_failovers(cluster)
    worker_mib_before = max(resident_mib(worker["pid"]) for worker in cluster.workers())
    router_mib_before = resident_mib(cluster.process.pid)
    log_start = len(cluster.log)
    workers_seen = set()
    tiers_by_worker = {}

    def record_processes():
        for worker in cluster.workers():
            tiers_by_worker[worker["name"]] = worker["tiers"]
            with contextlib.suppress(psutil.NoSuchProcess):
                workers_seen.add(psutil.Process(worker["pid"]))

    record_processes()
    lone_byte_token_id = find_lone_byte_token_id(AutoTokenizer.from_pretrained(tiny.model))
    target = Target(cluster.http.base_url.port, MAX_LENGTH, lone_byte_token_id, patience_s=10)
    with chaos.neighbours_visiting(target, neighbours) as statuses:
        answers = chaos.run_with_faults(cluster, requests, saboteur, faults, record_processes)
    print(f"the neighbours got {statuses}")
    assert not [name for name in neighbours if 500 in statuses[name]]
    lost = set(re.findall(r"(\S+) is lost", cluster.log[log_start:]))
    assert lost, "the log no longer says which workers are lost"
    assert lost <= saboteur.victims
    assert answers == [(index, expected[index]) for index, _ in answers]
    num_moved = num_failovers(cluster) - failovers_before
    assert num_moved > 0
    print(f"{len(answers)} answers equal, {num_moved:.0f} moved")

    cluster.settle(prefill=2, decode=2)
    record_processes()
    serving_pids = {worker["pid"] for worker in cluster.workers()}
    replaced = [process for process in workers_seen if process.pid not in serving_pids]
    eventually(lambda: all(map(gone, replaced)), 30)

    worker_mib_after = max(map(resident_mib, serving_pids))
    assert worker_mib_after < worker_mib_before + MAX_WORKER_GROWTH_MIB
    router_pid = cluster.process.pid
    eventually(lambda: resident_mib(router_pid) < router_mib_before + MAX_ROUTER_GROWTH_MIB)
    print(
        f"MiB: router {router_mib_before:.0f} to {resident_mib(router_pid):.0f}, "
        f"largest worker {worker_mib_before:.0f} to {worker_mib_after:.0f}"
    )
    return list(tiers_by_worker.values())


def test_the_scale_command_drains_and_adds_workers(cluster):
    def scale(*arguments):
        command = [*COMMAND, "scale", f"--url={cluster.url}", *arguments]
        return subprocess.check_output(command, text=True)

    assert "runs 0P1D" in scale("--prefill=0", "--decode=1")
    assert [worker["role"] for worker in cluster.workers()] == ["decode"]
    assert route_of(cluster, 40) == "local"
    assert "no room for" in refusal("scale", "1P1000D", f"--url={cluster.url}")
    assert "runs 1P1D" in scale("1P1D")
    assert route_of(cluster, 41) == "disaggregated"
    assert_was_probed_before_it_was_ready(cluster, "prefill")


def test_without_a_key_a_proxy_or_a_browser_cannot_scale(cluster):
    for header in ({"X-Forwarded-For": "192.0.2.1"}, {"Origin": "https://example.com"}):
        assert cluster.http.post("/scale", json={"decode": 2}, headers=header).status_code == 403


@contextlib.contextmanager
def step_thread_frozen(pid):
    """Stop only a worker's step thread, so that its process goes on answering."""
    # Apart from the main thread, the step thread has used the most CPU time.
    threads = [thread for thread in psutil.Process(pid).threads() if thread.id != pid]
    thread_id = max(threads, key=lambda thread: thread.user_time).id
    libc = ctypes.CDLL(None)
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        if libc.ptrace(request, thread_id, None, None) != 0:
            pytest.skip("ptrace is not allowed here")
    os.waitpid(thread_id, WAIT_FOR_ANY_THREAD)
    yield
    os.waitpid(thread_id, WAIT_FOR_ANY_THREAD)  # a traced thread stays until its tracer reaps it


@contextlib.contextmanager
def process_frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    yield


@pytest.mark.parametrize(
    ("freeze", "cause"),
    [(process_frozen, "it has been silent"), (step_thread_frozen, "a step has taken")],
    ids=["process", "step_thread"],
)
def test_the_only_decode_worker_is_replaced_if_frozen_but_not_if_busy(cluster, tiny, freeze, cause):
    cluster.settle(prefill=1, decode=1)
    (worker,) = cluster.workers("decode")
    process = psutil.Process(worker["pid"])
    prompt = random_prompt(25)
    with ThreadPoolExecutor(100) as pool:
        load = [pool.submit(cluster.generate, prompt, 100, ignore_eos=True) for _ in range(100)]
        while not all(reply.done() for reply in load):
            assert cluster.http.get("/health").status_code == 200, "saturation is no stall"
            time.sleep(0.05)
        cluster.assert_clean(fallbacks=None)

        with freeze(worker["pid"]):
            reply = pool.submit(cluster.generate, prompt, 100, ignore_eos=True)
            eventually(lambda: cluster.http.get("/health").status_code == 503, 20)
            assert cluster.http.get("/live").status_code == 200
            assert ids(reply.result()) == tiny.ref(prompt, 100)
    assert f"{worker['name']} is lost: {cause}" in cluster.log
    eventually(lambda: gone(process), 30)
    assert_was_probed_before_it_was_ready(cluster, "decode")


def test_a_server_that_cannot_replace_its_worker_answers_503_and_exits(tiny, tmp_path):
    model = edited_copy(tiny.model, tmp_path)
    settings = {"model": model, "prefill.replicas": 0, "cluster.failover_timeout_s": 1}
    with Server(tiny.settings | settings) as server:
        (tmp_path / "model.safetensors").unlink()
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert server.post("a").status_code == 503
        assert server.process.wait(30) == 1


@pytest.mark.usefixtures("cluster")
def test_a_second_server_with_a_long_tmpdir_leaves_no_orphans_when_killed(tiny, tmp_path):
    long_tmpdir = tmp_path / ("long" * 40)
    long_tmpdir.mkdir()
    with Server(tiny.settings, env={"TMPDIR": str(long_tmpdir)}) as second_server:
        assert_serves(second_server, tiny)
        processes = second_server.family()
        second_server.stop(signal.SIGKILL)
        eventually(lambda: all(map(gone, processes)), 15)


def test_a_server_whose_raylet_dies_says_so_and_exits(failover_server):
    """This test ends the module's server, so it has to stay the last."""
    server = failover_server
    processes = server.family()
    stream = server.stream(random_prompt(20), 600, n=64, ignore_eos=True)
    next(stream)
    (raylet,) = [each for each in processes if not gone(each) and each.name() == "raylet"]
    raylet.kill()
    assert "error" in list(stream)[-1]
    assert server.process.wait(30) == 1  # far less than cluster.failover_timeout_s
    assert "raylet on this host has died" in server.log
    eventually(lambda: all(map(gone, processes)), 15)
