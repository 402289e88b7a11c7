"""The `speed` part: times steps against their memory floor, and attention against torch's SDPA.

A time over its target is marked in the report, and is no failure.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckSetup, running_jobs
from splitflash.bench.gpu.ops import scattered_batch
from splitflash.bench.gpu.sizes import SpeedSizes
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.kernels.interface import AttentionOptions
from splitflash.messages import Job, SamplingOptions

_MAX_STEP_RATIO = 1.35  # of one request's step to its memory floor
_MAX_ATTENTION_RATIO = 1.2  # of our attention to SDPA
_GREEDY = SamplingOptions()
_USUAL_SAMPLING = SamplingOptions(temperature=0.6, top_k=20, top_p=0.95)
_DEFAULT_MEMORY_FRACTION = 0.9


def step_times(setup: CheckSetup) -> Iterator[str]:
    """Time decode steps. Their floor is the time to read the weights and the batch's KV once."""
    sizes = setup.speed_sizes
    bytes_per_s = _memory_bandwidth(setup)
    yield f"memory moves {bytes_per_s / 1e9:.0f} GB/s"

    # No request may end while it is timed, even if all its drafts are accepted. The first one
    # already decodes while the other prompts are computed.
    max_running = max(sizes.batch_sizes)
    max_steps = sizes.num_steps + max_running + 12
    max_model_len = sizes.prompt_len + max_steps * setup.shape.draft_block_size
    num_cache_tokens = (max_model_len + 3 * PAGE_SIZE) * max_running
    spec = setup.engine_spec(
        num_cache_tokens=num_cache_tokens,
        max_model_len=max_model_len,
        max_running=max_running,
        max_batch_tokens=4 * sizes.prompt_len,
    )
    kv_bytes_per_token = cache_bytes(spec) / num_cache_tokens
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
        ratio = _format_ratio(step_s / floor_s, _MAX_STEP_RATIO if batch_size == 1 else None)
        yield (
            f"{kind} step of {batch_size}: {step_s * 1e3:.2f} ms, "
            f"floor {floor_s * 1e3:.2f} ms, {ratio}"
        )


def attention_times(setup: CheckSetup) -> Iterator[str]:
    """Time attention for plain decoding, for verifying drafts, and for a whole prompt."""
    seq_len = setup.speed_sizes.attention_seq_len
    large_batch_size = setup.speed_sizes.attention_batch_size
    num_verified = setup.shape.draft_block_size
    for batch_size, query_len in (
        (1, 1),
        (1, num_verified),
        (large_batch_size, 1),
        (large_batch_size, num_verified),
        (1, seq_len),
    ):
        paged_s = _time_paged_attention(setup, batch_size, query_len, seq_len)
        sdpa_s = _time_sdpa(setup, batch_size, query_len, seq_len)
        ratio = _format_ratio(paged_s / sdpa_s, _MAX_ATTENTION_RATIO)
        yield (
            f"{batch_size} x {query_len} queries over {seq_len} keys: {paged_s * 1e6:.0f} us, "
            f"SDPA {sdpa_s * 1e6:.0f} us, {ratio}"
        )


def _format_ratio(ratio: float, max_ratio: float | None) -> str:
    if max_ratio is None:
        return f"{ratio:.2f}x"
    verdict = "within" if ratio <= max_ratio else "OVER"
    return f"{ratio:.2f}x ({verdict} {max_ratio})"


def _memory_bandwidth(setup: CheckSetup) -> float:
    """Return the bytes per second of a read or of a copy, whichever is faster."""
    values = torch.ones(setup.speed_sizes.num_bandwidth_values, device=setup.device)
    read_rate = values.nbytes / _time_as_graph(setup, values.sum)
    copy_rate = 2 * values.nbytes / _time_as_graph(setup, values.clone)
    return max(read_rate, copy_rate)


def _time_step(
    runner: ModelRunner, sizes: SpeedSizes, batch_size: int, sampling: SamplingOptions
) -> float:
    """Return the seconds from commit to commit once every request decodes, so the host counts."""
    jobs = [
        Job(
            id=str(index),
            prompt_token_ids=[5] * sizes.prompt_len,
            max_tokens=runner.spec.limits.max_model_len - sizes.prompt_len,
            sampling=sampling,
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


def _time_paged_attention(
    setup: CheckSetup, batch_size: int, query_len: int, seq_len: int
) -> float:
    """Return the seconds that our kernel takes for one layer, on pages in a random order."""
    shape = setup.shape
    num_layers = setup.speed_sizes.attention_num_layers
    metadata = scattered_batch([(query_len, seq_len)] * batch_size, PAGE_SIZE, setup.device)
    num_pages = metadata.block_table.numel()
    cache = setup.random(num_pages, shape.num_kv_heads, num_layers, 2, PAGE_SIZE, shape.head_dim)
    queries = setup.random(batch_size * query_len, shape.num_heads, shape.head_dim)

    def attend() -> list[Tensor]:
        return [
            setup.kernels.attention(queries, cache, layer, metadata, AttentionOptions())
            for layer in range(num_layers)
        ]

    return _time_as_graph(setup, attend) / num_layers


def _time_sdpa(setup: CheckSetup, batch_size: int, query_len: int, seq_len: int) -> float:
    """Return the seconds that SDPA takes for one layer at its best, on contiguous K and V."""
    shape = setup.shape
    num_layers = setup.speed_sizes.attention_num_layers
    layers = setup.random(num_layers, 2, batch_size, shape.num_kv_heads, seq_len, shape.head_dim)
    is_prompt = query_len == seq_len

    def attend(queries: Tensor) -> list[Tensor]:
        is_grouped = queries.shape[1] != shape.num_kv_heads
        return [
            F.scaled_dot_product_attention(
                queries, keys, values, is_causal=is_prompt, enable_gqa=is_grouped
            )
            for keys, values in layers
        ]

    queries = setup.random(batch_size, shape.num_heads, query_len, shape.head_dim)
    layouts = [queries]
    if not is_prompt:
        # A decode gets no mask here, so the heads of a group may also pose as more queries.
        layouts.append(queries.view(batch_size, shape.num_kv_heads, -1, shape.head_dim))
    return min(_time_as_graph(setup, partial(attend, layout)) for layout in layouts) / num_layers


def _time_as_graph(setup: CheckSetup, work: Callable[[], object]) -> float:
    """Return the seconds that the work takes as a graph, in which launches cost nothing."""
    sizes = setup.speed_sizes
    device = setup.open_device()
    (replay,) = device.capture([work])

    def synchronize() -> None:
        wait_for_all_work = device.download([])
        wait_for_all_work()

    round_times_s = []
    for _ in range(sizes.num_rounds):
        synchronize()
        started_at = time.perf_counter()
        for _ in range(sizes.num_replays):
            replay()
        synchronize()
        round_times_s.append(time.perf_counter() - started_at)
    return min(round_times_s) / sizes.num_replays
