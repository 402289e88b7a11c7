"""The loader names the tensors that nothing reads, and raises no false alarm.

In all other tests that warning is an error (see `tests/support/checkpoints.py`). So they assert its
absence for every model family, quantized format, drafter family, role and sharding that they load.
"""

import logging

import pytest
import torch

from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import mtp
from tests.support.checkpoints import WEIGHTS_LOG, add_tensors, edited_copy, save_target
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig

DECODE_ONLY = {"prefill.replicas": 0}


@pytest.fixture
def warnings(monkeypatch):
    """Collect the loader's warnings, instead of failing on them."""
    messages = []

    def collect(record):
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return False

    monkeypatch.setattr(WEIGHTS_LOG, "filters", [collect])
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    return messages


def with_extra_tensors(source, folder, *names):
    edited_copy(source, folder)
    add_tensors(folder, {name: torch.zeros(4) for name in names})
    return str(folder)


def unread_names(warning):
    return warning.partition("Unread: ")[2]


def test_the_warning_fails_any_other_test(tiny, tmp_path):
    model = with_extra_tensors(tiny.model, tmp_path, "model.layers.1.self_attn.sinks")
    with pytest.raises(AssertionError, match="sinks"):
        Rig(tiny.settings | {"model": model})


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_worker_names_an_extra_tensor_once(tiny, tmp_path, warnings, world_size):
    model = with_extra_tensors(tiny.model, tmp_path, "model.layers.1.self_attn.sinks")
    settings = tiny.settings | DECODE_ONLY | {"model": model, "decode.tensor_parallel": world_size}
    with Rig(settings, transport=NixlTransport):
        (warning,) = warnings
    assert warning.startswith(model)
    assert unread_names(warning) == "model.layers.1.self_attn.sinks"


def test_a_long_list_is_cut_short(tiny, tmp_path, warnings):
    names = [f"extra.{index:02}" for index in range(20)]
    model = with_extra_tensors(tiny.model, tmp_path, *names)
    Rig(tiny.settings | DECODE_ONLY | {"model": model})
    (warning,) = warnings
    assert unread_names(warning) == f"{', '.join(names[:8])} and 12 more"


def test_a_layer_that_the_config_leaves_out_is_named(tiny, tmp_path, warnings):
    model = edited_copy(tiny.model, tmp_path, num_hidden_layers=2)
    Rig(tiny.settings | DECODE_ONLY | {"model": model, "speculative.model": "none"})
    (warning,) = warnings
    assert unread_names(warning).startswith("model.layers.2.input_layernorm.weight, ")


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_only_decode_names_a_drafters_extra_tensor(settings_for, tmp_path, warnings, family):
    """A prefill worker reads only a part of the drafter, and must not report the rest."""
    settings = settings_for(family)
    key = "model" if family == "mtp" else "speculative.model"
    name = f"{mtp.LAYER_PREFIX}.extra.weight"
    rig = Rig(settings | {key: with_extra_tensors(settings[key], tmp_path, name)})
    assert rig.prefill
    assert [unread_names(warning) for warning in warnings] == [name]


@pytest.mark.parametrize("drafter", ["mtp", "none"])
def test_other_ranks_experts_and_an_mtp_layer_raise_no_alarm(glm, tmp_path, warnings, drafter):
    copies = [f"{mtp.LAYER_PREFIX}.{name}.weight" for name in ("embed_tokens", "shared_head.head")]
    settings = glm.settings | {
        "model": with_extra_tensors(glm.model, tmp_path, *copies),
        "speculative.model": drafter,
        "prefill.tensor_parallel": 2,
        "decode.tensor_parallel": 2,
    }
    with Rig(settings, transport=NixlTransport):
        assert warnings == []


def test_tensors_that_we_knowingly_ignore_raise_no_alarm(tmp_path, warnings):
    save_target(tmp_path / "tied", tie_word_embeddings=True)
    attention = "model.layers.0.self_attn"
    ignored = (
        f"{attention}.rotary_emb.inv_freq",
        f"{attention}.q_proj.input_scale",
        f"{attention}.k_scale",
        f"{attention}.v_proj.v_scale",
    )
    model = with_extra_tensors(tmp_path / "tied", tmp_path / "extra", *ignored)
    Rig({"model": model, "kv_cache.max_tokens": 256})
    assert warnings == []


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_models_saved_head_is_named_unless_it_is_the_embedding(tmp_path, warnings, is_copy):
    """transformers would use a head that differs, and so give other answers."""
    embedding = save_target(tmp_path, tie_word_embeddings=True).lm_head.weight.detach()
    add_tensors(tmp_path, {"lm_head.weight": embedding.clone() if is_copy else embedding + 1})
    Rig({"model": str(tmp_path), "kv_cache.max_tokens": 256} | DECODE_ONLY)
    expected = [] if is_copy else ["lm_head.weight"]
    assert list(map(unread_names, warnings)) == expected


def test_a_vocabulary_map_of_the_whole_vocabulary_raises_no_alarm(tiny, tmp_path, warnings):
    drafter = with_extra_tensors(tiny.draft, tmp_path, "d2t", "t2d")
    Rig(tiny.settings | {"speculative.model": drafter})
    assert warnings == []


@pytest.mark.parametrize("drafter", ["dflash", "eagle3"])
def test_the_default_model_and_the_bundled_drafters_raise_no_alarm(warnings, drafter):
    rig = Rig(DECODE_ONLY | {"kv_cache.max_tokens": 256, "speculative.model": drafter})
    assert rig.decode.engine.runner.proposer
    assert warnings == []
