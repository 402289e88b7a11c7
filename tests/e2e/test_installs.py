"""splitflash works when it is installed outside this checkout, and with a Ray that is not its own.

The installs are of the last commit, so they do not see uncommitted changes.
"""

import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.ray_start import LOOPBACK_ENV, ray_head
from tests.support.rig import random_prompt
from tests.support.server import COMMAND, Server, ids, user

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
WITHOUT_CHECKOUT = {"PYTHONPATH": ""}
NO_NATIVE_KERNELS_WARNING = "slow `reference` back end"


def install(requirement, folder, env=None):
    """Install into a new environment that borrows only our dependencies. Return its `bin`."""
    subprocess.check_call([sys.executable, "-m", "venv", folder / "env"])
    (site_packages,) = (folder / "env").glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    bin_folder = folder / "env" / "bin"
    subprocess.check_call(
        [bin_folder / "pip", "install", "--no-deps", "--ignore-installed", requirement],
        env=os.environ | WITHOUT_CHECKOUT | (env or {}),
    )
    return bin_folder


def assert_serves_the_default_model(bin_folder, *, native_kernels):
    command = [bin_folder / "splitflash"]
    with Server(command=command, env=WITHOUT_CHECKOUT, cwd=bin_folder.parent) as server:
        reply = server.generate(user("What is the capital of France?"), 12)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert reply["meta_info"]["transfer"]["draft_bytes"] > 0
        warned = NO_NATIVE_KERNELS_WARNING in server.log
        assert warned != native_kernels


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build a source distribution from a clone, and a wheel from that."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.check_call(["git", "clone", "--quiet", ROOT, folder / "clone"])
    subprocess.check_call([sys.executable, "-m", "build", "--outdir", folder, folder / "clone"])
    shutil.rmtree(folder / "clone")
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installed_wheel(wheel):
    return install(wheel, wheel.parent)


def test_the_wheel_holds_no_test_machinery(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "splitflash/__init__.py" in names
    test_machinery = re.compile(r"(^|/)(tests/|benchmarks/|test_|conftest)|fake_|rehears")
    assert list(filter(test_machinery.search, names)) == []


def test_an_install_from_the_wheel_serves(installed_wheel):
    assert_serves_the_default_model(installed_wheel, native_kernels=True)


def test_the_readmes_python_example_runs_from_the_wheel(installed_wheel, tmp_path):
    readme = (ROOT / "README.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    assert any("LLM(" in example for example in examples)
    for example in examples:
        (tmp_path / "example.py").write_text(example)
        output = subprocess.check_output(
            [installed_wheel / "python", "example.py"],
            cwd=tmp_path,
            env=os.environ | WITHOUT_CHECKOUT,
            text=True,
        )
        assert output.strip(), "the example printed nothing"


def test_an_install_from_git_serves(tmp_path):
    bin_folder = install(f"git+file://{ROOT}", tmp_path)
    assert_serves_the_default_model(bin_folder, native_kernels=True)


def test_an_install_without_a_compiler_serves_and_warns(tmp_path):
    no_compiler = {"CC": "/no/compiler", "CXX": "/no/compiler"}
    bin_folder = install(f"git+file://{ROOT}", tmp_path, env=no_compiler)
    assert_serves_the_default_model(bin_folder, native_kernels=False)


def test_a_server_joins_a_cluster_made_by_ray_start(tiny):
    prompt = random_prompt(40)
    with (
        ray_head() as address,
        Server(tiny.settings, f"--ray-address={address}", env=LOOPBACK_ENV) as server,
    ):
        reply = server.generate(prompt, 20, ignore_eos=True)
        assert ids(reply) == tiny.ref(prompt, 20)
        assert reply["meta_info"]["route"] == "disaggregated"
        assert server.stop() == 0


# This runs a server under strace and sends it one request. The server then idles for a while, so
# that a call which Ray makes only from time to time is traced too.
TRACE_A_SERVER = """
    ip link set lo up
    strace -f --seccomp-bpf -e trace=connect,sendto -o trace "$@" &
    tracer=$!
    for _ in $(seq 240); do curl -sf 127.0.0.1:8000/health && break; sleep 1; done
    curl -sf 127.0.0.1:8000/v1/completions -d '{"prompt": "hello"}'
    served=$?
    sleep 15
    kill $(pgrep -P $tracer)
    wait $tracer && exit $served
"""


@pytest.mark.skipif(not shutil.which("strace") or os.geteuid() != 0, reason="needs strace and root")
def test_an_embedded_ray_connects_to_loopback_only(tiny, tmp_path):
    """The server runs in a network namespace of its own, which no connection could leave."""
    serve = [
        *COMMAND,
        "serve",
        f"--model={tiny.model}",
        f"--draft={tiny.draft}",
        "--set=decode.tensor_parallel=2",
    ]
    in_new_namespace = ["unshare", "--net", "bash", "-c", TRACE_A_SERVER, "bash"]
    subprocess.check_call([*in_new_namespace, *serve], cwd=tmp_path)
    system_calls = (tmp_path / "trace").read_text()
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', system_calls)
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
