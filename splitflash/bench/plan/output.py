"""Shows a plan: what was measured, a table of topologies, the recommendation, and a chart."""

import math
import statistics
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from splitflash.bench.plan.search import Planner
from splitflash.bench.plan.simulation import Cluster
from splitflash.bench.plan.topology import Topology
from splitflash.bench.report import Column, Report, Run, print_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JSON_VERSION = 1
_BUSY_ROUTER = 0.7
_PLOTTED_LOADS = (0.02, 0.2, 0.4, 0.6, 0.75, 0.9)  # shares of a topology's saturated rate
_MAX_STRETCH = 10  # a goal's line that is further out would flatten the curves, and is left out
_OPAQUE = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # or a goal's line crosses a figure


def show_plan(planner: Planner, report: Report, method: dict[str, Any]) -> Topology | None:
    """Search, print the result, and return the recommended topology if there is one."""
    smallest = [planner.smallest_aggregated(), planner.smallest_disaggregated()]
    passing = [topology for topology in smallest if topology]
    recommended = planner.best(passing) if passing else None
    topologies = _topologies_to_show(planner.cluster, passing)
    runs = [_run(planner, topology) for topology in topologies]
    conclusion = _conclusion(planner, recommended, *smallest)

    goal = planner.goal
    document = method | asdict(goal)
    document |= {
        "version": _JSON_VERSION,
        "recommended": recommended.flag if recommended else None,
        "conclusion": conclusion,
        "workers": {role: shape.describe() for role, shape in planner.cluster.shapes.items()},
        "profile": asdict(planner.cluster.profile),
    }
    print(*_measurements(planner.cluster), sep="\n")
    print(
        f"\nPredicted for {goal.rate:g} requests a second, of which {goal.attainment * 100:g}% "
        f"must have a first token within {goal.first_token_limit_ms:g} ms and no gap over "
        f"{goal.gap_limit_ms:g} ms:"
    )
    columns: dict[str, Column] = {
        "Topology": "{name}",
        _size_heading(planner.cluster): "{size}",
        "First\ntoken\np50, ms": partial(_cell, "{first_token_p50_ms:.0f}"),
        "First\ntoken\np90, ms": partial(_cell, "{first_token_p90_ms:.0f}"),
        "Longest\ngap\np90, ms": partial(_cell, "{longest_gap_p90_ms:.0f}"),
        "Within\nlimits": partial(_cell, "{within_limits:.1%}"),
        "Max req/s\nwithin\nlimits": lambda run: _format_rate(run["max_rate"]),
        "Saturated\ntokens/s": "{saturated_tokens_per_s:.0f}",
        "Verdict": "{verdict}",
    }
    print_table(runs, columns)
    if any(topology.is_extrapolated for topology in topologies):
        print("* Extrapolated: only one worker of each role was measured.")
    print("", *conclusion, sep="\n", flush=True)
    # The files come last, so that a full disk does not cost the user the result.
    report.save(runs, document, partial(_draw, planner, topologies))
    return recommended


def _topologies_to_show(cluster: Cluster, passing: list[Topology]) -> list[Topology]:
    """Return those that were measured, those that pass, and each with one worker less."""
    shown = {Topology(0, 1), *passing}
    if cluster.profile.handoff:
        shown.add(Topology(1, 1))
    for num_prefill, num_decode in passing:
        if num_prefill > 1:
            shown.add(Topology(num_prefill - 1, num_decode))
        if num_decode > 1:
            shown.add(Topology(num_prefill, num_decode - 1))
    return sorted(shown, key=lambda each: (each.num_prefill > 0, each.num_workers, each))


def _run(planner: Planner, topology: Topology) -> Run:
    rate = planner.goal.rate
    mean_answer_len = statistics.mean(planner.cluster.profile.traffic.answer_lens)
    saturated_rate = planner.saturated_rate(topology)
    run: Run = {
        "name": _label(topology),
        "topology": topology.flag,
        "prefill_workers": topology.num_prefill,
        "decode_workers": topology.num_decode,
        "size": planner.size(topology),
        "extrapolated": topology.is_extrapolated,
        "verdict": _verdict(planner, topology),
        "tokens_per_s": min(rate, saturated_rate) * mean_answer_len,
        "max_rate": planner.max_rate(topology),
        "saturated_rate": saturated_rate,
        "saturated_tokens_per_s": saturated_rate * mean_answer_len,
    }
    # An overloaded topology has no latencies: they grow for as long as the traffic lasts.
    if planner.keeps_up(topology, rate):
        run |= asdict(planner.predict(topology, rate))
    return run


def _verdict(planner: Planner, topology: Topology) -> str:
    if planner.meets_goal(topology):
        return "ok"
    if not planner.keeps_up(topology, planner.goal.rate):
        return "overloaded"
    prediction = planner.predict(topology, planner.goal.rate)
    if prediction.within_first_token_limit < prediction.within_gap_limit:
        return "first token"
    return "gaps"


def _label(topology: Topology) -> str:
    return f"{topology} *" if topology.is_extrapolated else str(topology)


def _cell(template: str, run: Run) -> str:
    return "-" if run["verdict"] == "overloaded" else template.format(**run)


def _size_heading(cluster: Cluster) -> str:
    if cluster.shapes["decode"].device == "cuda":
        return "GPUs"
    return "Cores" if all(shape.num_threads for shape in cluster.shapes.values()) else "Ranks"


def _format_rate(rate: float) -> str:
    """Keep two significant digits of a low rate, which a large model on a CPU has."""
    return f"{rate:.2g}" if 0 < rate < 0.1 else f"{rate:.2f}"


def _measurements(cluster: Cluster) -> list[str]:
    profile = cluster.profile
    traffic = profile.traffic
    prompt_len = statistics.median_low(traffic.prompt_lens)
    num_cached = min(traffic.num_cached_tokens, prompt_len - 1)
    kinds = {"prefill": "prefill", "decode": "decode or aggregated"}
    workers = [
        f"{shape.describe()} for each {kinds[role]} worker"
        for role, shape in cluster.shapes.items()
    ]
    num_computed = prompt_len - num_cached
    prefill = (profile.handoff or profile.local).prefill
    limits = cluster.shapes["prefill" if profile.handoff else "decode"].limits
    num_steps = math.ceil(num_computed / min(limits.prefill_chunk, limits.max_batch_tokens))
    prefill_s = num_steps * prefill.step_s + prefill.chunk_s(num_cached, num_computed)
    lines = [
        f"Workers   {', and '.join(workers)}",
        f"Prompts   {len(traffic.prompt_lens)}, with a median of {prompt_len} tokens, "
        f"{num_cached} of them cached",
        f"Answers   {len(traffic.answer_lens)}, with a mean of "
        f"{statistics.mean(traffic.answer_lens):.0f} tokens",
        f"Prefill   {prefill_s * 1e3:.0f} ms for the median prompt",
    ]
    if handoff := profile.handoff:
        lines.append(
            f"Hand-off  {handoff.bytes_per_token * num_computed / 2**20:.1f} MiB of KV, which "
            f"adds {handoff.delay_s(prompt_len) * 1e3:.0f} ms to the first token"
        )
    points = profile.decode.points
    for step in sorted({points[0], points[-1]}):
        lines.append(
            f"Decode    {step.seconds * 1e3:.1f} ms a step at a batch of {step.batch_size:.0f}, "
            f"and {step.tokens_per_request:.2f} tokens a step for each request"
        )
    router = profile.router
    lines.append(
        f"Router    {router.request_s * 1e3:.1f} ms a request, and {router.chunk_s * 1e3:.2f} ms "
        "a chunk"
    )
    return lines


def _conclusion(
    planner: Planner,
    recommended: Topology | None,
    aggregated: Topology | None,
    disaggregated: Topology | None,
) -> list[str]:
    lines = ["No topology meets the goal."]
    if recommended:
        lines = _recommendation(planner, recommended)
    if not aggregated:
        lines.append(f"Aggregated: {_why_none(planner, Topology(0, 1))}")
    if not planner.cluster.profile.handoff:
        lines.append("Disaggregated: not considered, since prefill.replicas is 0.")
    elif not disaggregated:
        lines.append(f"Disaggregated: {_why_none(planner, Topology(1, 1))}")
    return lines


def _recommendation(planner: Planner, topology: Topology) -> list[str]:
    flags = [f"--topology {topology.flag}"]
    for role, shape in planner.cluster.shapes.items():
        has_workers = role == "decode" or topology.num_prefill
        if has_workers and shape.device == "cpu" and shape.num_threads:
            flags.append(f"--set {role}.threads={shape.num_threads}")
    basis = ", which is extrapolated" if topology.is_extrapolated else ""
    roles = ""
    if topology.num_prefill:
        roles = f" ({topology.num_prefill} prefill and {topology.num_decode} decode)"
    lines = [
        f"Recommended: {topology}{roles}{basis}. It keeps to the limits up to "
        f"{_format_rate(planner.max_rate(topology))} requests a second.",
        f"Serve it with your flags and: {' '.join(flags)}",
    ]
    router_busy = planner.predict(topology, planner.goal.rate).router_busy
    if router_busy > _BUSY_ROUTER:
        lines.append(
            f"Its router would need {router_busy:.0%} of a core, and can use only one. "
            "Divide the rate among several servers, and plan for one of them."
        )
    return lines


def _why_none(planner: Planner, smallest: Topology) -> str:
    """Say why no topology of this one's kind meets the goal."""
    goal = planner.goal
    idle = planner.when_idle(smallest)
    if idle.within_limits < goal.attainment:
        if idle.within_first_token_limit < idle.within_gap_limit:
            miss = f"only {idle.within_first_token_limit:.0%} of first tokens come in time"
            figure = f"the p90 is {idle.first_token_p90_ms:.0f} ms"
        else:
            miss = f"only {idle.within_gap_limit:.0%} of requests keep to the gap limit"
            figure = f"a step takes {idle.longest_gap_p90_ms:.0f} ms"
        return (
            f"even on idle workers, {miss} ({figure}), so more workers cannot help. "
            "Raise the limit, or give each worker more threads or GPUs."
        )
    reason = f"--max-workers {goal.max_workers} is too few."
    if not smallest.num_prefill:
        largest = Topology(0, goal.max_workers)
        if _verdict(planner, largest) == "gaps":
            reason += " Prompts pause other answers. A lower scheduler.max_batch_tokens helps."
    return reason


def _draw(planner: Planner, topologies: list[Topology], figure: "Figure") -> None:
    """Draw each topology's highest rate, and how its two latencies grow with the rate."""
    goal = planner.goal
    rate_axes, first_token_axes, gap_axes = figure.subplots(1, 3)
    for row, topology in enumerate(topologies):
        max_rate = planner.max_rate(topology)
        bar = rate_axes.barh(row, max_rate)
        rate_axes.bar_label(bar, [_format_rate(max_rate)], padding=3, bbox=_OPAQUE)
        rates = [load * planner.saturated_rate(topology) for load in _PLOTTED_LOADS]
        # With these points, a line agrees with the table, and crosses a limit where its bar ends.
        rates += [rate for rate in (max_rate, goal.rate) if planner.keeps_up(topology, rate)]
        rates.sort()
        predictions = [planner.predict(topology, rate) for rate in rates]
        first_token_axes.plot(rates, [each.first_token_p90_ms for each in predictions], ".-")
        gap_axes.plot(rates, [each.longest_gap_p90_ms for each in predictions], ".-")
    rate_axes.set_yticks(range(len(topologies)), map(_label, topologies))
    rate_axes.invert_yaxis()
    rate_axes.set(title="Max rate within limits", xlabel="Requests/s (*: extrapolated)")
    first_token_axes.set(title="First token, p90, ms", xlabel="Requests/s")
    gap_axes.set(title="Longest gap, p90, ms", xlabel="Requests/s (dashed: the goal)")
    goal_style: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
    for axes in (rate_axes, first_token_axes, gap_axes):
        if goal.rate <= _MAX_STRETCH * axes.get_xlim()[1]:
            axes.axvline(goal.rate, **goal_style)
    rate_axes.margins(x=0.25)
    limits_ms = {first_token_axes: goal.first_token_limit_ms, gap_axes: goal.gap_limit_ms}
    for axes, limit_ms in limits_ms.items():
        if limit_ms <= _MAX_STRETCH * axes.get_ylim()[1]:
            axes.axhline(limit_ms, **goal_style)
        axes.set_ylim(bottom=0)
