"""`bench kernels` computes a step's floor from the work that the step must do."""

import json

import pytest
import torch
from typer.testing import CliRunner

from splitflash.cli.bench import app
from tests.support import model_variants


def bench(model, folder, *flags):
    arguments = ["kernels", f"--model={model}", "--repeats=1", f"--json={folder}/out.json", *flags]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return json.loads((folder / "out.json").read_text())["runs"]


@pytest.mark.parametrize(
    ("fixture", "state_ops"),
    [("tiny", []), ("hybrid", [("delta_rule", 1), ("delta_rule", 3), ("commit", 3)])],
    ids=["attention", "hybrid"],
)
def test_a_steps_floor_counts_every_weight_once(request, tmp_path, fixture, state_ops):
    tiny = request.getfixturevalue(fixture)
    flags = ["--rows=1", "--rows=3", "--context=0", f"--plot={tmp_path}/out.svg"]
    runs = bench(tiny.model, tmp_path, *flags)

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


@pytest.mark.parametrize("variant", ["muse-spark", "gemma4-experts"])
def test_a_floor_counts_only_the_chosen_experts_and_the_window(tmp_path, variant):
    # These widths fill whole panels under every instruction set, so that no padding is read.
    widths = {"moe_hidden_size": 96} if variant == "muse-spark" else {}
    text_model = model_variants.save(tmp_path, variant, **widths).model.language_model
    runs = {run["name"]: run for run in bench(tmp_path, tmp_path, "--rows=1", "--context=99")}

    stacks = [weight for weight in text_model.layers.parameters() if weight.ndim == 3]
    num_chosen_weights = sum(3 * stack[0].numel() for stack in stacks)
    assert runs["experts"]["operations"] == 2 * num_chosen_weights
    assert runs["experts"]["bytes"] == 4 * num_chosen_weights
    # Two layers slide and one does not. A token has 64 values of KV in each.
    assert runs["attention"]["bytes"] == (2 * model_variants.WINDOW + 100) * 64 * 4
