"""Makes a network of test hosts, which are network namespaces with no route to anything else."""

import contextlib
import ctypes
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def ip(namespace, command):
    """Run an `ip` command in a namespace, and return what it prints."""
    return subprocess.check_output(["ip", "-n", namespace, *command.split()], text=True)


@contextlib.contextmanager
def closed_network(addresses):
    """Connect hosts to one switch. `addresses` has the address of each by name, all in one /24.

    This gives the namespace of each host by name, and that of the switch as "switch".
    """
    names = {name: f"sf-{uuid.uuid4().hex[:8]}-{name}" for name in ("switch", *addresses)}
    with contextlib.ExitStack() as stack:
        for namespace in names.values():
            subprocess.check_call(["ip", "netns", "add", namespace])
            stack.callback(subprocess.call, ["ip", "netns", "delete", namespace])
        ip(names["switch"], "link add br0 up type bridge")
        for host, address in addresses.items():
            peer = f"peer name eth0 netns {names[host]}"
            ip(names["switch"], f"link add {host} up master br0 type veth {peer}")
            ip(names[host], f"addr add {address}/24 dev eth0")
            ip(names[host], "link set eth0 up")
            ip(names[host], "link set lo up")
        yield names


def call_in_namespace(namespace, work):
    """Call `work` in a network namespace. Its new sockets and processes are then there too."""

    def enter_and_work():
        with Path(f"/run/netns/{namespace}").open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        return work()

    # A thread of its own enters the namespace, so that later tests stay outside it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_work).result()
