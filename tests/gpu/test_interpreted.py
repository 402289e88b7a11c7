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
from tests.support.families import ALL_FAMILIES

pytestmark = [
    pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed"),
    pytest.mark.timeout(900),
]

ROOT = Path(__file__).parents[2]
# The product uses these, but docs/gpu.md promises that the check runs on a machine without them.
NOT_ON_A_BARE_MACHINE = {"fastapi", "nixl", "ray", "tokenizers", "transformers", "uvicorn", "zmq"}


def run_python(*arguments, env=None):
    """Fail unless the process succeeds, and return it."""
    command = [sys.executable, *arguments]
    env = os.environ | (env or {})
    process = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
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
def test_the_attention_tests_pass():
    pytest_arguments = ["-q", "-p", "no:cacheprovider", "-k", "interpreted"]
    file = "tests/kernels/test_attention.py"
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
def test_the_logits_of_each_model_variant_match_transformers(tmp_path):
    run_python("-m", "tests.gpu.interpreted_variants", str(tmp_path))


def test_every_kernel_passes_the_rehearsal_with_the_packages_of_a_bare_machine():
    process = run_python("-X", "importtime", "-m", "tests.gpu.rehearse", "--only=kernels")
    assert "ok    attention, float16" in process.stdout
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", process.stderr, re.MULTILINE))
    assert "triton" in imported
    assert not imported & NOT_ON_A_BARE_MACHINE


@pytest.mark.slow
@pytest.mark.timeout(2400)  # it runs about twenty engines in each dtype
def test_the_whole_rehearsal_passes():
    report = run_python("-m", "splitflash.bench.gpu", "--rehearse").stdout
    assert "ok    1P1D" in report
    assert "skip" not in report


def test_an_install_says_that_the_rehearsal_needs_a_clone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(splitflash, "__file__", str(tmp_path / "splitflash" / "__init__.py"))
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--rehearse"])
    assert gpu_check.main() == 2
    assert "In a clone of the repository, run `make gpu-check" in capsys.readouterr().err
