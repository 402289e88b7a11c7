"""With Gemma 4's layers, a request holds and sends little beyond its full layers and a window."""

import pytest

from tests.support.checkpoints import save_target
from tests.support.rig import Rig, random_prompt

WINDOW = 1024
LENGTH = 8 * WINDOW
CHUNK = 512  # the default on a CPU
PAGE = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    sliding = {"use_sliding_window": True, "sliding_window": WINDOW}
    types = ["sliding_attention"] * 10 + ["full_attention"]
    save_target(
        folder,
        "qwen2",
        num_hidden_layers=11,
        layer_types=types,
        max_position_embeddings=2 * LENGTH,
        **sliding,
    )
    return str(folder)


def bytes_held(worker):
    caches = worker.engine.runner.caches
    usage = worker.status().cache_groups
    return sum(usage[group].pages_in_use * caches[group][0].nbytes for group in usage)


def test_at_eight_windows_a_request_holds_and_sends_within_a_tenth_of_its_need(model):
    settings = {"model": model, "speculative.model": "none", "kv_cache.page_size": PAGE}
    rig = Rig(settings, checked=False)
    caches = rig.decode.engine.runner.caches
    full_bytes = caches["target"][0].nbytes // PAGE  # for one token
    window_bytes = caches[f"target_window_{WINDOW}"][0].nbytes // PAGE
    assert window_bytes == 10 * full_bytes  # as in Gemma 4 31B
    needed = LENGTH * full_bytes + WINDOW * window_bytes

    result = rig.submit(random_prompt(LENGTH), 2 * PAGE)
    held = {"prefill": [], "lease": [], "decode": []}

    def has_finished():
        leases = rig.prefill._leases.values()
        is_prompt_done = any(lease.first_outputs for lease in leases)
        held["lease" if is_prompt_done else "prefill"].append(bytes_held(rig.prefill))
        held["decode"].append(bytes_held(rig.decode))
        return result.finish_reason

    rig.until(has_finished)
    rig.assert_clean()
    assert needed <= result.prefill_stats.target_bytes <= 1.1 * needed
    assert needed <= max(held["decode"]) <= 1.1 * needed
    assert needed <= max(held["lease"]) <= 1.1 * needed
    # A chunk's KV is written before its queries read it, so it needs room beside the window.
    assert needed <= max(held["prefill"]) - CHUNK * window_bytes <= 1.1 * needed
