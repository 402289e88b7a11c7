"""`bench kernels` computes a step's floor from the work that the step must do."""

import json

import pytest
import torch
from typer.testing import CliRunner

from splitflash.cli.bench import app


@pytest.mark.parametrize(
    ("fixture", "state_ops"),
    [("tiny", []), ("hybrid", [("delta_rule", 1), ("delta_rule", 3), ("commit", 3)])],
    ids=["attention", "hybrid"],
)
def test_a_steps_floor_counts_every_weight_once(request, tmp_path, fixture, state_ops):
    tiny = request.getfixturevalue(fixture)
    flags = [f"--model={tiny.model}", "--rows=1", "--rows=3", "--context=0", "--repeats=1"]
    files = [f"--json={tmp_path}/out.json", f"--plot={tmp_path}/out.svg"]
    CliRunner().invoke(app, ["kernels", *flags, *files], catch_exceptions=False)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]

    # A weight takes one multiplication and one addition for each row, of which there are 1 and 3.
    matmuls = [run for run in runs if run["name"] in ("qkv", "out", "gate_up", "down", "head")]
    linears = [module for module in tiny.target.modules() if isinstance(module, torch.nn.Linear)]
    num_weights = sum(linear.weight.numel() for linear in linears)
    assert sum(run["operations"] for run in matmuls) == 2 * num_weights * (1 + 3)
    on_state = [run for run in runs if run["name"] in ("delta_rule", "commit")]
    assert [(run["name"], run["rows"]) for run in on_state] == state_ops

    step = runs[-1]
    assert step["name"] == "step"
    memory_floor_ns = step["bytes"] / step["gb_per_s"]
    compute_floor_ns = step["operations"] / step["peak_gflop_per_s"]
    assert step["floor_ms"] * 1e6 == pytest.approx(max(memory_floor_ns, compute_floor_ns))
    assert "<svg" in (tmp_path / "out.svg").read_text()
