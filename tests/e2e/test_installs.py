"""Other ways in than this checkout and the embedded Ray."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ray_start import CONTAINED, ray_head
from tests.support.rig import random_prompt
from tests.support.server import COMMAND, Server, ids, user

ROOT = Path(__file__).parents[2]


def test_joining_a_cluster_made_by_ray_start(tiny):
    prompt = random_prompt(40)
    with (
        ray_head() as address,
        Server(tiny.settings, f"--ray-address={address}", env=CONTAINED) as server,
    ):
        reply = server.generate(prompt, 20, ignore_eos=True)
        assert (ids(reply), reply["meta_info"]["route"]) == (tiny.ref(prompt, 20), "disaggregated")
        assert server.stop() == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git", "no-compiler"])
def test_an_install_outside_the_checkout(tmp_path, source):
    """Of the last commit. The new environment borrows only our dependencies."""
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "env"])
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    requirement, env = f"git+file://{ROOT}", dict(os.environ)
    if source == "wheel":
        subprocess.check_call(["git", "clone", "-q", ROOT, tmp_path / "clone"])
        subprocess.check_call([sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "clone"])
        shutil.rmtree(tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    if source == "no-compiler":
        env |= {"CC": "/no/compiler", "CXX": "/no/compiler"}
    pip = [tmp_path / "env/bin/pip", "install", "--no-deps", "--ignore-installed", requirement]
    subprocess.check_call(pip, env=env)

    with Server(command=[tmp_path / "env/bin/splitflash"], cwd=tmp_path) as server:
        reply = server.generate(user("What is the capital of France?"), 12)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert reply["meta_info"]["transfer"]["draft_bytes"] > 0
        assert ("slow `reference` back end" in server.log) == (source == "no-compiler")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace") or os.geteuid() != 0, reason="needs strace and root")
def test_an_embedded_start_connects_to_loopback_only(tiny, tmp_path):
    """In a network namespace, where nothing could leave."""
    script = """
        ip link set lo up
        strace -f --seccomp-bpf -e trace=connect,sendto -o trace "$@" & tracer=$!
        for _ in $(seq 120); do curl -sf 127.0.0.1:8000/health && break; sleep 1; done
        curl -sf 127.0.0.1:8000/v1/completions -d '{"prompt": "hello"}'; served=$?
        sleep 15; kill $(pgrep -P $tracer); wait $tracer && exit $served
    """
    serve = [*COMMAND, "serve", f"--model={tiny.model}", f"--draft={tiny.draft}"]
    serve.append("--set=decode.tensor_parallel=2")
    subprocess.check_call(["unshare", "-n", "bash", "-c", script, "bash", *serve], cwd=tmp_path)
    called = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert {address.removeprefix("::ffff:") for address in called} == {"127.0.0.1"}
