import json
import subprocess

from splitflash.bench.prompts import read_prompts
from tests.support.server import COMMAND


def test_bench_acceptance(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(text[:8] for text in read_prompts()))
    arguments = [f"--model={tiny.model}", f"--draft={tiny.draft}", "--prompts=prompts.txt"]
    arguments += ["--num-prompts=12", "--max-tokens=30", "--json=out.json", "--plot=out.png"]
    command = [*COMMAND, "bench", "acceptance", *arguments]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    runs = {run["name"]: run for run in json.loads((tmp_path / "out.json").read_text())["runs"]}
    lengths = {name: run["acceptance_length"] for name, run in runs.items()}
    assert lengths["aggregated"] == lengths["disaggregated"] != lengths["disaggregated-no-draft-kv"]
    assert [bool(run["draft_bytes"]) for run in runs.values()] == [False, True, False]
    assert f"{lengths['aggregated']:.3f}" in table
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_bench_transfer(tiny, tmp_path):
    arguments = [f"--model={tiny.model}", f"--draft={tiny.draft}", "--tokens=100", "--tokens=512"]
    arguments += ["--page-size=16", "--page-size=256", "--json=out.json", "--plot=out.svg"]
    subprocess.check_call([*COMMAND, "bench", "transfer", *arguments], cwd=tmp_path)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    kib_per_token = 1  # 768 bytes of target KV, and 256 of draft KV
    assert [run["mib"] * 1024 / kib_per_token for run in runs] == [112, 256, 512, 512]
    assert all(run["gib_per_s"] > 0 and run["copy_gib_per_s"] > 0 for run in runs)


def test_bench_serve(server, tmp_path):
    arguments = [f"--url={server.url}", "--prompt-tokens=40", "--num-prompts=6", "--concurrency=3"]
    arguments += ["--max-tokens=20", "--ignore-eos", "--json=out.json", "--plot=out.png"]
    subprocess.check_call([*COMMAND, "bench", "serve", *arguments], cwd=tmp_path)
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (run["tokens"], run["prompt_tokens"], run["failed"]) == (120, 240, 0)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
