"""The `splitflash bench` commands run against real workers, and write their figures and charts."""

import json
import subprocess

from splitflash.bench.prompts import read_prompts
from tests.support.server import COMMAND


def run_bench(folder, *arguments):
    """Run a benchmark in `folder`, and return what it printed and the runs in its JSON file."""
    command = [*COMMAND, "bench", *arguments, "--json=out.json", "--plot=out.png"]
    output = subprocess.check_output(command, cwd=folder, text=True)
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")
    return output, json.loads((folder / "out.json").read_text())["runs"]


def test_bench_acceptance_finds_a_loss_only_without_draft_kv(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(text[:8] for text in read_prompts()))
    output, runs = run_bench(
        tmp_path,
        "acceptance",
        f"--model={tiny.model}",
        f"--draft={tiny.draft}",
        "--prompts=prompts.txt",
        "--num-prompts=12",
        "--max-tokens=30",
    )
    lengths = {run["name"]: run["acceptance_length"] for run in runs}
    assert lengths["aggregated"] == lengths["disaggregated"] != lengths["disaggregated-no-draft-kv"]
    assert [run["name"] for run in runs if run["draft_bytes"]] == ["disaggregated"]
    assert f"{lengths['aggregated']:.3f}" in output


def test_bench_transfer_moves_whole_pages(tiny, tmp_path):
    _, runs = run_bench(
        tmp_path,
        "transfer",
        f"--model={tiny.model}",
        f"--draft={tiny.draft}",
        "--tokens=100",
        "--tokens=512",
        "--page-size=16",
        "--page-size=256",
    )
    # A token has 1 KiB of KV: 768 bytes of the target's, and 256 of the drafter's.
    kib_moved = {(run["tokens"], run["page_size"]): run["mib"] * 1024 for run in runs}
    assert list(kib_moved.items()) == [
        ((100, 16), 112),
        ((100, 256), 256),
        ((512, 16), 512),
        ((512, 256), 512),
    ]
    assert all(run["gib_per_s"] > 0 and run["copy_gib_per_s"] > 0 for run in runs)


def test_bench_serve_counts_every_token(server, tmp_path):
    _, (run,) = run_bench(
        tmp_path,
        "serve",
        f"--url={server.url}",
        "--num-prompts=6",
        "--prompt-tokens=40",
        "--max-tokens=20",
        "--concurrency=3",
        "--ignore-eos",
    )
    assert run["prompt_tokens"] == 6 * 40
    assert run["tokens"] == 6 * 20
    assert run["failed"] == 0
