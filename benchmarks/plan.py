"""Compares what `splitflash plan` predicts with what `splitflash bench serve` then measures.

Each worker has one thread. Run it from the project's root, with nothing else running:

    python -m benchmarks.plan PROMPTS --rate 0.7 --max-tokens 128
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import Scheduler
from tests.support.server import COMMAND, Server, flags

SETTINGS = {"prefill.threads": 1, "decode.threads": 1}
TOPOLOGIES = ["aggregated", "1P1D"]


def run_plan(options, plan_file):
    command = [*COMMAND, "plan", *flags(SETTINGS), f"--prompts={options.prompts}"]
    command += [f"--rate={options.rate}", f"--max-tokens={options.max_tokens}"]
    # Only the two smallest topologies are compared, whether or not they meet the limits.
    status = subprocess.run([*command, "--max-workers=2", f"--json={plan_file}"]).returncode
    assert status in (0, 1)


def bench_serve(server, prompts, options, load_flag, folder):
    """Return the figures of one run of `bench serve`."""
    prompt_file = folder / "prompts.json"
    prompt_file.write_text(json.dumps(prompts))
    json_file = folder / "bench.json"
    command = [*COMMAND, "bench", "serve", f"--url={server.url}", f"--prompts={prompt_file}"]
    command += [f"--max-tokens={options.max_tokens}", load_flag, f"--json={json_file}"]
    subprocess.run(command, check=True, capture_output=True)
    (run,) = json.loads(json_file.read_text())["runs"]
    assert run["failed"] == 0
    return run


def compare(topology, predicted, options, folder):
    # No prompt is sent twice, so that none is in the prefix cache.
    num_prompts = options.num_at_rate + options.num_saturated
    prompts = random.Random(1).sample(read_prompts(options.prompts), num_prompts)
    concurrency = min(options.num_saturated, Scheduler().max_running)
    with Server(SETTINGS, f"--topology={topology}", prints_log=False) as server:
        at_rate = bench_serve(
            server, prompts[: options.num_at_rate], options, f"--rate={options.rate}", folder
        )
        saturated = bench_serve(
            server, prompts[options.num_at_rate :], options, f"--concurrency={concurrency}", folder
        )
        server.assert_clean()

    rows = [
        ("First token, median, ms", "first_token_p50_ms", at_rate["first_token_p50_ms"]),
        ("Tokens/s at the rate", "tokens_per_s", at_rate["tokens_per_s"]),
        ("Tokens/s, saturated", "saturated_tokens_per_s", saturated["tokens_per_s"]),
        ("Later tokens, median, ms", "token_p50_ms", at_rate["token_p50_ms"]),
    ]
    print(f"{topology:26}{'Predicted':>10}{'Measured':>10}{'Error':>8}")
    for name, key, measured in rows:
        error = predicted[key] / measured - 1
        print(f"{name:26}{predicted[key]:10.1f}{measured:10.1f}{error:+8.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--rate", type=float, required=True, help="below either's saturation")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--num-at-rate", type=int, default=48, help="requests at the rate")
    parser.add_argument("--num-saturated", type=int, default=96, help="requests to saturate with")
    parser.add_argument("--topology", choices=TOPOLOGIES, help="measure only this one")
    parser.add_argument("--plan", type=Path, help="keep the plan here, or reuse the one that is")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plan_file = options.plan or folder / "plan.json"
        if not plan_file.exists():
            run_plan(options, plan_file)
        runs = {run["topology"]: run for run in json.loads(plan_file.read_text())["runs"]}
        for topology in [options.topology] if options.topology else TOPOLOGIES:
            if runs[topology]["verdict"] == "overloaded":
                raise SystemExit(f"The plan has {topology} overloaded. Lower --rate.")
            compare(topology, runs[topology], options, folder)


if __name__ == "__main__":
    main()
