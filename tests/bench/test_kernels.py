"""`bench kernels` computes a step's floor from the work that the step must do."""

import json

import pytest
import torch
from typer.testing import CliRunner

from splitflash.cli.bench import app


def test_a_steps_floor_counts_every_weight_once(tiny, tmp_path):
    flags = [f"--model={tiny.model}", "--rows=1", "--rows=3", "--context=0", "--repeats=1"]
    files = [f"--json={tmp_path}/out.json", f"--plot={tmp_path}/out.svg"]
    CliRunner().invoke(app, ["kernels", *flags, *files], catch_exceptions=False)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]

    # A weight takes one multiplication and one addition for each row, of which there are 1 and 3.
    matmuls = [run for run in runs if run["name"] not in ("rope_store", "attention", "step")]
    linears = [module for module in tiny.target.modules() if isinstance(module, torch.nn.Linear)]
    num_weights = sum(linear.weight.numel() for linear in linears)
    assert sum(run["operations"] for run in matmuls) == 2 * num_weights * (1 + 3)

    step = runs[-1]
    assert step["name"] == "step"
    memory_floor_ns = step["bytes"] / step["gb_per_s"]
    compute_floor_ns = step["operations"] / step["peak_gflop_per_s"]
    assert step["floor_ms"] * 1e6 == pytest.approx(max(memory_floor_ns, compute_floor_ns))
    assert "<svg" in (tmp_path / "out.svg").read_text()
