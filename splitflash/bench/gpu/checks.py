"""Lists the parts, and the checks of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from splitflash.bench.gpu import (
    attention_speed,
    failover,
    family_ops,
    invariance,
    loads,
    models,
    ops,
    ranks,
    serving,
    speed,
    transport,
)
from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.random_drafters import DRAFTERS
from splitflash.bench.gpu.random_model import (
    FP8_BY_BLOCK,
    FP8_BY_CHANNEL,
    INT4_SYMMETRIC,
    INT4_WITH_ZERO_POINTS,
    Storage,
)
from splitflash.bench.gpu.results import Check
from splitflash.bench.gpu.steps import StepChecks
from splitflash.kernels.quantized import Fp8Activations

_PARTS_FOR_EVERY_DTYPE = ("kernels", "steps")


def checks_by_title(part: str, setups: Sequence[CheckSetup]) -> dict[str, Check]:
    """Return a part's checks. There is one setup for each dtype, and most parts take the first."""
    if part not in _PARTS_FOR_EVERY_DTYPE:
        setups = setups[:1]
    return {
        f"{name}, {setup.dtype_name}": check
        for setup in setups
        for name, check in checks_by_name(part, setup).items()
    }


def checks_by_name(part: str, setup: CheckSetup) -> dict[str, Check]:
    return PARTS[part](setup)


def _smoke(setup: CheckSetup) -> dict[str, Check]:
    return {"serves at all": partial(models.serves_at_all, setup)}


def _speed(setup: CheckSetup) -> dict[str, Check]:
    return {
        "step times": partial(speed.step_times, setup),
        "attention times": partial(attention_speed.attention_times, setup),
        "prefill times": partial(speed.prefill_times, setup),
        "penalized step times": partial(speed.penalized_step_times, setup),
    }


def _kernels(setup: CheckSetup) -> dict[str, Check]:
    comparisons: dict[str, Check] = {
        case.__name__.replace("_", " "): partial(ops.check_op, setup, case)
        for case in (*ops.CASES, *family_ops.CASES)
    }
    return comparisons | {"batch invariance": partial(invariance.check_row_ops, setup)}


def _steps(setup: CheckSetup) -> dict[str, Check]:
    steps = StepChecks(setup)
    return {
        "graphs against eager": steps.graphs_against_eager,
        "fast paths against plain": steps.fast_paths_against_plain,
        "overlap on against off": steps.overlap_on_against_off,
        "window pool against full": steps.window_pool_against_full,
        "hybrid against plain": steps.hybrid_against_plain,
        "as served": steps.as_served,
    }


def _loads(setup: CheckSetup) -> dict[str, Check]:
    return {
        "uneven attention": partial(ops.check_op, setup, loads.uneven_attention),
        "uneven lengths": partial(loads.uneven_lengths, setup),
        "prompts that end together": partial(loads.prompts_that_end_together, setup),
        "short prompts": partial(loads.short_prompts, setup),
        "penalized batch": partial(loads.penalized_batch, setup),
        "grammar": partial(loads.grammar, setup),
    }


def _quantized(setup: CheckSetup) -> dict[str, Check]:
    dense = partial(models.dense_against_reference, setup)
    experts = partial(models.experts_against_reference, setup)
    static = replace(FP8_BY_CHANNEL, fp8_activations=Fp8Activations(scale=0.02))
    return {
        "products by batch size": partial(ops.check_op, setup, ops.products_by_batch_size),
        "FP8 by channel": partial(dense, FP8_BY_CHANNEL),
        "FP8 by block": partial(dense, FP8_BY_BLOCK),
        "FP8 with a static scale": partial(dense, static),
        "weight-only FP8": partial(dense, replace(FP8_BY_BLOCK, fp8_activations=None)),
        "INT4 with zero points": partial(dense, INT4_WITH_ZERO_POINTS),
        "experts in INT4": partial(experts, INT4_SYMMETRIC),
        "experts in FP8": partial(experts, FP8_BY_BLOCK),
        "experts with a float32 router": partial(experts, Storage(has_float32_routers=True)),
    }


def _drafters(setup: CheckSetup) -> dict[str, Check]:
    return {
        method or "no drafter": partial(models.drafter_against_plain, setup, method)
        for method in (*DRAFTERS, None)
    }


def _targets(setup: CheckSetup) -> dict[str, Check]:
    return {
        f"{name} against plain": partial(models.target_against_plain, setup, shape)
        for name, shape in setup.family_shapes.items()
    }


def _ranks(setup: CheckSetup) -> dict[str, Check]:
    return {
        "collectives": partial(ranks.collectives, setup),
        "sharded steps": partial(ranks.sharded_steps, setup),
    }


def _transport(setup: CheckSetup) -> dict[str, Check]:
    return {"hand-off rate": partial(transport.hand_off_rate, setup)}


def _serving(setup: CheckSetup) -> dict[str, Check]:
    return {"1P1D": partial(serving.disaggregated_against_aggregated, setup)}


def _failover(setup: CheckSetup) -> dict[str, Check]:
    return {"killed prefill worker": partial(failover.killed_prefill_worker, setup)}


# A card may be at hand only for minutes. So the parts that tell the most come first, and `targets`,
# which compiles the most, comes last.
PARTS: dict[str, Callable[[CheckSetup], dict[str, Check]]] = {
    "smoke": _smoke,
    "speed": _speed,
    "kernels": _kernels,
    "steps": _steps,
    "loads": _loads,
    "quantized": _quantized,
    "transport": _transport,
    "ranks": _ranks,
    "serving": _serving,
    "failover": _failover,
    "drafters": _drafters,
    "targets": _targets,
}
