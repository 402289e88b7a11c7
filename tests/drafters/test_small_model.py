import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from tests.support import oracles
from tests.support.checkpoints import VOCAB, edited_copy, save_target
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy


@torch.no_grad()
def test_draft_logits_and_counts_match_transformers(tiny, settings_for):
    settings, prompt = settings_for("draft_model"), random_prompt(45)
    oracle = AutoModelForCausalLM.from_pretrained(settings["speculative.model"])
    rig = Rig(settings | {"scheduler.prefill_chunk": 20})
    spy, result, done = DraftSpy(rig), rig.generate(prompt, 40), 1
    for ours, count in zip(spy.of(result)[:-2], result.trace, strict=False):
        text = prompt + result.tokens[:done]
        drafts = oracles.greedy(oracle, text, 3)
        theirs = oracle(torch.tensor([text + drafts[:-1]])).logits[0, -3:]
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
        agree = [a == b for a, b in zip(drafts, result.tokens[done:], strict=False)]
        assert count == [*agree, False].index(False) + 1
        done += count
    assert max(result.trace) == 4


def test_a_blind_request_resumes_without_the_rows_of_one_that_saw_the_prompt(settings_for):
    def draft_logits(warm):
        rig = Rig(settings_for("draft_model") | {"transfer.draft_kv": "off"})
        spy, prompt, worker = DraftSpy(rig), random_prompt(10), rig.decode
        if warm:
            rig.generate(prompt, 60, local=True)
        result = rig.submit(prompt, 60)
        rig.until(lambda: len(result.tokens) > 40)
        plan = worker.scheduler.plan

        def preempt(choose_width):
            worker.scheduler.plan = plan
            worker.scheduler.requeue(worker.scheduler.running[0])
            return plan(choose_width)

        worker.scheduler.plan = preempt
        rig.finish(result)
        return torch.cat(spy.of(result))

    assert torch.equal(draft_logits(warm=True), draft_logits(warm=False))


@pytest.mark.parametrize("vocab_size", [VOCAB - 20, VOCAB + 28])
def test_another_shape_and_another_padding_of_the_head(tiny, tmp_path, vocab_size):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    save_target(tmp_path, "qwen2", vocab_size=vocab_size, hidden_size=32, **window)
    layout = {"speculative.model": str(tmp_path), "speculative.kv_layout": "unpaired"}
    result = Rig(tiny.settings | layout).generate([*random_prompt(40), VOCAB - 1], 12)
    assert result.tokens == tiny.ref(result.job.prompt_token_ids, 12)
    assert (result.outputs[1].num_draft_tokens, result.prefill_stats.route) == (4, "disaggregated")


def test_another_tokenizer_is_refused(tiny, tmp_path):
    edited_copy(tiny.model, tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match=r"another model.*tokenizer"):
        Rig(tiny.settings | {"speculative.model": str(tmp_path)})
