from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from splitflash.errors import SetupError
from splitflash.transfer.handshake import common_groups
from tests.support.checkpoints import edited_copy, sliding_copy
from tests.support.rig import Rig


def peer_metadata(settings, role):
    rig = Rig(settings)
    return rig.workers[role].peer_metadata()


def with_one_weight_changed(source, folder):
    edited_copy(source, folder)
    tensors = load_file(folder / "model.safetensors")
    next(tensor for name, tensor in tensors.items() if "up_proj" in name)[7, 7] += 1e-3
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def test_peers_that_differ_are_refused_by_field(tiny, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    differences = {
        "target's dtype": {"dtype": "float16"},
        "target's quantization: int8 against none": {"quantization": "int8"},
        "target's page_size": {"kv_cache.page_size": 32},
        "target's weights": {"model": with_one_weight_changed(tiny.model, tmp_path / "a")},
        "target's config": {"model": edited_copy(tiny.model, tmp_path / "b", **rope)},
        "draft's weights": {
            "speculative.model": with_one_weight_changed(tiny.draft, tmp_path / "c")
        },
        "draft's window": {"speculative.window": 32},
        "draft's layout": {"speculative.kv_layout": "unpaired"},
    }
    ours = peer_metadata(tiny.settings, "decode")
    for named, settings in differences.items():
        with pytest.raises(SetupError, match=named):
            common_groups(peer_metadata(tiny.settings | settings, "prefill"), ours)
    with pytest.raises(SetupError, match="protocol_version"):
        common_groups(replace(ours, protocol_version=0), ours)


def test_peers_may_differ_in_pools_limits_and_k(tiny):
    others = {
        "kv_cache.max_tokens": 256,
        "scheduler.max_running": 3,
        "speculative.num_speculative_tokens": 1,
    }
    theirs = peer_metadata(tiny.settings | others, "prefill")
    assert common_groups(theirs, peer_metadata(tiny.settings, "decode")) == ["target", "draft"]


def test_the_groups_that_both_have_travel(tiny):
    ours = peer_metadata(tiny.settings, "decode")
    bare = peer_metadata(tiny.settings | {"prefill.speculative.model": "none"}, "prefill")
    assert common_groups(bare, ours) == ["target"]
    with pytest.raises(SetupError, match="the model's cache groups"):
        common_groups(bare, replace(ours, groups={"draft": ours.groups["draft"]}))


def test_peers_whose_layers_slide_differently_are_refused(tiny, tmp_path):
    sliding = sliding_copy(tiny.target, tmp_path, window=20, layer_ids=[1])
    prefill = peer_metadata(tiny.settings | {"model": sliding.model}, "prefill")
    with pytest.raises(SetupError, match=r"the model's cache groups.*target_window_20"):
        common_groups(prefill, peer_metadata(tiny.settings, "decode"))
