"""Step times beside their memory floor, and attention beside torch's. Slow is not a failure."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.bench.gpu.ops import scattered_batch
from splitflash.bench.gpu.stand import Stand
from splitflash.bench.gpu.steps import drive
from splitflash.engine.cache.memory import cache_bytes
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.messages import Job, SamplingOptions

_STEP_TARGET, _ATTENTION_TARGET = 1.35, 1.2
_USUAL_SAMPLING = SamplingOptions(0.6, top_k=20, top_p=0.95)


def step_times(stand: Stand) -> Iterator[str]:
    """The floor reads every matrix once, the head for the drafter too, and the batch's KV."""
    context, steps, batches = (4, 2, (1,)) if stand.rehearsing else (1024, 60, (1, 8, 32))
    length = context + (steps + 12 + batches[-1]) * stand.shape.block_size
    tokens = (length + 96) * batches[-1]
    spec = stand.spec(tokens=tokens, length=length, running=batches[-1], batch_tokens=4 * context)
    memory = torch.ones(1 << (16 if stand.rehearsing else 28), device=stand.device)
    rate = memory.nbytes / _seconds(stand, memory.sum)
    rate = max(rate, 2 * memory.nbytes / _seconds(stand, memory.clone))
    yield f"memory moves {rate / 1e9:.0f} GB/s"

    builder, token_bytes = stand.load(spec), cache_bytes(spec) / tokens
    if not stand.rehearsing:
        trial = builder.profile_memory()
        yield f"the default pools would hold {trial.available_bytes(0.9) / token_bytes:.0f} tokens"
    runner = builder.build(spec)
    for batch, sampling in [*((size, SamplingOptions()) for size in batches), (1, _USUAL_SAMPLING)]:
        seconds = _step_seconds(runner, batch, context, steps, sampling)
        floor = (_weight_bytes(stand) + batch * context * token_bytes) / rate
        kind = "sampled" if sampling.temperature else "greedy"
        figures = f"{kind} step of {batch}: {seconds * 1e3:.2f} ms, floor {floor * 1e3:.2f} ms"
        yield f"{figures}, {_ratio(seconds / floor, _STEP_TARGET if batch == 1 else None)}"


def attention_times(stand: Stand) -> Iterator[str]:
    long, many, block = (40, 2, 3) if stand.rehearsing else (4096, 32, stand.shape.block_size)
    for count, queries in ((1, 1), (1, block), (many, 1), (many, block), (1, long)):
        ours, theirs = _attention_seconds(stand, count, queries, long)
        figures = f"{count} x {queries} queries over {long} keys: {ours * 1e6:.0f} us"
        yield f"{figures}, SDPA {theirs * 1e6:.0f} us, {_ratio(ours / theirs, _ATTENTION_TARGET)}"


def _ratio(ratio: float, target: float | None) -> str:
    verdict = f" ({'within' if ratio <= target else 'OVER'} {target})" if target else ""
    return f"{ratio:.2f}x{verdict}"


def _step_seconds(
    runner: ModelRunner, batch: int, context: int, steps: int, how: SamplingOptions
) -> float:
    """From commit to commit, once every request decodes. So the host's share counts."""
    room = runner.spec.limits.max_model_len - context
    jobs = [Job(str(i), [5] * context, room, how, cache_salt=str(i)) for i in range(batch)]
    started, done, first = 0.0, 0, 0
    for emissions in drive(runner, jobs):
        done += sum(e.request.job is jobs[-1] for e in emissions)
        if done and not started:
            started, first = time.perf_counter(), done
        elif started and done >= first + steps:
            return (time.perf_counter() - started) / (done - first)
    raise RuntimeError("the requests ended before they were timed")


def _weight_bytes(stand: Stand) -> int:
    shape = stand.shape
    attention = 2 * (shape.heads + shape.num_kv_heads) * shape.head_dim
    layers = (shape.num_layers + shape.num_draft_layers) * (attention + 3 * shape.intermediate_size)
    context = shape.num_draft_layers * (shape.hidden_size + 2 * shape.num_kv_heads * shape.head_dim)
    return (layers + context + 2 * shape.vocab_size) * shape.hidden_size * stand.dtype.itemsize


def _attention_seconds(stand: Stand, count: int, queries: int, length: int) -> tuple[float, float]:
    """Over several layers, so that the cache of the GPU cannot hold the keys."""
    shape, layers = stand.shape, 1 if stand.rehearsing else 8
    batch = scattered_batch([(queries, length)] * count, 32, stand.device)
    cache = stand.random(
        batch.block_table.numel(), shape.num_kv_heads, layers, 2, 32, shape.head_dim
    )
    q = stand.random(count * queries, shape.heads, shape.head_dim)
    kv = stand.random(layers, 2, count, shape.num_kv_heads, length, shape.head_dim)

    def ours() -> list[Tensor]:
        return [stand.kernels.attention(q, cache, i, batch, True, None) for i in range(layers)]

    def theirs(q: Tensor) -> list[Tensor]:
        attend = partial(F.scaled_dot_product_attention, is_causal=queries == length)
        return [attend(q, k, v, enable_gqa=q.shape[1] != k.shape[1]) for k, v in kv]

    # For a block, SDPA gets no mask, and may also take a group's heads as more queries.
    heads = [shape.heads] + [shape.num_kv_heads] * (queries < length)
    peers = [partial(theirs, q.view(count, own, -1, shape.head_dim)) for own in heads]
    return _seconds(stand, ours) / layers, min(_seconds(stand, peer) for peer in peers) / layers


def _seconds(stand: Stand, work: Callable[[], object]) -> float:
    """The best of some turns, as graphs, so that launches cost nothing."""
    device, turns = stand.open_device(), []
    (replay,) = device.capture([work])
    rounds, repeats = (1, 1) if stand.rehearsing else (5, 10)
    for _ in range(rounds):
        device.download([])()
        started = time.perf_counter()
        for _ in range(repeats):
            replay()
        device.download([])()
        turns.append((time.perf_counter() - started) / repeats)
    return min(turns)
