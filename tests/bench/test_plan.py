"""The planner is given made-up costs, for which queueing theory or arithmetic has the answer.

All times here are simulated. tests/e2e/test_plan.py measures real workers.
"""

import json
import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.bench.plan import measure
from splitflash.bench.plan.command import measured_config
from splitflash.bench.plan.driver import Frame
from splitflash.bench.plan.output import show_plan
from splitflash.bench.plan.profile import (
    DecodeCost,
    DecodeStep,
    PrefillCost,
    Profile,
    PromptPath,
    RouterCost,
    TimedPrompt,
    TimedStep,
    Traffic,
)
from splitflash.bench.plan.search import Goal, Planner
from splitflash.bench.plan.simulation import Cluster, simulate
from splitflash.bench.plan.topology import Topology, WorkerShape
from splitflash.bench.report import Report
from splitflash.cli import app
from splitflash.config.load import load_config
from splitflash.config.schema import Router
from splitflash.engine.cache.spec import PoolSpec
from splitflash.engine.spec import SchedulerLimits
from splitflash.errors import SetupError
from splitflash.messages import Job, JobOutput

AGGREGATED = Topology(0, 1)
SPLIT = Topology(1, 1)


def make_cluster(
    *,
    prompt_len=100,
    answer_len=21,
    num_cached=0,
    acceptance=1.0,
    num_drafts=0,
    handoff_s=0.0,
    transfer_s=0.0,
    max_batch_tokens=100,
    max_running=64,
    num_pages=10_000,
    window=None,
    prefill_gpus=1,
    router=None,
    chunk_s=0.0,
):
    """A prompt token takes 1 ms. A decode step takes 10 ms, and 1 ms for each further request."""
    local = PromptPath(PrefillCost(0, 0.001, 0), [1], [0], 0, 0)
    steps = [(1, 0.010), (11, 0.020)]
    decode = DecodeCost([DecodeStep(*step, acceptance, num_drafts) for step in steps])
    profile = Profile(
        traffic=Traffic([prompt_len], [answer_len], num_cached),
        local=local,
        handoff=replace(local, delays_s=[handoff_s], transfer_s_per_token=transfer_s / prompt_len),
        decode=decode,
        decode_after_handoff=decode,
        router=RouterCost(request_s=0, chunk_s=chunk_s),
    )
    limits = SchedulerLimits(max_batch_tokens, max_batch_tokens, max_running, max_model_len=9999)
    pools = (PoolSpec("pool", (), page_size=16, num_pages=num_pages, window=window),)
    shape = WorkerShape(limits, pools, "cuda", num_ranks=1, num_threads=None)
    shapes = {"prefill": replace(shape, num_ranks=prefill_gpus), "decode": shape}
    return Cluster(profile, shapes, router or Router())


def make_planner(cluster, rate=1, first_token_ms=1000, gap_ms=1000, max_workers=12):
    return Planner(cluster, Goal(rate, first_token_ms, gap_ms, 0.9, max_workers))


def lone_request(cluster, topology):
    """Return the seconds to the first token, and from there to the last."""
    (request,) = simulate(cluster, topology, rate=1, num_requests=1).requests
    return request.first_token_at - request.arrived_at, request.finished_at - request.first_token_at


@pytest.mark.parametrize(
    ("options", "topology", "expected_s"),
    [
        ({}, AGGREGATED, (0.1, 0.2)),
        ({"acceptance": 2.5}, AGGREGATED, (0.1, 0.08)),
        ({"num_cached": 64}, AGGREGATED, (0.036, 0.2)),
        ({"prompt_len": 250}, AGGREGATED, (0.25, 0.2)),
        ({"answer_len": 1}, SPLIT, (0.1, 0)),
        ({"handoff_s": 0.03}, SPLIT, (0.13, 0.2)),
        ({"handoff_s": 0.03, "router": Router(local_prefill_below=101)}, SPLIT, (0.1, 0.2)),
    ],
)
def test_a_lone_request_takes_the_sum_of_its_costs(options, topology, expected_s):
    assert lone_request(make_cluster(**options), topology) == pytest.approx(expected_s)


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_prompts_queue_as_an_m_d_1_queue_does(load):
    outcome = simulate(make_cluster(answer_len=1), SPLIT, rate=load / 0.1, num_requests=10_000)
    waits_s = [each.first_token_at - each.arrived_at - 0.1 for each in outcome.requests]
    assert np.mean(waits_s) == pytest.approx(0.1 * load / (2 * (1 - load)), rel=0.1)
    assert outcome.busy["prefill"] == pytest.approx(load, rel=0.01)


def test_a_prompt_waits_for_the_step_and_pauses_answers_only_when_aggregated():
    cluster = make_cluster(answer_len=1001, max_batch_tokens=512)
    first, second = simulate(cluster, AGGREGATED, rate=1, num_requests=2).requests
    # It waits for less than one step of 10 ms, and then shares a step with the first answer.
    assert 0.110 < second.first_token_at - second.arrived_at < 0.120
    assert first.longest_gap_s == pytest.approx(0.110)
    assert first.num_chunks == second.num_chunks == 1001

    first, _ = simulate(cluster, SPLIT, rate=1, num_requests=2).requests
    assert first.longest_gap_s == pytest.approx(0.011)


@pytest.mark.parametrize(
    ("options", "topology", "expected_rate"),
    [
        ({}, SPLIT, 10),  # prefill limits it
        ({}, Topology(3, 3), 30),
        ({"transfer_s": 0.5}, SPLIT, 2),  # the link does
        ({"max_running": 1}, AGGREGATED, 1 / 0.3),
        ({"max_running": 1}, Topology(4, 1), 1 / 0.3),  # decode holds a slot during the prefill
        ({"num_pages": 15}, Topology(4, 1), 1 / 0.3),  # a request takes 8 pages
    ],
)
def test_the_scarcest_resource_sets_the_saturated_rate(options, topology, expected_rate):
    planner = make_planner(make_cluster(**options))
    assert planner.saturated_rate(topology) == pytest.approx(expected_rate, rel=0.02)


def long_answers_in_large_batches():
    """Workers hold 100 requests, and a step takes 10 ms at any size. Prompts cost little."""
    cluster = make_cluster(max_running=100, max_batch_tokens=4096, chunk_s=1e-5)
    decode = DecodeCost([DecodeStep(1, 0.010, 1, 0), DecodeStep(100, 0.010, 1, 0)])
    path = PromptPath(PrefillCost(0, 1e-6, 0), [1], [0], 0, 0)
    traffic = Traffic([10], [101] * 7 + [501] * 2 + [1301], 0)  # 300 steps on average
    return replace(
        cluster, profile=Profile(traffic, path, path, decode, decode, cluster.profile.router)
    )


@pytest.mark.parametrize("topology", [Topology(0, 8), Topology(1, 8)])
def test_the_last_long_answers_do_not_lower_the_saturated_rate(topology):
    planner = make_planner(long_answers_in_large_batches())
    # By Little's law, 800 requests that take 3 s each.
    assert planner.saturated_rate(topology) == pytest.approx(800 / 3, rel=0.03)


def test_a_prediction_is_of_the_steady_state_even_if_a_batch_takes_long_to_fill():
    cluster = make_cluster(
        prompt_len=1,
        answer_len=1001,
        max_running=500,
        max_batch_tokens=512,
        num_pages=10**5,
        chunk_s=1e-5,
    )
    prediction = make_planner(cluster).predict(Topology(1, 8), 8 * 0.9)
    # A step takes 9 ms + 1 ms x the batch, and the batch is 0.9 x 1,000 steps: that gives 90 ms.
    assert prediction.token_p50_ms == pytest.approx(90, rel=0.15)
    assert prediction.router_busy == pytest.approx(8 * 0.9 * 1001 * 1e-5, rel=0.01)


def test_requests_take_turns_if_a_step_has_too_few_tokens_for_all_their_drafts():
    options = {"prompt_len": 1, "answer_len": 201, "acceptance": 2, "num_drafts": 7}
    cluster = make_cluster(**options, max_batch_tokens=32, max_running=16)
    # Four requests fit a step of 13 ms, so each of 16 has a turn in every fourth.
    planner = make_planner(cluster)
    assert planner.saturated_rate(SPLIT) == pytest.approx(4 / (100 * 0.013), rel=0.02)
    request = simulate(cluster, SPLIT, rate=1000, num_requests=16).requests[8]
    assert request.longest_gap_s == pytest.approx(4 * 0.013)
    assert request.num_chunks == pytest.approx(101, abs=1)


@pytest.mark.parametrize("rate", [5e-324, 1e-300, 1e-15])
def test_a_tiny_rate_has_the_latencies_of_idle_workers(rate):
    prediction = make_planner(make_cluster()).predict(AGGREGATED, rate)
    assert prediction.first_token_p50_ms == pytest.approx(100, rel=0.001)


def test_a_window_pool_is_charged_only_the_window():
    shape = make_cluster(num_pages=100, window=64).shapes["decode"]
    assert shape.share_of_cache(30) == 0.02
    assert shape.share_of_cache(800) == shape.share_of_cache(8000) == 0.06


@pytest.fixture
def short_simulations(monkeypatch):
    monkeypatch.setattr("splitflash.bench.plan.search._MIN_REQUESTS", 400)
    monkeypatch.setattr("splitflash.bench.plan.search._REQUESTS_PER_WORKER", 100)


@pytest.mark.parametrize("prefill_gpus", [1, 2])
def test_the_search_finds_what_trying_every_topology_does(prefill_gpus, short_simulations):
    cluster = make_cluster(answer_len=101, prefill_gpus=prefill_gpus)
    planner = make_planner(cluster, rate=15, first_token_ms=400, gap_ms=40, max_workers=6)
    every = [Topology(x, y) for x in range(6) for y in range(1, 7 - x)]
    passing = list(filter(planner.meets_goal, every))
    assert planner.smallest_aggregated() is None
    assert len(passing) > 1
    assert planner.smallest_disaggregated() == planner.best(passing)
    assert planner.size(Topology(2, 3)) == 2 * prefill_gpus + 3


@pytest.mark.parametrize("prefill_gpus", [1, 3])
def test_the_search_finds_the_smallest_however_many_of_one_role_the_other_spares(prefill_gpus):
    rng = random.Random(0)
    for _ in range(200):
        planner = make_planner(make_cluster(prefill_gpus=prefill_gpus), max_workers=14)
        corners = [(rng.randint(1, 12), rng.randint(1, 12)) for _ in range(3)]

        def meets_goal(topology, rate=None, corners=corners):
            is_idle = rate is not None
            return is_idle or any(topology[0] >= x and topology[1] >= y for x, y in corners)

        planner.meets_goal = meets_goal
        planner.max_rate = lambda _: 0
        found = planner.smallest_disaggregated()
        sizes = [planner.size(Topology(x, y)) for x, y in corners if x + y <= 14]
        assert (found and planner.size(found)) == min(sizes, default=None), corners


@pytest.fixture
def show(capsys, tmp_path, short_simulations):
    """Give a function that returns the recommendation, the printed text, and runs by topology."""

    def show(planner):
        recommended = show_plan(planner, Report(tmp_path / "plan.json"), {})
        runs = json.loads((tmp_path / "plan.json").read_text())["runs"]
        return recommended, capsys.readouterr().out, {run["topology"]: run for run in runs}

    return show


def test_one_aggregated_worker_is_recommended_where_it_is_enough(show):
    recommended, text, runs = show(make_planner(make_cluster(), rate=2))
    assert recommended == AGGREGATED
    assert "--topology aggregated" in text
    assert "1 GPU for each decode or aggregated worker" in text
    assert "xtrapolated" not in text
    assert runs["aggregated"]["tokens_per_s"] == 2 * 21
    assert 2 < runs["aggregated"]["max_rate"] < runs["aggregated"]["saturated_rate"]


def test_a_larger_plan_is_marked_as_extrapolated_and_warns_of_a_busy_router(show):
    planner = make_planner(make_cluster(chunk_s=0.004), rate=15, gap_ms=50, max_workers=4)
    recommended, text, runs = show(planner)
    assert recommended == Topology(2, 1)
    assert "Recommended: 2P1D (2 prefill and 1 decode), which is extrapolated" in text
    assert re.search(r"router would need 12\d% of a core", text)  # 15 x 21 chunks x 4 ms
    assert "Prompts pause other answers" in text
    assert [name for name, run in runs.items() if run["extrapolated"]] == ["2P1D"]
    assert runs["2P1D"]["size"] == 3
    assert runs["1P1D"]["verdict"] == "overloaded"
    assert "first_token_p50_ms" not in runs["1P1D"]


def test_a_low_rate_is_not_shown_as_zero(show):
    cluster = make_cluster(answer_len=30_001, max_running=1)  # an answer takes 300 s
    _, text, _ = show(make_planner(cluster, rate=1e-4))
    assert re.search(r"up to 0\.000\d\d? requests", text)


def test_a_file_that_fails_at_the_end_does_not_lose_the_result(tmp_path, capsys, short_simulations):
    report = Report(tmp_path / "plan.json")
    tmp_path.rmdir()
    with pytest.raises(SetupError, match=r"cannot write .*: No such file"):
        show_plan(make_planner(make_cluster()), report, {})
    assert "Recommended" in capsys.readouterr().out


def test_a_goal_that_is_far_off_the_chart_does_not_flatten_it(
    tmp_path, short_simulations, monkeypatch
):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    planner = make_planner(make_cluster(), rate=1e308, first_token_ms=1e308, max_workers=2)
    show_plan(planner, Report(plot_file=tmp_path / "plan.png"), {})
    assert all(max(*axes.get_xlim(), *axes.get_ylim()) < 10_000 for axes in figures[0].axes)


@pytest.mark.parametrize(
    ("goal", "reason"),
    [
        ({"first_token_ms": 99}, "only 0% of first tokens come in time (the p90 is 100 ms)"),
        ({"gap_ms": 9}, "only 0% of requests keep to the gap limit (a step takes 10 ms)"),
        ({"rate": 100, "max_workers": 3}, "--max-workers 3 is too few"),
        ({"rate": 100, "max_workers": 1}, "--max-workers 1 is too few"),
    ],
)
def test_a_goal_that_nothing_meets_is_explained(goal, reason, show):
    recommended, text, _ = show(make_planner(make_cluster(), **goal))
    assert recommended is None
    assert "No topology meets the goal" in text
    assert text.count(reason) == 2  # for aggregated, and for disaggregated


def test_prefill_costs_are_recovered_and_never_negative():
    def timed(length, seconds):
        return TimedPrompt(length, seconds, delay_s=0)

    lengths = [8, 100, 512, 2000]
    prompts = [timed(n, math.ceil(n / 512) * 0.02 + n * 1e-3 + n * n / 2 * 1e-6) for n in lengths]
    cost = PrefillCost.fit(prompts, chunk_size=512)
    assert (cost.step_s, cost.token_s, cost.pair_s) == pytest.approx((0.02, 1e-3, 1e-6))
    assert cost.chunk_s(0, 300) == pytest.approx(cost.chunk_s(0, 100) + cost.chunk_s(100, 200))

    rng = random.Random(0)
    for _ in range(20):
        cost = PrefillCost.fit([timed(n, rng.uniform(0.01, 1)) for n in lengths], chunk_size=512)
        assert min(cost.step_s, cost.token_s, cost.pair_s) >= 0
        assert cost.step_s + cost.chunk_s(0, 100) > 0


def test_decode_steps_are_averaged_interpolated_and_extended():
    steps = [TimedStep(1, seconds, 4, [count]) for seconds, count in [(1, 1), (2, 2), (3, 6)]]
    steps += [TimedStep(5, 6, 0, [1] * 5)] * 3
    steps += [TimedStep(2, 99, 0, [1, 1])]  # too few of its size to count
    cost = DecodeCost.fit(steps)
    assert cost.at(1) == (1, 2, 3, 4)
    assert cost.at(3) == (3, 4, 2, 2)
    assert cost.at(9) == (9, 10, 1, 0)


class ScriptedDriver:
    """Gives frames at set times. A frame is a string of job ids, and an upper-case one ends."""

    def __init__(self, frames):
        self._frames = iter(frames.items())

    def submit(self, jobs, with_handoff):
        self.open_job_ids = {job.id for job in jobs}
        return list(self.open_job_ids)

    def receive(self):
        time, letters = next(self._frames)
        self.open_job_ids -= {letter.lower() for letter in letters if letter.isupper()}
        outputs = [
            JobOutput(letter.lower(), [1, 2], "stop" if letter.isupper() else None)
            for letter in letters
        ]
        return Frame(time, outputs)

    def abort_all(self):
        pass


def test_a_wave_times_only_steps_without_prefill_and_divides_a_frame_of_two():
    driver = ScriptedDriver({10: "a", 20: "a", 30: "ab", 31: "ab", 35: "abaB", 38: "A"})
    steps = measure.time_wave(driver, [Job(id, [1], 9) for id in "ab"], with_handoff=False)
    assert [(step.batch_size, step.seconds) for step in steps] == [(2, 1), (2, 2), (2, 2), (1, 3)]
    assert steps[-1].token_counts == []


def test_the_measured_workers_have_their_own_cores_and_no_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12))
    settings = {"prefill.replicas": 3, "decode.replicas": 5, "decode.tensor_parallel": 2}
    settings |= {"prefill.threads": 1, "kv_cache.disk_path": str(tmp_path)}
    config = measured_config(load_config(flags=settings))
    roles = [config.role(role) for role in config.roles]
    assert [(role.replicas, role.threads) for role in roles] == [(1, 1), (1, 4)]
    assert [role.kv_cache.disk_path for role in roles] == [None, None]


def test_a_disk_tier_that_the_plan_turns_off_gets_no_warning(tiny, tmp_path):
    settings = tiny.settings | {"kv_cache.disk_path": str(tmp_path), "kv_cache.disk_gib": 3}
    config = measured_config(load_config(flags=settings))
    assert not [note for note in resolve(config, find_models(config)).notes if "disk" in note]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rate=0"], "--rate should be a finite number above 0"),
        (["--rate=nan"], "--rate should be"),
        (["--rate=inf"], "--rate should be"),
        (["--rate=1", "--gap-limit-ms=0"], "--gap-limit-ms should be"),
        (["--rate=1", "--attainment=90"], "such as 0.99"),
        (["--rate=1", "--plot=plan.txt"], "--plot writes"),
        (["--rate=1", "--prompts=prompts.txt", "--json=./prompts.txt"], "it is an input"),
        (["--rate=1", "--prompts=missing.txt"], "missing.txt"),
        (["--rate=1", "--prompts=prompts.txt", "--max-tokens=2"], "prompts.txt, line 2: .*prompt"),
        (["--rate=1", "--max-tokens=100000"], "line 1: .*100,?000"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(flags, cause, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("splitflash.assembly.models.Models.download", pytest.fail)
    (tmp_path / "prompts.txt").write_text("Hello.\n" + "long " * 5000)
    with pytest.raises(SetupError, match=cause):
        CliRunner().invoke(app, ["plan", tiny.model, *flags], catch_exceptions=False)
