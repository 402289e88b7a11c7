"""The checks of the `speed` part that time whole steps."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckSetup, SkippedError, running_jobs
from splitflash.bench.gpu.comparison import make_prompt
from splitflash.bench.gpu.random_model import FP8_BY_BLOCK, FP8_BY_CHANNEL, Storage
from splitflash.bench.gpu.results import Figure, Finding
from splitflash.bench.gpu.sizes import SpeedSizes
from splitflash.bench.gpu.timing import time_as_graph
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec, FastPaths
from splitflash.messages import Constraints, Job, SamplingOptions

_MAX_STEP_RATIO = 1.25  # of one request's step to its memory floor
_MAX_PENALIZED_RATIO = 1.1  # of a penalized step to a plain one
_MIN_FP8_SPEED_UP = 1.3  # of prefill
_PENALTIES = Constraints(repetition_penalty=1.05, presence_penalty=0.1, frequency_penalty=0.1)
_GREEDY = SamplingOptions()
_USUAL_SAMPLING = SamplingOptions(temperature=0.6, top_k=20, top_p=0.95)
_DEFAULT_MEMORY_FRACTION = 0.9
_MIN_CARD_GB = 40


def step_times(setup: CheckSetup) -> Iterator[Finding]:
    """Time decode steps. Their floor is the time to read the weights and the batch's KV once."""
    _require_a_large_card(setup)
    sizes = setup.speed_sizes
    bytes_per_s = _memory_bandwidth(setup)
    yield Figure(name="memory bandwidth", value=bytes_per_s / 1e9, unit="GB/s")

    spec = _decode_spec(setup, max(sizes.batch_sizes))
    kv_bytes_per_token = cache_bytes(spec) / spec.cache.num_target_tokens
    builder = setup.load_weights(spec)
    if not setup.is_rehearsal:  # only CUDA says how much memory is free
        free_bytes = builder.profile_memory().available_bytes(_DEFAULT_MEMORY_FRACTION)
        yield f"the default pools would hold {free_bytes / kv_bytes_per_token:.0f} tokens"

    runner = builder.build(spec)
    cases = [(batch_size, _GREEDY) for batch_size in sizes.batch_sizes]
    cases.append((1, _USUAL_SAMPLING))
    for batch_size, sampling in cases:
        step_s = _time_step(runner, sizes, batch_size, sampling)
        kv_bytes = batch_size * sizes.prompt_len * kv_bytes_per_token
        floor_s = (_weight_bytes_per_step(setup) + kv_bytes) / bytes_per_s
        kind = "sampled" if sampling.temperature else "greedy"
        yield Figure(
            name=f"{kind} DFlash step of {batch_size}",
            value=step_s / floor_s,
            unit="times its memory floor",
            at_most=_MAX_STEP_RATIO if batch_size == 1 else None,
            detail=_two_times(step_s, floor_s),
        )


def penalized_step_times(setup: CheckSetup) -> Iterator[Figure]:
    """Time a batch in which every request has penalties against a plain one.

    Both sample, as Qwen2.5's own defaults do.
    """
    _require_a_large_card(setup)
    sizes = setup.speed_sizes
    cases = ((None, sizes.penalized_batch_size), ("dflash", max(sizes.batch_sizes)))
    for drafter, batch_size in cases:
        drafted = replace(setup, shape=replace(setup.shape, drafter=drafter))
        spec = _decode_spec(drafted, batch_size)
        runner = drafted.load_weights(spec).build(spec)
        plain_s = _time_step(runner, sizes, batch_size, _USUAL_SAMPLING)
        penalized_s = _time_step(runner, sizes, batch_size, _USUAL_SAMPLING, _PENALTIES)
        del runner
        gc.collect()  # the card may not hold two such models
        yield Figure(
            name=f"penalized step of {batch_size} with {drafter or 'no drafter'}",
            value=penalized_s / plain_s,
            unit="times a plain one",
            at_most=_MAX_PENALIZED_RATIO,
            detail=_two_times(penalized_s, plain_s),
        )


def prefill_times(setup: CheckSetup) -> Iterator[Figure]:
    """Time a long prompt with FP8 weights against the same in the model's dtype."""
    _require_a_large_card(setup)
    if not setup.has_fp8_arithmetic:
        raise SkippedError("it needs FP8 arithmetic, which came with sm89")
    unquantized_s = _time_prefill(setup, Storage())
    for scales, storage in (("channel", FP8_BY_CHANNEL), ("block", FP8_BY_BLOCK)):
        fp8_s = _time_prefill(setup, storage)
        yield Figure(
            name=f"FP8 prefill of {setup.speed_sizes.prefill_len}, scaled by {scales}",
            value=unquantized_s / fp8_s,
            unit=f"times the speed of {setup.dtype_name}",
            at_least=_MIN_FP8_SPEED_UP,
            detail=_two_times(fp8_s, unquantized_s),
        )


def _require_a_large_card(setup: CheckSetup) -> None:
    if not setup.is_rehearsal and torch.cuda.mem_get_info()[1] < _MIN_CARD_GB * 1e9:
        raise SkippedError(f"it needs a card of {_MIN_CARD_GB} GB")


def _two_times(seconds: float, baseline_s: float) -> str:
    return f"{seconds * 1e3:.2f} ms against {baseline_s * 1e3:.2f} ms"


def _decode_spec(setup: CheckSetup, max_running: int) -> EngineSpec:
    # No request may end while it is timed, even if all its drafts are accepted. The first one
    # already decodes while the other prompts are computed.
    sizes = setup.speed_sizes
    max_steps = sizes.num_steps + max_running + 12
    max_tokens_per_step = setup.shape.draft_block_size if setup.shape.drafter else 1
    max_model_len = sizes.prompt_len + max_steps * max_tokens_per_step
    return setup.engine_spec(
        num_cache_tokens=(max_model_len + 3 * PAGE_SIZE) * max_running,
        max_model_len=max_model_len,
        max_running=max_running,
        max_batch_tokens=4 * sizes.prompt_len,
    )


def _time_prefill(setup: CheckSetup, storage: Storage) -> float:
    """Return the seconds to a prompt's first token, in one chunk and without a drafter."""
    gc.collect()  # the card may not hold this model beside the last one
    sizes = setup.speed_sizes
    setup = replace(setup, shape=replace(setup.shape, storage=storage, drafter=None))
    spec = setup.engine_spec(
        num_cache_tokens=2 * sizes.prefill_len + 4 * PAGE_SIZE,
        max_model_len=sizes.prefill_len + 1,
        max_running=1,
        max_batch_tokens=sizes.prefill_len,
    )
    spec = replace(spec, fast_paths=FastPaths())
    runner = setup.load_weights(spec).build(spec, warm=False)
    times_s = []
    for _ in range(1 + sizes.num_rounds):  # the first one compiles
        job = Job("timed", make_prompt(0, sizes.prefill_len), max_tokens=1)
        # Each round has a new scheduler, and so an empty prefix cache.
        with running_jobs(runner, [job]) as steps:
            started_at = time.perf_counter()
            list(steps)
            times_s.append(time.perf_counter() - started_at)
    return min(times_s[1:])


def _memory_bandwidth(setup: CheckSetup) -> float:
    """Return the bytes per second of a read or of a copy, whichever is faster."""
    values = torch.ones(setup.speed_sizes.num_bandwidth_values, device=setup.device)
    read_rate = values.nbytes / time_as_graph(setup, values.sum)
    copy_rate = 2 * values.nbytes / time_as_graph(setup, values.clone)
    return max(read_rate, copy_rate)


def _time_step(
    runner: ModelRunner,
    sizes: SpeedSizes,
    batch_size: int,
    sampling: SamplingOptions,
    constraints: Constraints | None = None,
) -> float:
    """Return the seconds from commit to commit once every request decodes, so the host counts."""
    jobs = [
        Job(
            id=str(index),
            prompt_token_ids=[5] * sizes.prompt_len,
            max_tokens=runner.spec.limits.max_model_len - sizes.prompt_len,
            sampling=sampling,
            constraints=constraints,
            cache_salt=str(index),  # so that no two requests share pages
        )
        for index in range(batch_size)
    ]
    started_at = None
    num_timed_steps = 0
    with running_jobs(runner, jobs) as steps:
        for outputs in steps:
            # The last job starts last. With overlap, two of its steps may be committed at once.
            num_new_steps = sum(output.request.job is jobs[-1] for output in outputs)
            if started_at is not None:
                num_timed_steps += num_new_steps
                if num_timed_steps >= sizes.num_steps:
                    return (time.perf_counter() - started_at) / num_timed_steps
            elif num_new_steps:
                started_at = time.perf_counter()
    raise RuntimeError("the requests ended before they were timed")


def _weight_bytes_per_step(setup: CheckSetup) -> int:
    """Count every matrix once, and the LM head twice, since the drafter reads it too."""
    shape = setup.shape
    # Each of these counts rows of `hidden_size` values.
    q_rows = shape.num_heads * shape.head_dim
    kv_rows = 2 * shape.num_kv_heads * shape.head_dim
    output_rows = q_rows
    mlp_rows = 3 * shape.intermediate_size
    num_layers = shape.num_layers + shape.num_draft_layers
    layer_rows = num_layers * (q_rows + kv_rows + output_rows + mlp_rows)
    # The drafter projects the aux hidden states, and makes each layer's draft KV from the result.
    draft_kv_rows = shape.num_draft_layers * (shape.hidden_size + kv_rows)
    head_rows = 2 * shape.vocab_size
    return (layer_rows + draft_kv_rows + head_rows) * shape.hidden_size * setup.dtype.itemsize
