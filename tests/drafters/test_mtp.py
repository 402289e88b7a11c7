import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.generation.candidate_generator import MTPCandidateGenerator
from transformers.modeling_layers import MtpModel

from splitflash.assembly.models import find_models
from splitflash.config.load import load_config, parse_speculative_config
from splitflash.errors import SetupError
from tests.support import checkpoints, mtp
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PROMPTS = [random_prompt(length) for length in (2, 12, 16, 47)]


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
def test_drafts_match_generate_with_use_mtp(glm, monkeypatch, prompt):
    expected, propose = {}, MTPCandidateGenerator.get_candidates

    def watched(self, input_ids, *args, **options):
        candidates, logits = propose(self, input_ids, *args, **options)
        expected[input_ids.shape[1] - 1] = logits
        return candidates, logits

    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", watched)
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None, "use_mtp": True}
    output = mtp.oracle(glm.model).generate(ids, attention_mask=torch.ones_like(ids), **options)

    rig = Rig(glm.settings | {"speculative.num_speculative_tokens": 1})
    spy, result = DraftSpy(rig), rig.generate(prompt, 30)
    assert result.tokens == output[0, len(prompt) :][:30].tolist()
    ours = {position: logits for (_, position), logits in spy.logits.items()}
    assert list(ours) == [position for position, logits in expected.items() if logits is not None]
    for position, logits in ours.items():
        torch.testing.assert_close(logits, expected[position][0], atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_later_drafts_read_the_layers_own_output(glm):
    """`generate` makes one draft with a layer, so its layer is chained by hand."""
    target, prompt = mtp.oracle(glm.model), PROMPTS[1]
    layer, rig = MtpModel.from_pretrained(target).layers[0], Rig(glm.settings)
    spy, result = DraftSpy(rig), rig.generate(prompt, 8)
    tokens = torch.tensor([prompt[1:] + result.tokens[:1]])
    states = target.model(torch.tensor([prompt])).last_hidden_state
    for logits in spy.of(result)[0]:
        state = mtp.run_layer(layer, target, tokens, states)[:, -1:]
        torch.testing.assert_close(logits, target.lm_head(state)[0, 0], atol=2e-4, rtol=1e-4)
        tokens = torch.cat([tokens, logits.argmax().view(1, 1)], dim=1)
        states = torch.cat([states, state], dim=1)


def serve(settings, together):
    rig = Rig(settings, seed=1)
    run = rig.submit if together else rig.generate
    results = rig.finish(*[run(prompt, 40) for prompt in PROMPTS[1:]])
    rig.assert_clean()
    return rig, [(result.tokens, result.trace) for result in results]


def test_hand_off_overlap_and_padding_change_no_step(glm):
    _, plain = serve(glm.settings | {"prefill.replicas": 0}, together=False)
    busy = {"scheduler.overlap": True, "scheduler.pad_batches": True, "scheduler.prefill_chunk": 7}
    rig, ours = serve(glm.settings | busy, together=True)
    assert ours == plain
    assert {result.prefill_stats.route for result in rig.results.values()} == {"disaggregated"}
    assert {count for _, trace in plain for count in trace} == {1, 2, 3, 4}
    assert [tokens for tokens, _ in plain] == [glm.ref(prompt, 40) for prompt in PROMPTS[1:]]


def test_generation_only_leaves_the_layer_off_prefill(glm):
    rig, ours = serve(glm.settings | {"prefill.speculative.model": "none"}, together=True)
    _, full = serve(glm.settings, together=True)
    assert rig.prefill.engine.runner.draft_kv_writer is None
    assert [tokens for tokens, _ in ours] == [tokens for tokens, _ in full]
    assert ours != full
    assert max(count for _, trace in ours for count in trace) > 1


@pytest.mark.parametrize(
    "config",
    [
        '{"method": "mtp", "num_speculative_tokens": 2}',
        '{"decoding_type": "MTP", "num_nextn_predict_layers": 2}',
        '{"model": "MODEL", "max_draft_len": 2}',
    ],
)
def test_other_engines_ways_to_ask_for_it(glm, config):
    settings = parse_speculative_config(config.replace("MODEL", glm.model))
    spec = Rig({"model": glm.model} | settings).decode.engine.runner.spec
    assert (spec.drafter.methods[0], spec.limits.max_draft_tokens) == ("mtp", 2)


def test_a_layer_in_a_file_that_the_index_does_not_list(glm, tmp_path):
    glm.target.save_pretrained(tmp_path, max_shard_size="200KB")
    settings = glm.settings | {"model": str(tmp_path)}
    with pytest.raises(SetupError, match="saved without its MTP layer"):
        find_models(load_config(flags=settings))
    tensors = load_file(f"{glm.model}/model.safetensors")
    own = {name: x for name, x in tensors.items() if f"layers.{mtp.DEPTH}." in name}
    save_file(own, tmp_path / "mtp.safetensors")
    assert serve(settings, together=True)[1] == serve(glm.settings, together=True)[1]


def test_a_checkpoint_without_a_layer_that_we_follow_is_refused(tiny, glm, tmp_path):
    checkpoints.save_target(tmp_path / "bare", "glm4_moe", **checkpoints.GLM)
    several = checkpoints.edited_copy(glm.model, tmp_path / "several", num_nextn_predict_layers=2)
    for settings, named in (
        ({"model": tiny.model}, "has no MTP layer"),
        ({"model": str(tmp_path / "bare")}, "saved without its MTP layer"),
        ({"model": several}, "num_nextn_predict_layers"),
        ({"model": tiny.model, "speculative.model": glm.model}, "made for another model"),
    ):
        with pytest.raises(SetupError, match=named):
            Rig(glm.settings | settings)
