import json

from typer.testing import CliRunner

from splitflash.cli.bench import app


def test_a_steps_floor_counts_every_weight_once(tiny, tmp_path):
    flags = [f"--model={tiny.model}", "--rows=1", "--rows=3", "--context=0", "--repeats=1"]
    files = [f"--json={tmp_path}/out.json", f"--plot={tmp_path}/out.svg"]
    CliRunner().invoke(app, ["kernels", *flags, *files], catch_exceptions=False)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    products = [r for r in runs if r["name"] not in ("rope_store", "attention", "step")]
    weights = sum(m.weight.numel() for m in tiny.target.modules() if hasattr(m, "in_features"))
    assert sum(run["operations"] for run in products) == 2 * weights * (1 + 3)
    step = runs[-1]
    floors = step["bytes"] / step["gb_per_s"], step["operations"] / step["peak_gflop_per_s"]
    assert (step["name"], round(step["floor_ms"] * 1e6)) == ("step", round(max(floors)))
    assert "<svg" in (tmp_path / "out.svg").read_text()
