"""Runs test hosts that have sshd, no systemd and no route out, for Ray's cluster launcher.

`ray stop` ends every Ray process that it can see, and Ray's defaults call outside addresses. So
each host has network, PID and mount namespaces of its own, which are checked before it is used.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from splitflash.config.schema import DEFAULT_MODEL
from tests.support.network import closed_network, ip
from tests.support.server import eventually, gone

ROOT = Path(__file__).parents[2]
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
TOOLS = ("ip", "bwrap", "nsenter", "sshd", "ssh", "rsync", "ccache", "g++", "curl", "pgrep")
USER = "ubuntu"
UID = 4242
HOME = f"/home/{USER}"

# pip really installs these on each host, from local wheels. It finds all others on PYTHONPATH.
WHEELS = ("ray", "setuptools")
NOT_PREINSTALLED = (*WHEELS, "splitflash", "pip")


def has_tools():
    return os.geteuid() == 0 and all(shutil.which(tool, path=SYSTEM_PATH) for tool in TOOLS)


def _login_environment(addresses):
    """Return all that the hosts' login shells have beyond a bare machine's."""
    return {
        "PATH": f"/usr/lib/ccache:{sys.base_prefix}/bin:{SYSTEM_PATH}",
        "CCACHE_DIR": "/mnt/ccache",  # the hosts share it, so the kernels are compiled once
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": "/mnt/wheels",
        "PIP_COMPILE": "0",
        "PYTHONPATH": "/mnt/shared/packages",
        "HF_HUB_CACHE": "/mnt/models",
        "HF_HUB_OFFLINE": "1",
        # The hosts share a kernel, so UCX would take them for one machine.
        "UCX_TLS": "tcp",
        # Nothing listens on port 9, so Ray's calls to cloud metadata addresses end on the host.
        "http_proxy": "http://127.0.0.1:9",
        "https_proxy": "http://127.0.0.1:9",
        "no_proxy": ",".join(["127.0.0.1", "localhost", *addresses.values()]),
    }


class Host:
    """A running host. `home` and `tmp` are its folders, as this process reaches them."""

    def __init__(self, folder, init_pid):
        self.home = folder / "home"
        self.tmp = folder / "tmp"
        self.init = psutil.Process(init_pid)

    def run(self, command, timeout_s=60, check=True):
        """Run a command in a login shell of the host's user, and return its `CompletedProcess`."""
        enter = ["nsenter", f"--target={self.init.pid}", "--all", f"-S{UID}", f"-G{UID}"]
        result = subprocess.run(
            [*enter, "bash", "--login", "-c", f"cd && {command}"],
            env={"PATH": SYSTEM_PATH, "HOME": HOME, "USER": USER, "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def user_processes(self):
        """Return the command line of each live process of the host's user."""
        commands = []
        for process in self.init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.uids().real == UID and not gone(process):
                    commands.append(shlex.join(process.cmdline()))
        return commands

    def listening_ports(self):
        sockets = self.run("ss --no-header --listening --tcp --numeric").stdout.splitlines()
        return {int(line.split()[3].rpartition(":")[2]) for line in sockets}


@contextlib.contextmanager
def ssh_hosts(addresses, folder, cache):
    """Give a `Host` for each name in `addresses`. Each accepts the key `folder / "key"`.

    `cache` is a folder that keeps wheels and compiled objects from one run to the next.
    """
    mounts = _prepare_shared_files(addresses, folder, cache)
    with closed_network(addresses) as namespaces, contextlib.ExitStack() as stack:
        hosts = {}
        for name in addresses:
            hosts[name] = stack.enter_context(_host(name, namespaces[name], folder, mounts))
        _assert_isolated(hosts, addresses, namespaces["switch"])
        yield hosts


def _assert_isolated(hosts, addresses, switch):
    """Check the namespaces and the routing tables. This sends no packet."""
    for kind in ("net", "pid", "mnt"):
        pids = [os.getpid(), *(host.init.pid for host in hosts.values())]
        assert len({Path(f"/proc/{pid}/ns/{kind}").readlink() for pid in pids}) == len(pids)
    assert ip(switch, "-4 address") == ""
    assert len(ip(switch, "-oneline link show type veth").splitlines()) == len(hosts)
    for name, host in hosts.items():
        subnet = addresses[name].rpartition(".")[0] + ".0/24"
        routes = json.loads(host.run("ip -json -4 route").stdout)
        assert [route["dst"] for route in routes] == [subnet]
        assert host.run("ip -6 route show default").stdout == ""
        assert set(host.run("exec ps -e -o comm=").stdout.split()) == {"bwrap", "sshd", "ps"}
        assert host.run("find /tmp /run -type s").stdout == ""


def _prepare_shared_files(addresses, folder, cache):
    """Write what all hosts have, and return the arguments with which `bwrap` mounts it."""
    shared = folder / "shared"
    (shared / "packages").mkdir(parents=True)
    site_packages = Path(sysconfig.get_path("purelib"))
    for entry in site_packages.iterdir():
        if entry.name.partition("-")[0] not in NOT_PREINSTALLED:
            (shared / "packages" / entry.name).symlink_to(f"/mnt/site-packages/{entry.name}")

    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    download += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={cache / 'wheels'}"]
    subprocess.check_call([*download, *WHEELS])
    (cache / "ccache").mkdir(exist_ok=True)
    os.chown(cache / "ccache", UID, UID)
    snapshot = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    model_folder = Path(snapshot).parents[1]

    for key in (folder / "key", shared / "host_key"):
        subprocess.check_call(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    shutil.copy(folder / "key.pub", shared / "authorized_keys")

    exports = [f"export {name}={value}" for name, value in _login_environment(addresses).items()]
    etc_files = {
        "profile": exports,
        "passwd": [
            "root:*:0:0::/root:/bin/bash",
            "sshd:*:100:65534::/run/sshd:/usr/sbin/nologin",
            f"{USER}:*:{UID}:{UID}::{HOME}:/bin/bash",
        ],
        # As on Debian and Ubuntu, a host's own name gives a loopback address. There is no DNS.
        "hosts": ["127.0.0.1 localhost", f"127.0.1.1 {' '.join(addresses)}"],
        "nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
        "resolv.conf": [],
    }
    read_only = {
        sys.base_prefix: sys.base_prefix,
        site_packages: "/mnt/site-packages",
        shared: "/mnt/shared",
        cache / "wheels": "/mnt/wheels",
        model_folder: f"/mnt/models/{model_folder.name}",
    }
    for name, lines in etc_files.items():
        (shared / name).write_text("".join(f"{line}\n" for line in lines))
        read_only[shared / name] = f"/etc/{name}"
    mounts = ["--bind", cache / "ccache", "/mnt/ccache"]
    for source, target in read_only.items():
        mounts += ["--dir", Path(target).parent, "--ro-bind", source, target]
    return mounts


@contextlib.contextmanager
def _host(name, namespace, folder, shared_mounts):
    """Boot a host, whose root is this machine's, read-only. Leaving ends all its processes."""
    folder = folder / name
    shutil.copytree("/etc/skel", folder / "home")
    subprocess.check_call(["chown", "-R", f"{UID}:{UID}", folder / "home"])
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)

    sandbox = ["bwrap", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", name]
    sandbox += ["--die-with-parent", "--clearenv", "--ro-bind", "/", "/"]
    sandbox += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
    for hidden in ("/root", "/home", "/run", "/mnt"):
        sandbox += ["--tmpfs", hidden]
    sandbox += ["--dir", "/run/sshd", "--bind", folder / "home", HOME]
    sandbox += ["--bind", folder / "tmp", "/tmp", *shared_mounts]
    sshd = [shutil.which("sshd", path=SYSTEM_PATH), "-D", "-e", "-f", "/dev/null"]
    sshd += ["-h", "/mnt/shared/host_key", "-o", "AuthorizedKeysFile=/mnt/shared/authorized_keys"]
    sshd += ["-o", "StrictModes=no"]

    log_path = folder / "sshd.log"
    with log_path.open("w") as log_file:
        process = psutil.Popen(["ip", "netns", "exec", namespace, *sandbox, *sshd], stderr=log_file)

    def listens():
        assert process.poll() is None, log_path.read_text()
        return "Server listening" in log_path.read_text()

    try:
        eventually(listens, 30)
        (init,) = process.children()
        yield Host(folder, init.pid)
    finally:
        # When the first process of a PID namespace dies, the kernel ends all the others.
        with contextlib.suppress(psutil.NoSuchProcess):
            for init in process.children():
                init.kill()
        process.wait(30)
