"""Three hosts, in network namespaces of our own that have no way out."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.ray_start import CONTAINED, ray_node
from tests.support.rig import Rig, random_prompt
from tests.support.server import Server, eventually, flags, ids, refusal, trace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and `ip`"),
]

HOSTS = {"head": "10.77.0.1", "prefill": "10.77.0.2", "decode": "10.77.0.3"}
# Over one kernel, UCX would find shared memory, and no partition could reach it.
ENV = CONTAINED | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "no_proxy": ",".join(["127.0.0.1", "localhost", *HOSTS.values()]),
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "eth0",
}


def ip(namespace, command):
    subprocess.check_call(["ip", "-n", namespace, *command.split()])


@pytest.fixture
def spaces():
    names = {name: f"sf-{uuid.uuid4().hex[:8]}-{name}" for name in ("switch", *HOSTS)}
    with contextlib.ExitStack() as stack:
        for namespace in names.values():
            subprocess.check_call(["ip", "netns", "add", namespace])
            stack.callback(subprocess.call, ["ip", "netns", "delete", namespace])
        ip(names["switch"], "link add br0 up type bridge")
        for host, address in HOSTS.items():
            ip(
                names["switch"],
                f"link add {host} up master br0 type veth peer name eth0 netns {names[host]}",
            )
            for command in (
                f"addr add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(names[host], command)
        yield names


def partition(spaces, state):
    """Two isolated ports of a bridge lose each other's packets, and both still reach the head."""
    for host in ("prefill", "decode"):
        ip(spaces["switch"], f"link set {host} type bridge_slave isolated {state}")


def enter(namespace):
    """For this thread, and the sockets and processes that it makes."""
    with Path(f"/run/netns/{namespace}").open() as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def on_three_hosts(spaces, tiny, stack):
    enter(spaces["head"])
    address, folder = (
        f"{HOSTS['head']}:6379",
        stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")),
    )
    for host, own in HOSTS.items():
        arguments = [f"--address={address}", f'--resources={{"{host}": 1}}']
        if host == "head":
            arguments = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        prefix = ["ip", "netns", "exec", spaces[host]]
        stack.enter_context(
            ray_node(*arguments, f"--node-ip-address={own}", prefix=prefix, env=ENV)
        )

    settings = tiny.settings | {"speculative.adaptive": False, "transfer.timeout_s": 3}
    settings |= {f"{role}.resources": {role: 1} for role in ("prefill", "decode")}
    joined = settings | {"cluster.ray_address": address}
    too_many = joined | {"decode.replicas": 2, "cluster.placement_timeout_s": 2}
    assert "no room for 1 decode" in refusal("serve", "--port=0", *flags(too_many), env=ENV)

    server, one_machine = stack.enter_context(Server(joined, env=ENV)), Rig(settings)
    for worker in server.workers():
        assert Path(f"/proc/{worker['pid']}/ns/net").samefile(
            f"/run/netns/{spaces[worker['role']]}"
        )

    def route_of(prompt):
        reply, expected = (
            server.generate(prompt, 40, ignore_eos=True),
            one_machine.generate(prompt, 40),
        )
        assert (ids(reply), trace(reply)) == (expected.tokens, expected.trace)
        return reply["meta_info"]["route"]

    assert {route_of(random_prompt(length)) for length in (1, 16, 50, 300)} == {"disaggregated"}
    server.assert_clean()

    partition(spaces, "on")
    assert [route_of(random_prompt(60, seed)) for seed in range(3)] == ["local"] * 3
    partition(spaces, "off")
    eventually(lambda: not server.workers("decode")[0]["unreachable"], 60)
    assert [route_of(random_prompt(70, seed)) for seed in range(3)] == ["disaggregated"] * 3
    server.assert_clean(fallbacks=1)


def test_three_hosts_equal_one_machine_and_outlast_a_partition(spaces, tiny):
    def scenario():
        with contextlib.ExitStack() as stack:
            on_three_hosts(spaces, tiny, stack)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(scenario).result()
