"""`splitflash plan` measures real workers. These check counts, and benchmarks/plan.py times."""

import json
import subprocess

import pytest

from tests.support.server import COMMAND, flags

SHARED_START = "One start that every prompt has: "


def run_plan(folder, settings, *arguments):
    """Return the finished process, and its JSON file."""
    prompts = [SHARED_START + f"{index} " * index for index in range(1, 13)]
    (folder / "prompts.txt").write_text("\n".join(prompts))
    command = [*COMMAND, "plan", *flags(settings), "--prompts=prompts.txt", "--json=plan.json"]
    result = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True)
    assert (folder / "plan.json").exists(), result.stderr
    return result, json.loads((folder / "plan.json").read_text())


def test_plan_measures_both_roles_and_recommends_a_topology(tiny, tmp_path):
    settings = tiny.settings | {"speculative.adaptive": False, "scheduler.max_running": 4}
    limits = ["--first-token-limit-ms=1e6", "--gap-limit-ms=1e6"]
    result, plan = run_plan(
        tmp_path,
        settings,
        "--rate=0.001",
        "--max-tokens=40",
        "--ignore-eos",
        *limits,
        "--plot=a.png",
    )
    assert result.returncode == 0
    assert plan["recommended"] == "aggregated"
    assert "--topology aggregated" in result.stdout
    assert [run["topology"] for run in plan["runs"]] == ["aggregated", "1P1D"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "Loading the weights" in result.stderr
    assert "ends it" not in result.stderr and "answered after" not in result.stderr

    profile = plan["profile"]
    assert profile["traffic"]["answer_lens"] == [40] * 12
    assert profile["traffic"]["num_cached_tokens"] >= 32  # two pages of the shared start
    assert profile["local"]["bytes_per_token"] == 0
    assert 1024 <= profile["handoff"]["bytes_per_token"] < 1200  # 1 KiB, in whole pages
    batch_size, _, acceptance_length, num_drafts = profile["decode"]["points"][0]
    assert batch_size == 1
    assert 1 < acceptance_length <= 1 + num_drafts
    assert 2 < profile["decode"]["points"][-1][0] <= 4
    assert profile["decode_after_handoff"] == profile["decode"]
    assert profile["router"]["request_s"] > 0


@pytest.mark.slow
def test_plan_measures_acceptance_again_if_draft_kv_stays_behind(hybrid, tmp_path):
    settings = hybrid.settings | {"transfer.draft_kv": "off", "scheduler.max_running": 4}
    _, plan = run_plan(tmp_path, settings, "--rate=0.001", "--max-tokens=40", "--temperature=1")
    assert plan["profile"]["decode_after_handoff"] != plan["profile"]["decode"]


@pytest.mark.slow
def test_plan_fails_if_nothing_meets_the_goal_with_one_sharded_role_and_tiny_answers(
    tiny, tmp_path
):
    settings = tiny.settings | {"prefill.replicas": 0, "decode.tensor_parallel": 2}
    arguments = ["--rate=1", "--max-tokens=2", "--first-token-limit-ms=0.001"]
    result, plan = run_plan(tmp_path, settings | {"decode.threads": 1}, *arguments)
    assert result.returncode == 1
    assert plan["recommended"] is None
    assert plan["workers"] == {"decode": "2 cores"}
    assert "even on idle workers" in result.stdout
    assert "prefill.replicas is 0" in result.stdout
