"""A request to Gemma 4 holds and sends little beyond its full layers' KV and one window."""

import pytest

from tests.support import model_variants
from tests.support.rig import Rig, random_prompt

WINDOW = 1024
LENGTH = 8 * WINDOW
# These are one token's K and V in float32. As in Gemma 4 31B, a windowed layer has four times the
# heads of a full layer, of half the size.
WINDOW_BYTES = 5 * 2 * 4 * 16 * 4
FULL_BYTES = 1 * 2 * 1 * 32 * 4
NEEDED_BYTES = LENGTH * FULL_BYTES + WINDOW * WINDOW_BYTES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    model_variants.save(
        folder,
        "gemma4",
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 5 + ["full_attention"],
        sliding_window=WINDOW,
        num_key_value_heads=4,
        head_dim=16,
        num_global_key_value_heads=1,
        global_head_dim=32,
        max_position_embeddings=2 * LENGTH,
    )
    return str(folder)


def bytes_held(worker):
    caches = worker.engine.runner.caches
    usage = worker.status().cache_groups
    return sum(usage[group].pages_in_use * caches[group][0].nbytes for group in usage)


def serve_long_request(model, settings):
    """Return the bytes that were sent, and the most that were held in each stage."""
    base = {"model": model, "dtype": "float32", "speculative.model": "none"}
    rig = Rig(base | settings, checked=False)
    # The prompt ends inside a page, so that its window takes the most pages that it can.
    result = rig.submit(random_prompt(LENGTH + 1), 40)
    measured = {"prefill": 0, "lease": 0, "decode": 0}
    while not result.finish_reason:
        rig.tick()
        is_prompt_done = any(lease.first_outputs for lease in rig.prefill._leases.values())
        stage = "lease" if is_prompt_done else "prefill"
        measured[stage] = max(measured[stage], bytes_held(rig.prefill))
        measured["decode"] = max(measured["decode"], bytes_held(rig.decode))
    rig.assert_clean()
    return measured | {"sent": result.prefill_stats.target_bytes}


def test_at_eight_windows_both_workers_hold_and_send_within_a_tenth_of_the_need(model):
    measured = serve_long_request(model, {"scheduler.prefill_chunk": WINDOW // 8})
    for stage, num_bytes in measured.items():
        assert NEEDED_BYTES <= num_bytes <= 1.1 * NEEDED_BYTES, stage


def test_a_longer_chunk_costs_only_its_own_room_and_only_while_prefill_computes(model):
    """A chunk's KV is written before its queries read it, so it needs room beside the window."""
    chunk = 512  # the default on a CPU
    measured = serve_long_request(model, {"scheduler.prefill_chunk": chunk})
    measured["prefill"] -= chunk * WINDOW_BYTES
    for stage, num_bytes in measured.items():
        assert NEEDED_BYTES <= num_bytes <= 1.1 * NEEDED_BYTES, stage
