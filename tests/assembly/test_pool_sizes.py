"""How the KV cache is divided between full and window pools, at the shapes of published models.

No cache is allocated here. A real scheduler admits requests to the pools that were planned.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import Models, find_models
from splitflash.config.load import load_config
from splitflash.engine.cache.memory import cache_bytes, pool_bytes
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Scheduler
from splitflash.errors import SetupError
from splitflash.messages import Job

MANUAL = Path(__file__).parents[2] / "docs/configuration.md"
GIB = 1 << 30
GEMMA_SLIDING = {"window": 1024, "num_heads": 32, "num_kv_heads": 16, "head_dim": 256}
GEMMA_FULL = {"window": None, "num_heads": 32, "num_kv_heads": 4, "head_dim": 512}
OSS_FULL = {"window": None, "num_heads": 64, "num_kv_heads": 8, "head_dim": 64}
# Each model's attention layers, and its number of positions.
MODELS = {
    "Gemma 4 31B": (([GEMMA_SLIDING] * 5 + [GEMMA_FULL]) * 10, 262_144),
    "gpt-oss-120b": ([OSS_FULL | {"window": 128}, OSS_FULL] * 18, 131_072),
    "no windows": ([OSS_FULL] * 4, 131_072),
}


@pytest.fixture
def deploy(tiny):
    """Give a function that resolves an aggregated server: on a GPU with so many GiB, or a CPU."""
    base = {
        "model": tiny.model,
        "speculative.model": "none",
        "dtype": "bfloat16",
        "prefill.replicas": 0,
    }
    small = find_models(load_config(flags=base)).target

    def deploy(name, gib=None, settings=None, device="cuda"):
        attentions, max_positions = MODELS[name]
        layers = tuple(small.architecture.layers[0].with_attention(**each) for each in attentions)
        architecture = replace(small.architecture, layers=layers)
        target = replace(small, architecture=architecture, max_positions=max_positions)
        config = load_config(flags=base | (settings or {}))
        available_bytes = {"decode": int(gib * GIB)} if gib else None
        return resolve(config, Models(target, {}), device, available_bytes=available_bytes)

    return deploy


def pool_tokens(deployment):
    """Return the room in the window pool, and in the full pool."""
    pools = deployment.engines["decode"].cache.pools
    return tuple(pool.num_pages * pool.page_size for pool in pools)


def fill(deployment, length, remote_prefill=True):
    """Return a scheduler that has admitted as many requests of this length as it can."""
    spec = deployment.engines["decode"]
    scheduler = Scheduler(spec.limits, spec.cache)
    while not scheduler.waiting:
        job = Job(str(len(scheduler.running)), [0] * (length - 1), max_tokens=1)
        scheduler.add_request(Request(job, remote_prefill=remote_prefill))
        scheduler.admit()
    return scheduler


def num_at_once(deployment, length):
    return len(fill(deployment, length).running)


@pytest.mark.parametrize("max_model_len", [2048, 8192, 65_536])
def test_a_budget_holds_half_of_what_the_best_split_would_at_any_length(deploy, max_model_len):
    settings = {"max_model_len": max_model_len, "scheduler.max_running": 1024}
    deployment = deploy("Gemma 4 31B", 64, settings)
    assert 63.9 * GIB < cache_bytes(deployment.engines["decode"]) <= 64 * GIB
    for length in (512, 1024, 2048, max_model_len):
        request_bytes = (min(length, 1024) * 800 + length * 80) << 10
        # Pages are whole, and admission leaves a few free, which costs up to a tenth more.
        assert num_at_once(deployment, length) >= 0.9 * 0.5 * (64 * GIB // request_bytes)


@pytest.mark.parametrize(("gib", "fits"), [(27.9, False), (28.1, True), (36, True)])
def test_the_window_pool_gives_way_if_a_longest_request_then_fits(deploy, gib, fits):
    """Its full pages take 20 GiB, and the windows and chunks of a prompt take 8."""
    deployment = deploy("Gemma 4 31B", gib)
    assert (gib - 0.1) * GIB < cache_bytes(deployment.engines["decode"]) <= gib * GIB
    assert (deployment.max_length == 262_144) == fits
    assert any("fewer than max_model_len" in note for note in deployment.notes) != fits
    assert len(fill(deployment, deployment.max_length, remote_prefill=False).running) == 1


def test_a_cpus_default_grows_to_hold_a_longest_request(deploy):
    deployment = deploy("gpt-oss-120b", settings={"max_model_len": 32_768}, device="cpu")
    assert deployment.max_length == 32_768
    assert cache_bytes(deployment.engines["decode"]) < 2 * GIB  # equal pools would take 2.25


@pytest.mark.parametrize("prefix_reuse", [False, True])
def test_max_tokens_is_what_requests_of_any_length_hold_together(deploy, prefix_reuse):
    settings = {"kv_cache.max_tokens": 1 << 18, "kv_cache.prefix_reuse": prefix_reuse}
    deployment = deploy("Gemma 4 31B", settings=settings)
    equal = deploy("Gemma 4 31B", settings=settings | {"kv_cache.max_window_tokens": 1 << 18})
    num_window_tokens, num_full_tokens = pool_tokens(deployment)
    assert pool_tokens(equal) == (1 << 18, 1 << 18)
    assert num_full_tokens == 1 << 18 and num_window_tokens < 0.4 * num_full_tokens
    for length in (100, 1030, 4000, 50_000):
        assert num_at_once(deployment, length) == num_at_once(equal, length)
    assert not any("fill their window" in note for note in deployment.notes)


def test_max_window_tokens_leaves_the_rest_of_a_budget_to_the_full_pool(deploy):
    deployment = deploy("Gemma 4 31B", 64, {"kv_cache.max_window_tokens": 16_384})
    assert pool_tokens(deployment)[0] == 16_384
    assert 63.9 * GIB < cache_bytes(deployment.engines["decode"]) <= 64 * GIB
    assert f"about {num_at_once(deployment, 2000)} requests" in deployment.notes[0]


def test_too_few_window_tokens_are_refused_with_the_least_that_works(deploy):
    with pytest.raises(SetupError, match=r"max_window_tokens=10399 .* Raise it to 10400 "):
        deploy("Gemma 4 31B", 64, {"kv_cache.max_window_tokens": 10_399})
    deployment = deploy("Gemma 4 31B", 64, {"kv_cache.max_window_tokens": 10_400})
    assert len(fill(deployment, 262_144, remote_prefill=False).running) == 1


def test_max_window_tokens_without_a_window_pool_gets_a_note(deploy):
    deployment = deploy("no windows", 8, {"kv_cache.max_window_tokens": 1})
    assert "max_window_tokens has no effect" in deployment.notes[0]


@pytest.mark.parametrize(
    ("length", "setting"), [(2000, "kv_cache.max_window_tokens"), (50_000, "kv_cache.max_tokens")]
)
def test_the_pool_that_runs_out_is_the_one_reported(deploy, length, setting):
    scheduler = fill(deploy("Gemma 4 31B", 64), length)
    assert scheduler.limited_by == setting
    # These are `splitflash:kv_pages_in_use` and `splitflash:kv_pages`, which no load changes.
    num_in_use, num_pages = scheduler.kv_cache.usage()
    assert num_pages == scheduler.kv_cache.managers["full"].pool.num_pages
    assert 0.9 * num_pages < num_in_use <= num_pages


def test_the_manuals_table_of_splits_is_what_the_code_does(deploy):
    rows = re.findall(r"^\| (Gemma 4 31B|gpt-oss-120b) \| (.*) \|$", MANUAL.read_text(), re.M)
    assert len(rows) == 6
    for name, row in rows:
        setting, *cells = row.replace(",", "").split(" | ")
        settings = {"scheduler.max_running": 128}
        if setting != "Not set":
            settings["kv_cache.max_window_tokens"] = int(setting.split()[0])
        deployment = deploy(name, 64, settings)
        spec = deployment.engines["decode"]
        observed = [f"{pool_bytes(spec, pool) / GIB:.0f} GiB" for pool in spec.cache.pools]
        for length in (1024, 8192, 32_768, 131_072):
            fits = length <= deployment.max_length
            observed.append(str(num_at_once(deployment, length) if fits else 0))
        assert observed == cells, (name, setting)


def test_the_manuals_table_of_how_full_the_pools_get_is_what_the_code_does(deploy):
    rows = re.findall(r"^\| ([\d,]+) \| (\d+)% \| (\d+)% \| (\d+)% \|$", MANUAL.read_text(), re.M)
    assert len(rows) == 5
    deployment = deploy("Gemma 4 31B", 64, {"scheduler.max_running": 128})
    spec = deployment.engines["decode"]
    for length, *cells in rows:
        managers = fill(deployment, int(length.replace(",", ""))).kv_cache.managers
        shares = []
        bytes_in_use = 0
        for pool in spec.cache.pools:
            share = managers[pool.name].pool.num_in_use / pool.num_pages
            shares.append(share)
            bytes_in_use += share * pool_bytes(spec, pool)
        shares.append(bytes_in_use / cache_bytes(spec))
        assert [f"{100 * share:.0f}" for share in shares] == cells, length


def test_the_advice_for_longer_requests_keeps_the_window_pools_size(deploy):
    deployment = deploy("Gemma 4 31B", gib=12)
    window_tokens, _ = pool_tokens(deployment)
    assert any(f"set kv_cache.max_window_tokens={window_tokens}," in n for n in deployment.notes)
    settings = {"kv_cache.max_tokens": 64_000, "kv_cache.max_window_tokens": window_tokens}
    assert pool_tokens(deploy("Gemma 4 31B", 80, settings)) == (window_tokens, 64_000)


def test_equal_pools_may_be_smaller_than_a_long_prompt_needs(deploy):
    settings = {"kv_cache.max_tokens": 8192, "kv_cache.max_window_tokens": 8192}
    assert pool_tokens(deploy("Gemma 4 31B", 80, settings)) == (8192, 8192)
