"""GLM-4.5's MTP layer drafts as it does in transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.generation.candidate_generator import MTPCandidateGenerator
from transformers.modeling_layers import MtpModel

from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.config.speculative_config import parse_speculative_config
from splitflash.errors import SetupError
from tests.support import checkpoints, mtp, oracles
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

PROMPTS = [random_prompt(length) for length in (12, 16, 47)]


def serve(settings, *, concurrently=True):
    """Answer the prompts, and return the rig, each answer's token ids, and each one's trace."""
    rig = Rig(settings, seed=1)
    start = rig.submit if concurrently else rig.generate
    results = rig.finish(*[start(prompt, 40) for prompt in PROMPTS])
    rig.assert_clean()
    return rig, [result.tokens for result in results], [result.trace for result in results]


@pytest.mark.parametrize("prompt", [random_prompt(2), *PROMPTS], ids=len)
def test_drafts_match_generate_with_use_mtp(glm, monkeypatch, prompt):
    expected_logits = {}  # by the anchor's position
    get_candidates = MTPCandidateGenerator.get_candidates

    def recording_get_candidates(self, input_ids, *args, **options):
        candidates, logits = get_candidates(self, input_ids, *args, **options)
        if logits is not None:
            expected_logits[input_ids.shape[1] - 1] = logits[0]
        return candidates, logits

    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", recording_get_candidates)
    input_ids = torch.tensor([prompt])
    output = mtp.oracle(glm.model).generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=30,
        do_sample=False,
        eos_token_id=None,
        use_mtp=True,
    )

    rig = Rig(glm.settings | {"speculative.num_speculative_tokens": 1})
    spy = DraftSpy(rig)
    assert rig.generate(prompt, 30).tokens == output[0, len(prompt) :][:30].tolist()
    logits_by_position = {position: logits for (_, position), logits in spy.logits.items()}
    assert list(logits_by_position) == list(expected_logits)
    oracles.assert_logits_close(logits_by_position, expected_logits)


@torch.no_grad()
def test_later_drafts_read_the_layers_own_output(glm):
    """`generate` makes only one draft token with a layer, so this test chains the layer itself."""
    prompt = PROMPTS[0]
    rig = Rig(glm.settings)
    spy = DraftSpy(rig)
    result = rig.generate(prompt, 8)

    target = mtp.oracle(glm.model)
    (layer,) = MtpModel.from_pretrained(target).layers
    token_ids = torch.tensor([prompt[1:] + result.tokens[:1]])
    hidden_states = target.model(torch.tensor([prompt])).last_hidden_state
    for logits in spy.of(result)[0]:
        output = mtp.run_layer(layer, target, token_ids, hidden_states)[:, -1:]
        oracles.assert_logits_close(logits, target.lm_head(output)[0, 0])
        token_ids = torch.cat([token_ids, logits.argmax().view(1, 1)], dim=1)
        hidden_states = torch.cat([hidden_states, output], dim=1)


def test_hand_off_overlap_and_padding_change_no_step(glm):
    _, lone_tokens, lone_traces = serve(glm.settings | {"prefill.replicas": 0}, concurrently=False)
    busy = {"scheduler.overlap": True, "scheduler.pad_batches": True, "scheduler.prefill_chunk": 7}
    rig, tokens, traces = serve(glm.settings | busy)
    assert tokens == lone_tokens == [glm.ref(prompt, 40) for prompt in PROMPTS]
    assert traces == lone_traces
    assert {result.prefill_stats.route for result in rig.results.values()} == {"disaggregated"}
    assert set().union(*traces) == {1, 2, 3, 4}


def test_a_prefill_worker_without_the_layer_changes_only_acceptance(glm):
    _, expected_tokens, usual_traces = serve(glm.settings)
    rig, tokens, traces = serve(glm.settings | {"prefill.speculative.model": "none"})
    assert rig.prefill.engine.runner.draft_kv_writer is None
    assert tokens == expected_tokens
    assert traces != usual_traces
    assert any(max(trace) > 1 for trace in traces)


@pytest.mark.parametrize(
    "config",
    [
        '{"method": "mtp", "num_speculative_tokens": 2}',
        '{"decoding_type": "MTP", "num_nextn_predict_layers": 2}',
        '{"model": "MODEL", "max_draft_len": 2}',
    ],
)
def test_other_engines_speculative_configs_select_it(glm, config):
    settings = parse_speculative_config(config.replace("MODEL", glm.model))
    spec = Rig({"model": glm.model} | settings).decode.engine.runner.spec
    assert spec.drafter.methods[0] == "mtp"
    assert spec.limits.max_draft_tokens == 2


def test_the_layer_is_found_in_a_file_that_the_index_does_not_list(glm, tmp_path):
    glm.target.save_pretrained(tmp_path, max_shard_size="200KB")
    settings = glm.settings | {"model": str(tmp_path)}
    with pytest.raises(SetupError, match="saved without its MTP layer"):
        find_models(load_config(flags=settings))

    tensors = load_file(f"{glm.model}/model.safetensors")
    layer = {name: tensor for name, tensor in tensors.items() if name.startswith(mtp.LAYER_PREFIX)}
    save_file(layer, tmp_path / "mtp.safetensors")
    _, tokens, traces = serve(settings)
    _, expected_tokens, expected_traces = serve(glm.settings)
    assert tokens == expected_tokens
    assert traces == expected_traces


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
