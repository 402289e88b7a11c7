"""`--speculative-config` takes what the manuals of vLLM and TensorRT-LLM show, or says why not."""

import json
from pathlib import Path

import pytest

from splitflash.assembly.models import find_models
from splitflash.config import speculative_config
from splitflash.config.load import load_config
from splitflash.config.speculative_config import parse_speculative_config
from splitflash.errors import SetupError
from splitflash.messages import Constraints
from splitflash.models.checkpoint import Checkpoint
from tests.support.recorded import DATA
from tests.support.rig import Rig

EAGLE3 = {"method": "eagle3", "model": "a/b", "num_speculative_tokens": 3}
TRTLLM_EAGLE3 = {"decoding_type": "Eagle3", "speculative_model": "a/b", "max_draft_len": 3}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def settings_of(fields):
    """Return what the JSON of `fields` sets in the section `speculative`. It may set no other."""
    config = load_config(flags=parse_speculative_config(json.dumps(fields)))
    assert config.model_fields_set == {"speculative"}
    return config.speculative.model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (EAGLE3, EAGLE3),
        (TRTLLM_EAGLE3, EAGLE3),
        ({"speculative_model_dir": "a/b"}, {"model": "a/b"}),
        (EAGLE3 | {"revision": "v2"}, EAGLE3 | {"revision": "v2"}),
        (EAGLE3 | {"enable_adaptive_verification": False}, EAGLE3 | {"adaptive": False}),
        ({"method": None, "model": "a/b", "quantization": None}, {"model": "a/b"}),
        ({"model": "[ngram]"}, {"model": "ngram"}),
        ({"decoding_type": "NGram", "max_draft_len": 3}, NGRAM),
        ({"decoding_type": "SA", "max_draft_len": 3}, NGRAM),
        (NGRAM | {"method": "ngram_gpu"}, NGRAM),
        (NGRAM | {"method": "suffix"}, NGRAM),
        (TRTLLM_EAGLE3 | {"sa_config": {}}, EAGLE3 | {"lookup": True}),
        (
            {"decoding_type": "MTP", "max_draft_len": 3, "num_nextn_predict_layers": 3},
            {"method": "mtp", "num_speculative_tokens": 3},
        ),
        ({"attention_backend": "VANILLA"}, {"kv_layout": "dense"}),
        ({"attention_backend": "TRTLLM"}, {"kv_layout": "paired"}),
        ({"attention_backend": "AUTO"}, {"kv_layout": "auto"}),
    ],
)
def test_their_keys_become_our_settings(fields, settings, caplog):
    assert settings_of(fields) == settings
    assert not caplog.messages


@pytest.mark.parametrize(
    ("settings", "tuning"),
    [
        (EAGLE3, {"draft_tensor_parallel_size": 2, "max_model_len": 2048}),
        (EAGLE3, {"eagle3_one_model": True, "draft_len_schedule": {"4": 3, "8": 2}}),
        (EAGLE3, {"speculative_token_schedule": [[1, 64, 3]], "attention_backend": "FLASH_ATTN"}),
        (EAGLE3, {"use_dynamic_tree": True, "dynamic_tree_max_topK": 10}),
        (EAGLE3, {"rejection_sample_method": "standard", "parallel_drafting": False}),
        (NGRAM, {"prompt_lookup_min": 2, "prompt_lookup_max": 5}),
        (NGRAM, {"max_matching_ngram_size": 4, "is_public_pool": True}),
    ],
)
def test_one_log_line_names_the_keys_that_only_tune_their_speed(settings, tuning, caplog):
    assert settings_of(settings | tuning) == settings
    (message,) = caplog.messages
    assert "no effect" in message
    assert message.endswith(": " + ", ".join(tuning))


def test_a_drafters_revision_is_asked_of_its_repository_alone(monkeypatch):
    revisions = {}

    def find(name, revision=None):
        revisions[name] = revision
        return Checkpoint(name, DATA / ("eagle3" if name == "a/b" else "target"))

    monkeypatch.setattr(Checkpoint, "find", find)
    flags = parse_speculative_config(json.dumps(EAGLE3 | {"revision": "v2"}))
    find_models(load_config(flags=flags | {"model": "c/d", "revision": "v1"}))
    assert revisions == {"a/b": "v2", "c/d": "v1"}


@pytest.mark.parametrize(
    "fields",
    [
        NGRAM | {"prompt_lookup_min": 2, "prompt_lookup_max": 5},
        {"model": "[ngram]", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
        {"decoding_type": "NGram", "max_draft_len": 3, "max_matching_ngram_size": 4},
    ],
)
def test_their_ngram_examples_draft_by_lookups(fields):
    settings = parse_speculative_config(json.dumps(fields))
    rig = Rig(settings | {"model": str(DATA / "target"), "speculative.adaptive": False})
    # A bias towards one token makes the model repeat it, so every lookup is accepted.
    result = rig.generate([5] * 8, 9, constraints=Constraints(logit_bias={5: 100.0}))
    assert result.trace == [4, 4]


def test_the_threshold_of_a_suffix_automaton_has_no_effect(caplog):
    assert settings_of({"sa_config": {"threshold": 4}}) == {"lookup": True}
    assert caplog.messages[0].endswith(": sa_config.threshold")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{method: dflash}", "not JSON"),
        ("[]", "JSON object"),
        ('{"draft_len": 3}', "unknown key 'draft_len'"),
        ('{"temperature": null}', "unknown key 'temperature'"),
        ('{"tensor_parallel_size": 1}', "Did you mean draft_tensor_parallel_size"),
        ('{"attention_backend": "PAGED"}', "PAGED"),
        ('{"sa_config": 4}', "sa_config is an object"),
        ('{"max_draft_len": 3, "num_speculative_tokens": 4}', "two values"),
        ('{"rejection_sample_method": "synthetic"}', "rejection_sample_method.*changes answers"),
        ('{"use_relaxed_acceptance_for_thinking": true}', "for_thinking.*changes answers"),
        ('{"use_heterogeneous_vocab": true}', "use_heterogeneous_vocab.*tokenizer"),
        ('{"parallel_drafting": true}', "parallel_drafting"),
        ('{"target_layer_ids": [1, 2]}', "target_layer_ids.*config.json"),
    ],
)
def test_a_bad_speculative_config_is_refused_with_its_cause(text, cause):
    with pytest.raises(SetupError, match=cause):
        parse_speculative_config(text)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    keys = speculative_config.KNOWN_KEYS
    assert [key for key in keys if f"`{key}`" not in manual] == []
