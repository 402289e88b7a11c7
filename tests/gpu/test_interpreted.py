"""The Triton back end gives the reference's results in Triton's interpreter.

The interpreter has to be chosen before triton is imported, so each test starts a process.
"""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import splitflash
from splitflash.bench.gpu import __main__ as gpu_check
from splitflash.bench.gpu.checks import PARTS
from tests.gpu.bare_machine import make_bare_machine
from tests.support.families import ALL_FAMILIES

pytestmark = [
    pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed"),
    pytest.mark.timeout(900),
]

ROOT = Path(__file__).parents[2]
PARTS_WITH_NIXL = ("transport", "serving", "failover")


def run_python(*arguments, env=None, cwd=ROOT):
    """Fail unless the process succeeds, and return it."""
    command = [sys.executable, *arguments]
    env = os.environ | (env or {})
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr[-5000:]
    return process


def compare_engines(settings, max_tokens):
    settings = settings | {
        "scheduler.overlap": True,
        "scheduler.max_running": 4,
        "scheduler.max_batch_tokens": 32,
    }
    run_python("-m", "tests.gpu.interpreted_engine", json.dumps(settings), str(max_tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["tests/kernels/test_attention.py", "tests/gpu/interpreted_products.py"]
)
def test_a_kernels_own_tests_pass(file):
    pytest_arguments = ["-q", "-p", "no:cacheprovider", "-k", "interpreted"]
    run_python("-m", "pytest", *pytest_arguments, file, env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family == "dflash" else pytest.mark.slow)
        for family in ALL_FAMILIES
    ],
)
def test_the_whole_engine_equals_the_reference(settings_for, family):
    settings = settings_for(family) | {
        "speculative.kv_layout": "unpaired",
        "speculative.page_size": 32,
        "speculative.window": None if family == "draft_model" else 9,
    }
    compare_engines(settings, max_tokens=9 if family == "dflash" else 20)


@pytest.mark.slow
def test_the_whole_engine_equals_the_reference_for_a_hybrid_model(hybrid):
    compare_engines(hybrid.settings, max_tokens=12)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_the_whole_engine_equals_the_reference_with_prefill_graphs(request, model):
    settings = request.getfixturevalue(model).settings
    compare_engines(settings | {"kernels.max_graph_tokens": 16}, max_tokens=12)


@pytest.mark.slow
def test_the_logits_of_each_model_variant_match_transformers(tmp_path):
    run_python("-m", "tests.gpu.interpreted_variants", str(tmp_path))


def rehearse_on_a_bare_machine(folder, parts):
    """Return the results. Without `site`, Python sees none of the packages that are installed."""
    make_bare_machine(folder)
    flags = [f"--only={part}" for part in parts]
    run_python("-S", "-m", "tests.gpu.rehearse", *flags, cwd=folder, env={"PYTHONPATH": ""})
    return json.loads((folder / "gpu-check-rehearsal.json").read_text())["results"]


def test_every_kernel_passes_the_rehearsal_on_a_bare_machine(tmp_path):
    results = rehearse_on_a_bare_machine(tmp_path, ["kernels", "transport"])
    statuses = {result["check"]: result["status"] for result in results}
    assert statuses.pop("hand-off rate, float32") == "skipped"
    assert statuses["attention, float16"] == "ok"
    assert set(statuses.values()) == {"ok"}


@pytest.mark.slow
@pytest.mark.timeout(3600)  # it runs about a hundred engines
def test_the_whole_rehearsal_passes_on_a_bare_machine_but_for_the_servers(tmp_path):
    results = rehearse_on_a_bare_machine(tmp_path, PARTS)
    assert {result["part"] for result in results} == set(PARTS)
    reasons = {result["part"]: result["reason"] for result in results if result["status"] != "ok"}
    assert set(reasons) == set(PARTS_WITH_NIXL)
    assert all(re.match("it needs .*nixl", reason) for reason in reasons.values())


@pytest.mark.slow
def test_the_parts_that_a_bare_machine_skips_pass_the_rehearsal(tmp_path):
    path = tmp_path / "results.json"
    flags = [f"--only={part}" for part in PARTS_WITH_NIXL]
    run_python("-m", "splitflash.bench.gpu", "--rehearse", f"--json={path}", *flags)
    statuses = {each["part"]: each["status"] for each in json.loads(path.read_text())["results"]}
    assert statuses == dict.fromkeys(PARTS_WITH_NIXL, "ok")


def test_an_install_says_that_the_rehearsal_needs_a_clone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(splitflash, "__file__", str(tmp_path / "splitflash" / "__init__.py"))
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--rehearse"])
    assert gpu_check.main() == 2
    assert "In a clone of the repository, run `make gpu-check" in capsys.readouterr().err
