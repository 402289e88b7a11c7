"""Saves small checkpoints with the `speculators` package, and the draft logits that it gives.

That package caps transformers, so this runs in an environment of its own:

    python3 -m venv .venv-speculators && .venv-speculators/bin/pip install speculators==0.9.0
    .venv-speculators/bin/python tests/data/speculators/record.py
"""

import json
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, LlamaForCausalLM

VOCAB, REDUCED, DEPTH, PROMPT, DRAFTS = 48, 20, 6, 37, 3
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 128,
}
BLOCK = {"aux_hidden_state_layer_ids": [0, 3, DEPTH], "mask_token_id": 3, "block_size": DRAFTS + 1}
SPARK = BLOCK | {"block_size": DRAFTS, "markov_rank": 8, "aux_hidden_state_layer_ids": [2, 3, 4]}
SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 4, "selector_rank": 8, "selector_top_k": 5}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention"]}
# The model's class, its settings, and those of its layers.
CASES = {
    "dflash": (DFlashDraftModel, BLOCK, {}),
    "dflash-reduced": (
        DFlashDraftModel,
        BLOCK | {"draft_vocab_size": REDUCED},
        {"model_type": "llama"},
    ),
    "dflash2": (DFlash2DraftModel, BLOCK | SELECTOR, {}),
    "dspark": (DSparkDraftModel, SPARK, {}),
    "dspark-gated": (
        DSparkDraftModel,
        SPARK | {"markov_head_type": "gated", "draft_vocab_size": REDUCED},
        {},
    ),
    "dspark-rnn": (
        DSparkDraftModel,
        SPARK | {"markov_head_type": "rnn", "confidence_head_with_markov": False},
        {},
    ),
    "dspark-unshifted": (DSparkDraftModel, SPARK | BLOCK | {"sample_from_anchor": False}, {}),
    "eagle3": (Eagle3DraftModel, {"draft_vocab_size": REDUCED}, {"model_type": "llama"}),
    "eagle3-norms": (
        Eagle3DraftModel,
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
        {},
    ),
    "eagle3-taps": (
        Eagle3DraftModel,
        {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [0, 2, 4, DEPTH]},
        {},
    ),
    "eagle3-window": (Eagle3DraftModel, {}, WINDOW),
}


@torch.no_grad()
def randomize(model):
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(0, 1 if "embed" in name or "w1" in name else 0.3)


def states_of(target, tokens):
    """As vLLM gives them to this package: the last is from before the final norm."""
    before = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0]))
    states = target(tokens, output_hidden_states=True).hidden_states
    hook.remove()
    return [*states[:-1], before[0]]


def make(model_class, settings, layer):
    eagle = model_class is Eagle3DraftModel
    layer = SHAPE | {"model_type": "qwen3", "num_hidden_layers": 1 if eagle else 2} | layer
    config = model_class.config_class(
        transformer_layer_config=AutoConfig.for_model(**layer, attn_implementation="eager"),
        speculators_config=SpeculatorsConfig(
            algorithm=model_class.config_class().speculators_model_type,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path="target", architectures=["LlamaForCausalLM"]),
        ),
        **{"draft_vocab_size": VOCAB} | settings,
    )
    model = model_class(config).eval()
    randomize(model)
    ids = torch.randperm(VOCAB)[: config.draft_vocab_size].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(len(ids)))
    model.load_verifier_weights()
    return model, ids


def watch(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(output[0]))
    return seen


def eagle_guesses(model, states, tokens):
    """Its row i takes the state i and the token i + 1."""
    taps = model.target_layer_ids or [2, DEPTH // 2, DEPTH - 3]
    logits = watch(model.lm_head)
    model(
        hidden_states=torch.cat([states[i][:, :-1] for i in taps], dim=2),
        input_ids=tokens[:, 1:],
        document_ids=torch.zeros_like(tokens[:, 1:]),
        ttt_steps=DRAFTS,
    )
    return {"logits": torch.stack([step[PROMPT - 1] for step in logits])}


def block_guesses(model, states, tokens):
    hidden, logits, *_ = model._backbone_forward(
        hidden_states=torch.cat([states[i] for i in model.target_layer_ids], dim=2),
        input_ids=tokens,
        loss_mask=(torch.arange(tokens.shape[1]) == PROMPT)[None],
        verifier_last_hidden_states=states[-1],
        document_ids=torch.zeros_like(tokens),
        max_anchors=1,
    )
    hidden, logits = hidden[:, -DRAFTS:], logits[:, -DRAFTS:]
    previous, guesses = tokens[:, PROMPT : PROMPT + DRAFTS], {}
    if isinstance(model, DFlash2DraftModel):
        candidates, scores = model.candidate_selector.select(logits, hidden, previous)
        logits = torch.full_like(logits, -torch.inf).scatter(2, candidates, scores)
    if isinstance(model, DSparkDraftModel):
        markov = model.markov_head
        logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        if model.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, markov.prev_embeddings(previous)], dim=2)
        guesses["confidence"] = model.confidence_head(hidden)[0].sigmoid()
    return guesses | {"logits": logits[0]}


def save(model, name):
    shutil.rmtree(name, ignore_errors=True)
    model.save_pretrained(name)
    for path in Path(name).iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()
    config = Path(name, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text())) + "\n")


@torch.no_grad()
def main():
    os.chdir(Path(__file__).parent)
    torch.manual_seed(0)
    target = LlamaForCausalLM(AutoConfig.for_model("llama", **SHAPE, num_hidden_layers=DEPTH))
    randomize(target.eval())
    save(target, "target")
    # The prompt, the target's own first token, and then the drafts that each slot is told of.
    tokens = torch.randint(VOCAB, (1, PROMPT + 2 * DRAFTS + 2))
    tokens[0, PROMPT] = target(tokens[:, :PROMPT]).logits[0, -1].argmax()
    expected = {"prompt": tokens[0, :PROMPT], "drafts": tokens[0, PROMPT + 1 :][:DRAFTS]}
    for name, case in CASES.items():
        model, ids = make(*case)
        save(model, name)
        guess = eagle_guesses if isinstance(model, Eagle3DraftModel) else block_guesses
        guesses = guess(model, states_of(target, tokens), tokens)
        whole = torch.full((DRAFTS, VOCAB), -torch.inf).index_copy(1, ids, guesses["logits"])
        expected |= {f"{name}.{key}": x for key, x in (guesses | {"logits": whole}).items()}
    save_file({name: x.clone() for name, x in expected.items()}, "expected.safetensors")


if __name__ == "__main__":
    main()
