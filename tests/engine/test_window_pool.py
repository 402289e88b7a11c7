"""The scheduler never lets a query see a page that was freed, or lets a chunk run short of pages.

There is no model here. A stand-in for the device notes which text each token's KV was made from.
That is fast enough to try many schedules, in pools so small that freed pages are reused at once.
"""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from splitflash.assembly.pool_sizes import PoolSizer
from splitflash.engine.cache import pool_managers
from splitflash.engine.cache.pool import SCRATCH_PAGE
from splitflash.engine.cache.spec import CacheSpec, PoolSpec
from splitflash.engine.outputs import ChunkOutput, SampledTokens, StepOutput
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Scheduler
from splitflash.engine.spec import SchedulerLimits
from splitflash.messages import Job
from splitflash.models.cache_groups import CacheGroup, CacheKind

PAGE = 4
K = 2
MAX_LENGTH = 80


class SymbolicDevice:
    """Runs plans. A token's "KV" is the tuple of all tokens up to it."""

    def __init__(self, pools, rng):
        self._pools = pools
        self._rng = rng
        self._kv = {}  # by pool, page id and offset
        self._block_tables = {}  # by pool and slot
        self._token_ids = {}  # by slot

    def run(self, plan):
        for request in plan.new_requests:
            self._token_ids[request.slot] = [
                *request.job.prompt_token_ids,
                *request.output_token_ids,
            ]
            for pool in self._pools:
                self._block_tables[pool.name, request.slot] = []
        for update in plan.table_updates:
            self._block_tables[update.pool, update.slot][update.first_index :] = update.page_ids

        decodes = []
        for item in plan.decodes:
            token_ids = self._token_ids[item.slot]
            drafts = [self._rng.randrange(2) for _ in range(K)]
            self._forward(item.slot, token_ids + drafts, start=len(token_ids) - 1)
            decodes.append(self._sample(item.slot, accepted=drafts[: self._rng.randint(0, K)]))
        chunks = []
        for chunk in plan.chunks:
            self._forward(chunk.slot, self._token_ids[chunk.slot][: chunk.end], chunk.start)
            first_tokens = [self._sample(chunk.slot, [])] if chunk.samples_first_token else []
            chunks.append(ChunkOutput([], first_tokens))
        return StepOutput(decodes, chunks)

    def _sample(self, slot, accepted):
        token_ids = [*accepted, self._rng.randrange(2)]
        self._token_ids[slot] += token_ids
        return SampledTokens(token_ids)

    def _forward(self, slot, token_ids, start):
        for pool in self._pools:
            table = self._block_tables[pool.name, slot]
            for position in range(start, len(token_ids)):
                address = (pool.name, table[position // PAGE], position % PAGE)
                assert table[position // PAGE] != SCRATCH_PAGE
                self._kv[address] = tuple(token_ids[: position + 1])
            first_seen = max(0, start - pool.window + 1) if pool.window else 0
            for position in range(first_seen, len(token_ids)):
                address = (pool.name, table[position // PAGE], position % PAGE)
                assert self._kv.get(address) == tuple(token_ids[: position + 1])


def make_pool(window, num_pages, cached_window_interval=None):
    kind = CacheKind.WINDOW if window else CacheKind.FULL
    group = CacheGroup(f"group_{window}", kind, num_heads=1, head_dim=1, window=window)
    pool = PoolSpec(f"pool_{window}", (group,), PAGE, num_pages, window=window)
    return replace(pool, cached_window_interval=cached_window_interval)


def simulate(seed, seen):
    rng = random.Random(seed)
    limits = SchedulerLimits(
        max_batch_tokens=rng.choice([6, 20, 100]),
        prefill_chunk=rng.choice([1, 3, 4, 9]),
        max_running=6,
        max_model_len=MAX_LENGTH,
        max_draft_tokens=K,
        max_decode_tokens=K + 1,
        steps_in_flight=rng.choice([1, 2]),
    )
    windows = rng.choice([[1], [3], [8], [13], [None, 6], [None, 5, 14]])
    sizer = PoolSizer(dict.fromkeys([None, *windows], 1), PAGE, limits, True, None)
    # These are the smallest pools that a deployment makes for a request of any length.
    least = sizer.smallest_for(sizer.longest_request_pages)
    pools = []
    for window in windows:
        num_pages = least[window] + rng.choice([0, 0, 3, 30])
        interval = rng.choice([None, 8 * PAGE]) if window else None
        pools.append(make_pool(window, num_pages, interval))
    scheduler = Scheduler(limits, CacheSpec(tuple(pools), limits.max_positions))
    device = SymbolicDevice(pools, rng)

    text = [rng.randrange(2) for _ in range(MAX_LENGTH)]
    requests = []
    for number in range(10):
        prompt = text[: rng.randrange(50)] + [rng.randrange(2) for _ in range(rng.randint(1, 10))]
        requests.append(Request(Job(str(number), prompt, max_tokens=rng.randint(1, 20))))
    arrivals = deque(requests)
    in_flight = deque()
    while arrivals or scheduler.waiting or scheduler.running or in_flight:
        if arrivals and rng.random() < 0.3:
            scheduler.add_request(arrivals.popleft())
        step = scheduler.plan(lambda batch_size: DraftLength(K))
        assert step or in_flight or not (scheduler.waiting or scheduler.running), "deadlock"
        if step:
            in_flight.append((step, device.run(step.plan)))
        if in_flight and (not step or len(in_flight) == limits.steps_in_flight):
            scheduler.commit(*in_flight.popleft())

    assert all(request.num_output_tokens == request.job.max_tokens for request in requests)
    assert not any(manager.pool.num_in_use for manager in scheduler.kv_cache.managers.values())
    seen["prefix hits"] += sum(request.num_cached_tokens > 0 for request in requests)
    seen["preemptions"] += scheduler.num_preemptions


@pytest.mark.parametrize("num_seeds", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_every_query_sees_its_own_window_under_any_schedule(num_seeds, monkeypatch):
    # Otherwise all of these prompts would be tail, and no page would be evicted early.
    monkeypatch.setattr(pool_managers, "_PROMPT_TAIL_TOKENS", PAGE)
    seen = Counter()
    for seed in range(num_seeds):
        simulate(seed, seen)
    assert seen["prefix hits"] and seen["preemptions"]
