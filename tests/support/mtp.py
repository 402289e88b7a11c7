"""A small GLM whose checkpoint has an MTP layer, made and run by transformers."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support import checkpoints

DEPTH = 2
PROMPT, LENGTH = 12, 36


def save_with_mtp(folder, steps=100):
    shape = checkpoints.GLM | {"num_hidden_layers": DEPTH, "use_qk_norm": True}
    target = checkpoints.save_target(folder, "glm4_moe", **shape).requires_grad_(False)
    drafter = MtpModel(copy.deepcopy(target), 1)
    checkpoints.randomize(layer := drafter.layers[0])
    _overfit(layer, target, steps)

    tensors = {}
    for name, tensor in layer.state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if ".experts." not in name:
            tensors[name] = tensor
            continue
        modules = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
        for expert, weight in enumerate(tensor):
            for module, part in zip(modules, weight.chunk(len(modules)), strict=True):
                tensors[f"mlp.experts.{expert}.{module}.weight"] = part
    own = {f"model.layers.{DEPTH}.{name}": x.clone() for name, x in tensors.items()}
    file = folder / "model.safetensors"
    save_file(
        {name: x.clone() for name, x in load_file(file).items()} | own, file, {"format": "pt"}
    )
    return target


def oracle(folder):
    """transformers finds an MTP layer by its number, and knows only the published ones."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{DEPTH}.*"]
    return model


def run_layer(layer, target, tokens, states):
    """Row i has token i + 1 and state i."""
    positions = torch.arange(1, tokens.shape[1] + 1)[None]
    angles = target.model.rotary_emb(states, positions)
    return layer(target.model.embed_tokens(tokens), states, angles, None, positions, None)


def _overfit(layer, target, steps):
    """It also learns to give the target's next state, from which its later drafts start."""
    with torch.no_grad():
        tokens = torch.randint(len(checkpoints.SPECIALS), checkpoints.VOCAB, (256, PROMPT))
        tokens = target.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_length=LENGTH, eos_token_id=None
        )
        states = target.model(tokens).last_hidden_state
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (24,))
        guessed, true = (
            run_layer(layer, target, tokens[rows, 1:], states[rows, :-1]),
            states[rows, 1:],
        )
        labels = target.lm_head(true).argmax(dim=2).flatten()
        loss = F.cross_entropy(target.lm_head(guessed).flatten(0, 1), labels)
        optimizer.zero_grad()
        (loss + 10 * F.mse_loss(guessed, true)).backward()
        optimizer.step()
