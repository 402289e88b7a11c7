"""A server runs on three hosts, which are network namespaces with no route to anything else."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.network import call_in_namespace, closed_network, ip
from tests.support.ray_start import LOOPBACK_ENV, ray_folder, ray_node
from tests.support.rig import Rig, random_prompt
from tests.support.server import Server, eventually, flags, ids, refusal, trace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and `ip`"),
]

HOSTS = {"head": "10.77.0.1", "prefill": "10.77.0.2", "decode": "10.77.0.3"}
ROOM = {"prefill": 2, "decode": 1}  # for this many workers
RAY_ADDRESS = f"{HOSTS['head']}:6379"
ENV = LOOPBACK_ENV | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "no_proxy": ",".join(["127.0.0.1", "localhost", *HOSTS.values()]),
    # The hosts share a kernel, so UCX would choose shared memory, which no partition affects.
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "eth0",
}


@pytest.fixture
def namespaces():
    with closed_network(HOSTS) as names:
        yield names


@contextlib.contextmanager
def prefill_and_decode_partitioned(namespaces):
    """Isolate two ports of the bridge. They lose each other's packets, but reach the head."""
    for host in ("prefill", "decode"):
        ip(namespaces["switch"], f"link set {host} type bridge_slave isolated on")
    yield
    for host in ("prefill", "decode"):
        ip(namespaces["switch"], f"link set {host} type bridge_slave isolated off")


def run_on_the_head(namespaces, work):
    """Call `work` on the head's host, while a Ray head runs there."""

    def on_the_head():
        with ray_folder() as folder:
            arguments = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
            with node_on(namespaces, "head", *arguments):
                work()

    call_in_namespace(namespaces["head"], on_the_head)


def node_on(namespaces, host, *arguments):
    on_host = ["ip", "netns", "exec", namespaces[host]]
    return ray_node(*arguments, f"--node-ip-address={HOSTS[host]}", prefix=on_host, env=ENV)


def worker_node(namespaces, role, *arguments):
    """Run a Ray node that offers a resource, named after its role."""
    resources = f'--resources={{"{role}": {ROOM[role]}}}'
    return node_on(namespaces, role, f"--address={RAY_ADDRESS}", resources, *arguments)


def assert_an_unreadable_worker_is_refused_and_stalls_nothing(server):
    """The decode worker would be lost as silent, if it waited for its connection to the new one."""
    names = [worker["name"] for worker in server.workers()]
    server.http.post("/scale", json={"prefill": 2}).raise_for_status()
    error = eventually(lambda: server.http.get("/scale").json()["error"], 120)
    server.http.post("/scale", json={"prefill": 1}).raise_for_status()
    assert "decode-0 cannot read from prefill-1" in error
    assert [worker["name"] for worker in server.workers()] == names


def check_three_hosts(namespaces, tiny):
    settings = tiny.settings | {
        "speculative.adaptive": False,
        "transfer.timeout_s": 5,
        "cluster.stall_timeout_s": 5,
        "prefill.resources": {"prefill": 1},
        "decode.resources": {"decode": 1},
    }
    on_cluster = settings | {"cluster.ray_address": RAY_ADDRESS}
    too_many = on_cluster | {"decode.replicas": 2, "cluster.placement_timeout_s": 2}
    assert "no room for 1 decode" in refusal("serve", "--port=0", *flags(too_many), env=ENV)

    one_machine = Rig(settings)
    with Server(on_cluster, env=ENV) as server:
        for worker in server.workers():
            its_namespace = Path(f"/proc/{worker['pid']}/ns/net")
            assert its_namespace.samefile(f"/run/netns/{namespaces[worker['role']]}")
        assert re.search(r"decode-0 reads from prefill-0 at [\d.]+ GiB/s, over TCP", server.log)

        def assert_exact(prompt, route):
            reply = server.generate(prompt, 40, ignore_eos=True)
            expected = one_machine.generate(prompt, 40)
            assert ids(reply) == expected.tokens
            assert trace(reply) == expected.trace
            assert reply["meta_info"]["route"] == route

        for length in (1, 16, 50, 300):
            assert_exact(random_prompt(length), route="disaggregated")
        server.assert_clean()

        # The first hand-off times out, and the router then avoids the pair.
        with prefill_and_decode_partitioned(namespaces):
            for seed in range(3):
                assert_exact(random_prompt(60, seed), route="local")
            assert_an_unreadable_worker_is_refused_and_stalls_nothing(server)

        eventually(lambda: not server.workers("decode")[0]["unreachable"], 90)
        for seed in range(3):
            assert_exact(random_prompt(70, seed), route="disaggregated")
        server.assert_clean(fallbacks=1, timeout_s=30)


def test_three_hosts_equal_one_machine_and_outlast_a_partition(namespaces, tiny):
    def check():
        with worker_node(namespaces, "prefill"), worker_node(namespaces, "decode"):
            check_three_hosts(namespaces, tiny)

    run_on_the_head(namespaces, check)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers' refusal shows their device")
def test_auto_takes_the_gpus_of_a_node_that_joins_after_the_router(namespaces, tiny):
    """The node's GPUs are only declared to Ray."""
    settings = tiny.settings | {
        "device": "auto",
        "cluster.ray_address": RAY_ADDRESS,
        "cluster.placement_timeout_s": 300,
        "prefill.replicas": 0,
        "decode.tensor_parallel": 2,
        "decode.resources": {"decode": 1},
    }

    def check():
        with contextlib.ExitStack() as stack:
            server = stack.push(Server(settings, env=ENV))
            eventually(lambda: "Waiting for nodes" in server.log, 180)
            stack.enter_context(worker_node(namespaces, "decode", "--num-gpus=2"))
            assert server.process.wait(180) == 2
            assert "the device is cuda, but torch sees no GPU" in server.log

    run_on_the_head(namespaces, check)
