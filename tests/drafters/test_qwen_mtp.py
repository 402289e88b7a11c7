"""The MTP layer of Qwen3.5 and Qwen3-Next drafts as a plain torch version of it does."""

import pytest

from splitflash.config.speculative_config import parse_speculative_config
from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import hybrids, oracles, qwen_mtp
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PROMPT = random_prompt(37)
NUM_DRAFT_TOKENS = 3
NUM_NEW_TOKENS = 26


def save_with_mtp(folder, variant, **overrides):
    target = hybrids.save(folder, variant, **overrides)
    return target, qwen_mtp.add_layer(folder, target)


def settings(folder):
    return {"model": str(folder), "kv_cache.page_size": 16, "kv_cache.max_tokens": 256}


def mtp_settings(folder):
    return settings(folder) | {
        "speculative.model": "mtp",
        "speculative.num_speculative_tokens": NUM_DRAFT_TOKENS,
        "scheduler.prefill_chunk": 20,
    }


@pytest.mark.parametrize(
    ("variant", "decode_ranks"), [("wrapped-dense", 1), ("wrapped-moe-stacked", 1), ("next", 2)]
)
def test_draft_logits_match_plain_torch(tmp_path, monkeypatch, variant, decode_ranks):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    target, tensors = save_with_mtp(tmp_path, variant)
    answer = oracles.greedy(target, PROMPT, NUM_NEW_TOKENS)
    overrides = {"decode.tensor_parallel": decode_ranks, "speculative.lookup": True}
    with Rig(mtp_settings(tmp_path) | overrides, transport=NixlTransport) as rig:
        # A random layer's drafts are rejected. So every other step keeps three lookups instead,
        # whose draft KV the next step reads.
        rig.decode.engine.lookup_policy.choose = lambda requests, _: {
            request: tuple(answer[request.num_output_tokens :][:3])
            for request in requests
            if request.num_output_tokens % 5 == 1
        }
        spy = DraftSpy(rig)
        result = rig.generate(PROMPT, NUM_NEW_TOKENS)
        rig.assert_clean(fallbacks=0)
    assert result.prefill_stats.route == "disaggregated"
    assert result.tokens == answer

    assert max(result.trace) > 2
    qwen_mtp.check_draft_logits(spy, target, tensors, PROMPT + result.tokens)


@pytest.mark.parametrize(
    "config",
    [
        '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}',
        '{"method": "qwen3_5_mtp", "num_speculative_tokens": 2}',
        '{"model": "MODEL", "num_speculative_tokens": 2}',
    ],
)
def test_vllms_speculative_configs_select_it(tmp_path, config):
    save_with_mtp(tmp_path, "wrapped-dense")
    speculative = parse_speculative_config(config.replace("MODEL", str(tmp_path)))
    spec = Rig(settings(tmp_path) | speculative).decode.engine.runner.spec
    assert spec.drafter.methods[0] == "mtp"
    assert spec.limits.max_draft_tokens == 2


def test_a_layer_that_is_not_used_earns_advice_and_no_other_warning(tmp_path, caplog):
    save_with_mtp(tmp_path, "wrapped-moe-stacked", mtp_num_hidden_layers=1)
    assert Rig(settings(tmp_path)).decode.engine.runner.proposer is None
    (message,) = caplog.messages
    assert "--draft mtp" in message


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "saved without its MTP layer"),
        ({"mtp_num_hidden_layers": 0}, "has no MTP layer"),
        ({"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers to 2"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings to True"),
    ],
)
def test_a_checkpoint_without_a_layer_that_we_follow_is_refused(tmp_path, keys, named):
    hybrids.save(tmp_path, "wrapped-dense", **keys)
    with pytest.raises(SetupError, match=named):
        Rig(mtp_settings(tmp_path))
