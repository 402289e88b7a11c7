"""Saves small checkpoints with the `specforge` package, and the draft logits that it gives.

That package pins other versions of torch and transformers, but its models run with ours:

    .venv/bin/pip install --no-deps --target .venv-specforge specforge==0.2.0
    PYTHONPATH=.venv-specforge .venv/bin/python tests/data/exporters/record_specforge.py
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

HERE = Path(__file__).parent
TARGET = LlamaForCausalLM.from_pretrained(HERE.parent / "speculators" / "target")
RECORDED = load_file(HERE.parent / "speculators" / "expected.safetensors")
PROMPT = RECORDED["prompt"][None]
DRAFTS = RECORDED["drafts"][None]
NUM_DRAFTS = DRAFTS.shape[1]
MASK = 3
SHAPE = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 128,
}


def run_target(hidden_state_ids):
    """Return the prompt's aux hidden states, and the anchor followed by the recorded drafts."""
    output = TARGET(PROMPT, output_hidden_states=True)
    states = torch.cat([output.hidden_states[index] for index in hidden_state_ids], dim=2)
    return states, torch.cat([output.logits[:, -1:].argmax(dim=2), DRAFTS], dim=1)


def randomize(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(0, 0.3)
    return model.eval()


def save(name, config, model, **expected):
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    save_file(model.state_dict(), folder / "model.safetensors")
    save_file(expected, folder / "expected.safetensors")


def record_dspark():
    """Follow its training, where row k predicts the token k + 1 after the anchor.

    Its own `spec_generate` drops the anchor's row, which is not what it trained.
    """
    from specforge.modeling.draft import DSparkDraftModel

    # There is no flag for the confidence head, which then reads no token.
    heads = {"markov_rank": 8, "markov_head_type": "vanilla", "confidence_head_alpha": 1.0}
    config = SHAPE | {
        "architectures": ["DSparkDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "num_target_layers": 6,
        "block_size": NUM_DRAFTS,
        "dflash_config": heads
        | {
            "attention_mode": "gqa",
            "projector_type": "dspark",
            "mask_token_id": MASK,
            "target_layer_ids": [1, 3],
        },
    }
    model = randomize(DSparkDraftModel(Qwen3Config.from_dict(config)))
    states, tokens = run_target([2, 4])
    block = torch.full_like(DRAFTS, MASK)
    block[0, 0] = tokens[0, 0]
    hidden = model(
        position_ids=torch.arange(PROMPT.shape[1] + NUM_DRAFTS)[None],
        noise_embedding=TARGET.model.embed_tokens(block),
        target_hidden=states,
    )
    previous = tokens[:, :-1]
    backbone_logits = TARGET.lm_head(hidden)
    logits = model.apply_logits_head(backbone_logits, prev_token_ids=previous, hidden_states=hidden)
    confidence = model.predict_confidence(hidden, prev_token_ids=previous).sigmoid()
    expected = {"logits": logits, "backbone_logits": backbone_logits, "confidence": confidence}
    save("specforge-dspark", config, model, **{key: batch[0] for key, batch in expected.items()})


def record_eagle3(name, **keys):
    from specforge.modeling.draft import LlamaForCausalLMEagle3

    config = SHAPE | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config |= {"draft_vocab_size": SHAPE["vocab_size"]} | keys
    model = randomize(LlamaForCausalLMEagle3(LlamaConfig.from_dict(config)))
    target_ids = torch.randperm(SHAPE["vocab_size"])[: config["draft_vocab_size"]].sort().values
    model.d2t.copy_(target_ids - torch.arange(len(target_ids)))
    model.t2d.copy_(torch.isin(torch.arange(SHAPE["vocab_size"]), target_ids))
    states, tokens = run_target([2, 3, 3])  # 2, half the layers, and all but three
    hidden = model.project_hidden_states(states)
    logits = []
    for position in range(NUM_DRAFTS):
        input_ids = torch.cat([PROMPT[:, 1:], tokens[:, : position + 1]], dim=1)
        length = input_ids.shape[1]
        output = model.backbone(
            input_embeds=model.embed_input_ids(input_ids),
            hidden_states=hidden,
            cache_hidden=None,
            attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
            position_ids=torch.arange(length)[None],
        )
        logits.append(model.compute_logits(output)[0, -1])
        hidden = torch.cat([hidden, output[:, -1:]], dim=1)
    unlisted = torch.full((NUM_DRAFTS, SHAPE["vocab_size"]), -torch.inf)
    save(name, config, model, logits=unlisted.index_copy(1, target_ids, torch.stack(logits)))


if __name__ == "__main__":
    with torch.no_grad():
        record_dspark()
        record_eagle3("specforge-eagle3-qwen3-type", model_type="qwen3")
        narrower = {"hidden_size": 8, "target_hidden_size": 16, "draft_vocab_size": 20}
        record_eagle3("specforge-eagle3-narrower", model_type="llama", fc_norm=True, **narrower)
