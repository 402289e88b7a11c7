"""A smaller model with the target's tokenizer drafts its own greedy continuation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from tests.support import oracles
from tests.support.checkpoints import QWEN3_MOE, VOCAB, edited_copy, save_target
from tests.support.families import save_small_model
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy


def test_draft_logits_and_accepted_counts_match_transformers(settings_for):
    settings = settings_for("draft_model")
    oracle = AutoModelForCausalLM.from_pretrained(settings["speculative.model"])
    prompt = random_prompt(45)
    rig = Rig(settings | {"scheduler.prefill_chunk": 20})
    spy = DraftSpy(rig)
    result = rig.generate(prompt, 40)
    assert max(result.trace) == 4

    num_generated = 1
    # `max_tokens` may cut the last steps short, so they are left out.
    for logits, num_yielded in zip(spy.of(result)[:-2], result.trace, strict=False):
        context = prompt + result.tokens[:num_generated]
        drafts = oracles.greedy(oracle, context, 3)
        oracles.assert_logits_close(logits, oracles.logits(oracle, context + drafts[:-1])[-3:])
        pairs = zip(drafts, result.tokens[num_generated:], strict=False)
        is_accepted = [draft == token_id for draft, token_id in pairs]
        num_accepted = [*is_accepted, False].index(False)
        assert num_yielded == num_accepted + 1
        num_generated += num_yielded


def test_a_preempted_request_that_lacks_its_prompts_draft_kv_drafts_alike_after_a_cache_hit(
    settings_for,
):
    """The cache may have the same tokens' draft KV from a request whose drafter saw the prompt."""

    def draft_logits(*, is_cached):
        rig = Rig(settings_for("draft_model") | {"transfer.draft_kv": "off"})
        spy = DraftSpy(rig)
        prompt = random_prompt(10)
        if is_cached:
            rig.generate(prompt, 60, local=True)
        result = rig.submit(prompt, 60)
        rig.until(lambda: len(result.tokens) > 40)

        scheduler = rig.decode.scheduler
        plan = scheduler.plan

        def preempt_once_and_plan(*policies):
            scheduler.plan = plan
            scheduler.requeue(scheduler.running[0])
            return plan(*policies)

        scheduler.plan = preempt_once_and_plan
        rig.finish(result)
        assert scheduler.plan is plan, "the request was not preempted"
        return torch.cat(spy.of(result))

    assert torch.equal(draft_logits(is_cached=True), draft_logits(is_cached=False))


@pytest.mark.parametrize("vocab_size", [VOCAB - 20, VOCAB + 28])
def test_it_may_have_other_sizes_and_another_padding_of_its_head(tiny, tmp_path, vocab_size):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    save_target(tmp_path, "qwen2", vocab_size=vocab_size, hidden_size=32, **window)
    settings = {"speculative.model": str(tmp_path), "speculative.kv_layout": "unpaired"}
    prompt = [*random_prompt(40), VOCAB - 1]
    result = Rig(tiny.settings | settings).generate(prompt, 12)
    assert result.tokens == tiny.ref(prompt, 12)
    assert result.outputs[1].num_draft_tokens == 4
    assert result.prefill_stats.route == "disaggregated"


def test_it_may_have_experts(tiny, tmp_path):
    target = save_target(tmp_path / "target", "qwen3_moe", **QWEN3_MOE)
    save_small_model(target, tmp_path / "drafter")
    folders = {"model": str(tmp_path / "target"), "speculative.model": str(tmp_path / "drafter")}
    prompt = random_prompt(20)
    result = Rig(tiny.settings | folders).generate(prompt, 16)
    assert result.tokens == oracles.greedy(target, prompt, 16)
    assert max(result.trace) > 1


def test_another_tokenizer_is_refused(tiny, tmp_path):
    drafter = edited_copy(tiny.model, tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match=r"another model.*tokenizer"):
        Rig(tiny.settings | {"speculative.model": drafter})
