"""The triton back end in Triton's interpreter, which has to be chosen before triton is imported."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import splitflash
from splitflash.bench.gpu.stand import ALL_FAST
from splitflash.messages import SamplingOptions
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig, random_prompt

pytest.importorskip("triton")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
slow = pytest.mark.slow


def interpret(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def rehearse(*arguments, cwd=None):
    command = [sys.executable, "-m", "splitflash.bench.gpu", "--rehearse", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@slow
@pytest.mark.timeout(900)
def test_attention():
    interpret(Path(__file__).parents[1] / "kernels" / "test_attention.py", "-k", "interpreted")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f == "dflash" else slow) for f in ALL_FAMILIES]
)
def test_the_whole_engine_equals_the_reference(request, family):
    if not INTERPRETING:
        return interpret("-m", "", request.node.nodeid.partition("@")[0])
    from splitflash.kernels.triton import Gpu, TritonKernels

    settings = request.getfixturevalue("settings_for")(family) | {
        "speculative.kv_layout": "unpaired",
        "speculative.page_size": 32,
        "speculative.window": None if family == "draft_model" else 9,
        "scheduler.overlap": True,
        "scheduler.max_running": 4,
        "scheduler.max_batch_tokens": 32,
    }
    rigs = [
        Rig(settings | {"kernels.backend": "reference"}),
        Rig(settings, kernels=TritonKernels(Gpu(4, 227 << 10)), fast=ALL_FAST),
    ]
    samplings = [
        SamplingOptions(),
        SamplingOptions(0.5, top_k=9, top_p=0.9, seed=1),
        SamplingOptions(0.3, coupled=True),
    ]
    runs, plans, tokens = [], [], 9 if family == "dflash" else 20
    runner = rigs[1].decode.engine.runner
    runner.run = lambda plan, run=runner.run: plans.append(plan) or run(plan)
    for rig in rigs:
        results = [
            rig.submit(random_prompt(13 + seed), tokens, sampling=sampling)
            for seed, sampling in enumerate(samplings)
        ]
        runs.append([(result.tokens, result.trace) for result in rig.finish(*results)])
        assert {result.prefill_stats.route for result in results} == {"disaggregated"}
        rig.assert_clean()
    assert runs[1] == runs[0]
    assert {1, 2} < {count for _, trace in runs[0] for count in trace}
    assert any(plan.num_padding for plan in plans)
    assert runner.num_eager_steps == 0
    return None


@slow
@pytest.mark.timeout(900)
def test_the_rehearsal_passes():
    done = rehearse()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skip" not in done.stdout


def broken_copy(folder, faults):
    package = shutil.copytree(Path(splitflash.__file__).parent, folder / "splitflash")
    for file, right, wrong in faults:
        text = (package / file).read_text()
        assert text.count(right) == 1
        (package / file).write_text(text.replace(right, wrong))
    return folder


def verdicts(done):
    found = re.findall(r"^(ok|FAIL) +([^,]+),", done.stdout, re.MULTILINE)
    return {(name, verdict) for verdict, name in found}


def test_the_rehearsal_names_a_broken_kernel_and_passes_the_rest(tmp_path):
    fault = "kernels/triton/layers.py", "k_weight + layer * HEAD_DIM", "k_weight"
    done = rehearse("--only=kernels", cwd=broken_copy(tmp_path, [fault]))
    assert done.returncode == 1
    assert {name for name, verdict in verdicts(done) if verdict == "FAIL"} == {"stores"}
    assert ("attention", "ok") in verdicts(done)


@slow
@pytest.mark.timeout(900)
def test_every_check_of_the_rehearsal_can_fail(tmp_path):
    faults = [
        ("kernels/triton/layers.py", "/ WIDTH + eps", "/ BLOCK + eps"),
        ("kernels/triton/layers.py", "-partner, partner", "partner, -partner"),
        ("kernels/triton/attention.py", "positions - behind + 1", "positions - behind"),
        ("kernels/triton/products.py", "else 16384.0", "else 8192.0"),
        ("kernels/triton/experts.py", "scores * scale", "scores"),
        ("kernels/triton/scores.py", "peak, p * total, True", "peak, p, True"),
        ("kernels/triton/sampling.py", "counter + _ACCEPT", "counter"),
        (
            "engine/runner/graphs.py",
            "if slots != self._slots or options != self._options:",
            "if False:",
        ),
        (
            "engine/runner/model_runner.py",
            "verify(logits, drafts, slot_state)",
            "verify(logits, drafts)",
        ),
        ("engine/sampling/logits_processor.py", "+= self._biases", "-= self._biases"),
    ]
    done = rehearse("--only=kernels", "--only=steps", cwd=broken_copy(tmp_path, faults))
    assert done.returncode == 1
    assert {verdict for _, verdict in verdicts(done)} == {"FAIL"}, done.stdout
    assert "Traceback" not in done.stdout
