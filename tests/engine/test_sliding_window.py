"""A target's sliding-window layers hold, cache and send only their window's pages."""

from types import SimpleNamespace

import pytest
import torch

from splitflash.engine.cache.spec import pages_for
from splitflash.messages import Offer, SamplingOptions
from splitflash.transfer.nixl_agent import NixlTransport
from tests.conftest import greedy_reference
from tests.support import model_variants, oracles
from tests.support.checkpoints import BLOCK, save_target, sliding_copy
from tests.support.rig import Rig, random_prompt
from tests.support.spies import on_each_plan

PAGE = 16
WINDOW = 40
POOL = f"window_{WINDOW}"
GROUP = f"target_window_{WINDOW}"
AGGREGATED = {"prefill.replicas": 0}
SLIDING_LAYERS = {"some layers": [0, 2], "all layers": [0, 1, 2]}
# Gemma 4's windowed and full layers also differ in their KV shape.
with_gemma = pytest.mark.parametrize("sliding", [*SLIDING_LAYERS, "gemma4"], indirect=True)


@pytest.fixture(scope="module", params=list(SLIDING_LAYERS))
def sliding(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliding")
    if request.param == "gemma4":
        ref = greedy_reference(model_variants.save(folder, "gemma4", sliding_window=WINDOW))
    else:
        ref = sliding_copy(tiny.target, folder, WINDOW, SLIDING_LAYERS[request.param]).ref
    return SimpleNamespace(settings=tiny.settings | {"model": str(folder)}, ref=ref)


def most_pages_held(rig, result, pool):
    """Finish a request, and return the most pages that each worker had in use in a pool."""
    most = dict.fromkeys(rig.workers, 0)
    while not result.finish_reason:
        rig.tick()
        for role, worker in rig.workers.items():
            most[role] = max(most[role], worker.scheduler.kv_cache.managers[pool].pool.num_in_use)
    return most


def offered_indices(rig, group):
    runs = [run for message in rig.sent if isinstance(message, Offer) for run in message.runs]
    return [
        run.first_index + offset
        for run in runs
        if run.group == group
        for offset in range(len(run.page_ids))
    ]


def test_a_long_request_holds_and_transfers_only_its_windows_pages(tmp_path, monkeypatch):
    """The cache is far smaller than the request, and real NIXL moves the pages."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    window = 64
    chunk = 32
    sliding = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0}
    oracle = save_target(tmp_path, "qwen2", max_position_embeddings=2048, **sliding)
    settings = {
        "model": str(tmp_path),
        "kv_cache.page_size": PAGE,
        "kv_cache.max_tokens": 256,
        "scheduler.prefill_chunk": chunk,
    }
    rig = Rig(settings, transport=NixlTransport)
    prompt = random_prompt(2000)
    result = rig.submit(prompt, 40)
    most = most_pages_held(rig, result, "window_64")
    rig.assert_clean()

    assert result.tokens == oracles.greedy(oracle, prompt, 40)
    assert most["decode"] == pages_for(window, PAGE) + 1
    assert most["prefill"] == pages_for(window + chunk, PAGE) + 1
    window_pages = range((2000 - window + 1) // PAGE, pages_for(2000, PAGE))
    assert offered_indices(rig, "target_window_64") == list(window_pages)
    page_bytes = rig.decode.engine.runner.caches["target_window_64"][0].nbytes
    assert result.prefill_stats.target_bytes == len(window_pages) * page_bytes


def poison_free_pages(worker):
    """Overwrite the window pool's free pages, so that a read of one shows without its reuse."""
    free_page_ids = worker.scheduler.kv_cache.managers[POOL].pool._free
    worker.engine.runner.caches[GROUP][free_page_ids] = torch.nan


def num_rejections_across_an_edge(result):
    """Count the steps whose rejected drafts would have moved the window's start to a later page."""
    length = len(result.job.prompt_token_ids)
    count = 0
    for num_tokens in result.trace[:-1]:  # the answer's limit may cut the last step short
        first_page = max(0, length + num_tokens - WINDOW + 1) // PAGE
        count += first_page < (length + BLOCK - WINDOW + 1) // PAGE
        length += num_tokens
    return count


@with_gemma
@pytest.mark.parametrize("overlap", [False, True])
def test_lengths_around_the_window_equal_transformers(sliding, overlap):
    """Drafts are rejected across the edges of pages that are then freed, and reused by others."""
    settings = {
        "kv_cache.max_tokens": 12 * PAGE,
        "kv_cache.prefix_reuse": False,
        "scheduler.overlap": overlap,
    }
    rig = Rig(sliding.settings | settings, seed=0)
    on_each_plan(rig.decode, lambda plan: poison_free_pages(rig.decode))
    prompts = [random_prompt(length) for length in range(WINDOW - 1, WINDOW + BLOCK + 1)]
    results = rig.finish(*(rig.submit(prompt, 50) for prompt in prompts))
    rig.assert_clean()
    assert [result.tokens for result in results] == [sliding.ref(p, 50) for p in prompts]
    assert {1, 2} <= {count for result in results for count in result.trace}
    assert sum(map(num_rejections_across_an_edge, results)) >= len(results)


@with_gemma
@pytest.mark.parametrize("chunk", [7, WINDOW, 150])
def test_decode_gets_the_last_window_whatever_the_chunk_size(sliding, chunk):
    rig = Rig(sliding.settings | {"scheduler.prefill_chunk": chunk, "scheduler.overlap": True})
    prompt = random_prompt(500)
    result = rig.submit(prompt, 10)
    window_pages = list(range((500 - WINDOW + 1) // PAGE, 32))
    prefill_pool = rig.prefill.scheduler.kv_cache.managers[POOL].pool

    def has_offered_the_window():
        assert prefill_pool.num_in_use <= pages_for(WINDOW + 2 * chunk, PAGE) + 1
        return offered_indices(rig, GROUP)

    rig.until(has_offered_the_window)
    assert prefill_pool.num_in_use == len(window_pages)  # the lease holds no more than that
    decode_pool = rig.decode.scheduler.kv_cache.managers[POOL].pool
    assert decode_pool.num_in_use == len(window_pages)

    rig.finish(result)
    rig.assert_clean()
    assert result.tokens == sliding.ref(prompt, 10)
    assert offered_indices(rig, GROUP) == window_pages
    assert offered_indices(rig, "draft") == list(range(32))
    assert sum(isinstance(message, Offer) for message in rig.sent) >= 4  # the rest was streamed


def evict(rig, prompt, page_index):
    """Drop one page of a prompt from the window pool's prefix cache, and overwrite it."""
    manager = rig.decode.scheduler.kv_cache.managers[POOL]
    request = SimpleNamespace(token_ids=prompt, page_hashes=[], job=SimpleNamespace(cache_salt=""))
    page_id = manager.prefix_cache.lookup(request, page_index).page_id
    del manager.prefix_cache.entries[request.page_hashes[page_index]]
    manager.pool.uncache(page_id)
    rig.decode.engine.runner.caches[GROUP][page_id] = torch.nan


@with_gemma
@pytest.mark.parametrize(
    ("evicted", "num_hit_pages"),
    [([], 12), ([3, 8], 12), ([9], 9), ([11, 8], 8), ([10, 7, 4, 1], 1)],
)
def test_a_hit_ends_at_the_last_window_that_is_whole(sliding, evicted, num_hit_pages):
    rig = Rig(sliding.settings | AGGREGATED | {"scheduler.prefill_chunk": 20})
    prompt = random_prompt(12 * PAGE + 5)
    cold = rig.generate(prompt, 10)
    for page_index in evicted:
        evict(rig, prompt, page_index)
    warm = rig.generate(prompt, 10)
    assert warm.prefill_stats.cached_tokens == num_hit_pages * PAGE
    assert (warm.tokens, warm.trace) == (sliding.ref(prompt, 10), cold.trace)


def test_a_shared_system_prompt_outlives_the_text_after_it(sliding):
    rig = Rig(sliding.settings | AGGREGATED | {"kv_cache.max_tokens": 32 * PAGE})
    system_prompt = random_prompt(10 * PAGE)
    rig.generate(system_prompt + random_prompt(15 * PAGE), 2)
    rig.generate(random_prompt(17 * PAGE), 2)  # this evicts part of the first request's pages
    result = rig.generate(system_prompt + random_prompt(20), 2)
    assert result.prefill_stats.cached_tokens == len(system_prompt)


def test_a_full_cache_is_reported_as_full(sliding):
    rig = Rig(sliding.settings | AGGREGATED | {"kv_cache.max_tokens": 32 * PAGE})
    result = rig.submit(random_prompt(31 * PAGE), 10)
    rig.until(lambda: result.tokens)
    status = rig.decode.status()
    assert (status.pages_in_use, status.pages_total) == (32, 32)


def test_decode_pulls_only_the_window_pages_that_it_lacks(sliding):
    rig = Rig(sliding.settings)
    prompt = random_prompt(10 * PAGE + 3)
    first = rig.generate(prompt, 10)
    rig.sent.clear()
    second = rig.generate(prompt, 10)
    assert offered_indices(rig, GROUP) == [10]
    assert (second.tokens, second.trace) == (first.tokens, first.trace)


def test_the_first_position_of_the_window_travels_wherever_it_lies_in_its_page(sliding):
    rig = Rig(sliding.settings)
    for length in range(WINDOW + PAGE - 3, WINDOW + PAGE + 1):
        rig.sent.clear()
        prompt = random_prompt(length)
        assert rig.generate(prompt, 5).tokens == sliding.ref(prompt, 5)
        assert offered_indices(rig, GROUP)[0] == (length - WINDOW + 1) // PAGE


def test_choices_fork_from_the_window(sliding):
    rig = Rig(sliding.settings)
    prompt = random_prompt(100)
    rig.submit(prompt, 50, sampling=SamplingOptions(1.5, seed=0), siblings={"b": 1, "c": 2})
    choices = rig.finish(*rig.results.values())
    for seed, choice in enumerate(choices):
        alone = rig.generate(prompt, 50, sampling=SamplingOptions(1.5, seed=seed))
        assert (choice.tokens, choice.trace) == (alone.tokens, alone.trace)
    rig.assert_clean()


def test_a_window_that_no_request_can_outgrow_has_no_pool_of_its_own(sliding):
    rig = Rig(sliding.settings | {"max_model_len": WINDOW})
    assert list(rig.decode.scheduler.kv_cache.managers) == ["full"]
    assert rig.generate(random_prompt(20), 20).tokens == sliding.ref(random_prompt(20), 20)
