"""`ray up` and `ray down` run deploy/ray-cluster.yaml, unchanged, against three test hosts.

The launching machine is a fourth test host, so no Ray command runs outside them.
"""

import json
import re
import shlex
import shutil
import stat
import subprocess

import pytest
import yaml

from tests.support.rig import Rig
from tests.support.server import EXTENSIONS, eventually, ids, trace
from tests.support.ssh_hosts import ROOT, TOOLS, UID, has_tools, ssh_hosts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not has_tools(), reason=f"needs root, and {', '.join(TOOLS)}"),
]

LAUNCHER_FILE = "deploy/ray-cluster.yaml"
PROVIDER = yaml.safe_load((ROOT / LAUNCHER_FILE).read_text())["provider"]
ADDRESSES = {
    "launcher": "192.0.2.1",
    "head": PROVIDER["head_ip"],
    "prefill": PROVIDER["worker_ips"][0],
    "decode": PROVIDER["worker_ips"][1],
}
PROMPTS = [
    "def fibonacci(n):",
    "The ferry leaves the harbour at nine, and comes back before dark. " * 12 + "When does it",
]
NUM_TOKENS = 32


class Operator:
    """Does on the launching machine what the launcher file's first lines say."""

    def __init__(self, host, ssh_key):
        self._host = host
        self._checkout = host.home / "checkout"
        list_files = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        files = subprocess.check_output(list_files, cwd=ROOT, text=True)
        for name in files.split("\0")[:-1]:
            (self._checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self._checkout / name)
        (host.home / ".ssh").mkdir()
        shutil.copy(ssh_key, host.home / ".ssh/splitflash")
        subprocess.check_call(["chown", "-R", f"{UID}:{UID}", host.home])
        host.run("python3 -m venv venv && venv/bin/pip install ray", timeout_s=300)

    def append(self, name, text):
        """Add to a file of the checkout."""
        with (self._checkout / name).open("a") as file:
            file.write(text)

    def ray(self, verb, *arguments):
        command = shlex.join([verb, LAUNCHER_FILE, *arguments])
        return self._host.run(f"cd checkout && ~/venv/bin/ray {command}", timeout_s=600).stdout

    def keys(self):
        printed = self.ray("exec", "cat ~/.splitflash.env")
        return dict(re.findall(r"SPLITFLASH_(API|ADMIN)_KEY=(\w{64})", printed))

    def request(self, route, key="", body=None):
        """Return the status and the text of the head's response. The status is 0 without one."""
        curl = ["curl", "--silent", "--write-out", "%{http_code}"]
        curl += ["--header", f"Authorization: Bearer {key}"]
        if body is not None:
            curl += ["--json", json.dumps(body)]
        curl.append(f"http://{ADDRESSES['head']}:8000{route}")
        printed = self._host.run(shlex.join(curl), timeout_s=120, check=False).stdout
        return int(printed[-3:]), printed[:-3]

    def json(self, route, key, body=None):
        status, text = self.request(route, key, body)
        assert status == 200, text
        return json.loads(text)


@pytest.fixture
def hosts(tmp_path, pytestconfig):
    with ssh_hosts(ADDRESSES, tmp_path, pytestconfig.cache.mkdir("launch")) as hosts:
        yield hosts
        for log_path in hosts["head"].home.glob("splitflash.log"):
            print(log_path.read_text())


def assert_serves_as_one_machine(operator, hosts, api_key, one_machine):
    for prompt in PROMPTS:
        body = {"prompt": prompt, "max_tokens": NUM_TOKENS, "temperature": 0, "ignore_eos": True}
        reply = operator.json("/v1/completions", api_key, body | EXTENSIONS)
        expected = one_machine.generate(reply["choices"][0]["prompt_token_ids"], NUM_TOKENS)
        assert ids(reply) == expected.tokens
        assert trace(reply) == expected.trace
        assert max(trace(reply)) > 1
        assert reply["meta_info"]["route"] == "disaggregated"

    workers = operator.json("/status", api_key)["workers"]
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    for worker in workers:
        assert worker["fallbacks"] == 0
        # The worker is on its role's host, with the kernels that were built there.
        maps = hosts[worker["role"]].run(f"cat /proc/{worker['pid']}/maps").stdout
        assert re.search(r"splitflash-venv/.*/splitflash/kernels/cpu/_native", maps)
        assert "libnixl" in maps


def assert_nothing_runs(hosts):
    def processes():
        return {name: host.user_processes() for name, host in hosts.items()}

    try:
        eventually(lambda: not any(processes().values()), 45)
    except AssertionError:
        pytest.fail(f"these processes are left: {processes()}")
    for host in hosts.values():
        assert host.listening_ports() == {22}


def test_ray_up_serves_as_one_machine_and_ray_down_leaves_nothing_running(hosts, tmp_path):
    operator = Operator(hosts["launcher"], ssh_key=tmp_path / "key")
    # An adaptive draft length follows the step times, so its accepted counts would vary.
    operator.append("deploy/topologies/1p1d.yaml", "speculative: {adaptive: false}\n")
    one_machine = Rig({}, checked=False)

    operator.ray("up", "--yes")
    keys = operator.keys()
    assert keys["API"] != keys["ADMIN"]
    assert stat.S_IMODE((hosts["head"].home / ".splitflash.env").stat().st_mode) == 0o600
    assert operator.request("/v1/models")[0] == 401
    assert_serves_as_one_machine(operator, hosts, keys["API"], one_machine)

    # A second `ray up` brings new code to every host.
    operator.append("splitflash/__init__.py", "# a newer version\n")
    operator.ray("up", "--yes")
    assert operator.keys() == keys
    for name in ("head", "prefill", "decode"):
        hosts[name].run("grep 'a newer version' splitflash-venv/lib/*/*/splitflash/__init__.py")
    assert_serves_as_one_machine(operator, hosts, keys["API"], one_machine)

    # The admin key is in force, and the hosts have room for an update.
    assert operator.request("/scale", keys["API"], {"decode": 1})[0] in (401, 403)
    operator.ray("exec", "set -a; . ~/.splitflash.env; splitflash update --draft eagle3")
    with_eagle3 = Rig({"speculative.model": "eagle3"}, checked=False)
    assert_serves_as_one_machine(operator, hosts, keys["API"], with_eagle3)
    assert "Traceback" not in (hosts["head"].home / "splitflash.log").read_text()

    operator.ray("down", "--yes")
    assert_nothing_runs(hosts)
