"""Makes a tiny GLM whose checkpoint has an MTP layer, and runs that layer with transformers."""

import copy

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support import checkpoints

NUM_LAYERS = 2
LAYER_PREFIX = f"model.layers.{NUM_LAYERS}"  # of the MTP layer


def save_with_mtp(folder, steps=100):
    """Save the model with a trained MTP layer, and return transformers' module of the model."""
    overrides = checkpoints.GLM | {"num_hidden_layers": NUM_LAYERS, "use_qk_norm": True}
    target = checkpoints.save_target(folder, "glm4_moe", **overrides).requires_grad_(False)
    (layer,) = MtpModel(copy.deepcopy(target), 1).layers
    checkpoints.randomize(layer)
    _train(layer, target, steps)
    checkpoints.add_tensors(folder, _published_tensors(layer))
    return target


def oracle(folder):
    """Load the model with transformers, so that `generate(use_mtp=True)` finds its MTP layer."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    # transformers looks for the layer under this pattern, which has the published models' numbers.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{NUM_LAYERS}.*"]
    return model


def run_layer(layer, target, token_ids, hidden_states):
    """Run the MTP layer. Index i has the token at position i + 1, and the state at position i."""
    positions = torch.arange(1, token_ids.shape[1] + 1)[None]
    cos_and_sin = target.model.rotary_emb(hidden_states, positions)
    embeddings = target.model.embed_tokens(token_ids)
    return layer(embeddings, hidden_states, cos_and_sin, None, positions, None)


def _published_tensors(layer):
    """Return the layer's tensors as GLM-4.5 names them. transformers stacks the experts."""
    tensors = {}
    for name, tensor in layer.state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if ".experts." not in name:
            tensors[f"{LAYER_PREFIX}.{name}"] = tensor
            continue
        modules = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
        for expert_id, stacked in enumerate(tensor):
            for module, weight in zip(modules, stacked.chunk(len(modules)), strict=True):
                tensors[f"{LAYER_PREFIX}.mlp.experts.{expert_id}.{module}.weight"] = weight
    return tensors


def _train(layer, target, steps):
    """Teach the layer the target's next token, and its next hidden state, for later drafts."""
    token_ids = checkpoints.greedy_samples(target, num_samples=256)
    hidden_states = target.model(token_ids).last_hidden_state
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    for _ in range(steps):
        batch = torch.randint(len(token_ids), (24,))
        predicted = run_layer(layer, target, token_ids[batch, 1:], hidden_states[batch, :-1])
        expected = hidden_states[batch, 1:]
        labels = target.lm_head(expected).argmax(dim=2).flatten()
        token_loss = F.cross_entropy(target.lm_head(predicted).flatten(0, 1), labels)
        loss = token_loss + 10 * F.mse_loss(predicted, expected)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
