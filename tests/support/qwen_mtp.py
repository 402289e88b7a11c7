"""Qwen's MTP layer in plain torch, for one sequence.

transformers drops that layer, so this follows the maths of vLLM's `qwen3_5_mtp.py`. It shares no
code with the engine, and reads its weights by their published names.
"""

import torch
from torch.nn import functional as F

from tests.support import checkpoints, oracles


def add_layer(folder, target):
    """Give a saved model a random MTP layer, and return the layer's tensors by name."""
    tensors = random_layer(target)
    checkpoints.add_tensors(folder, tensors)
    return tensors


def random_layer(target):
    torch.manual_seed(1)
    hidden_size = target.config.get_text_config().hidden_size
    attention_layer = target.get_decoder().layers[-1]
    shapes = {f"layers.0.{name}": t.shape for name, t in attention_layer.state_dict().items()}
    shapes["fc.weight"] = (hidden_size, 2 * hidden_size)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"{norm}.weight"] = (hidden_size,)
    return {
        f"mtp.{name}": torch.randn(shape) * (0.4 if "norm" in name else 0.1)
        for name, shape in shapes.items()
    }


@torch.no_grad()
def check_draft_logits(spy, target, tensors, token_ids):
    """Compare all that a `DraftSpy` saw of one greedy request, which has these tokens."""
    config = target.config.get_text_config()
    target_states = target.get_decoder()(torch.tensor([token_ids])).last_hidden_state[0]
    assert len(spy.logits) > 3
    for (_, anchor_position), step_logits in spy.logits.items():
        next_ids = torch.tensor(token_ids[1 : anchor_position + 1])
        hidden_states = target_states[:anchor_position]
        for logits in step_logits:
            embeddings = target.get_input_embeddings()(next_ids)
            output = _run_layer(tensors, config, embeddings, hidden_states)[-1:]
            oracles.assert_logits_close(logits, target.lm_head(output)[0])
            next_ids = torch.cat([next_ids, logits.argmax()[None]])
            hidden_states = torch.cat([hidden_states, output])


def _run_layer(tensors, config, embeddings, hidden_states):
    """Return `[token, hidden]`. Row i has the token at position i + 1, and the state at i."""
    layer = _Module(tensors, config, "mtp")
    decoder = layer.child("layers.0")
    embeddings = layer.norm("pre_fc_norm_embedding", embeddings)
    hidden_states = layer.norm("pre_fc_norm_hidden", hidden_states)
    x = layer.linear("fc", torch.cat([embeddings, hidden_states], dim=1))
    x = x + _attend(decoder.child("self_attn"), decoder.norm("input_layernorm", x))
    feed_forward = _experts if getattr(config, "num_experts", 0) else _mlp
    x = x + feed_forward(decoder.child("mlp"), decoder.norm("post_attention_layernorm", x))
    return layer.norm("norm", x)


class _Module:
    def __init__(self, tensors, config, prefix):
        self.tensors = tensors
        self.config = config
        self.prefix = prefix

    def __getitem__(self, name):
        return self.tensors[f"{self.prefix}.{name}"]

    def child(self, name):
        return _Module(self.tensors, self.config, f"{self.prefix}.{name}")

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x):
        mean_square = x.square().mean(dim=-1, keepdim=True)
        return x / (mean_square + self.config.rms_norm_eps).sqrt() * (1 + self[f"{name}.weight"])


def _attend(module, x):
    config = module.config
    head_dim = config.head_dim
    q, gate = module.linear("q_proj", x).unflatten(1, (-1, 2, head_dim)).unbind(2)
    k = module.linear("k_proj", x).unflatten(1, (-1, head_dim))
    v = module.linear("v_proj", x).unflatten(1, (-1, head_dim))
    q = _rotate(module.norm("q_norm", q), config.rope_parameters)
    k = _rotate(module.norm("k_norm", k), config.rope_parameters)
    by_head = [part.transpose(0, 1) for part in (q, k, v)]
    output = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    return module.linear("o_proj", (output.transpose(0, 1) * gate.sigmoid()).flatten(1))


def _rotate(x, rope):
    """Apply RoPE to the first part of each head of `[token, head, head_dim]`."""
    num_pairs = int(x.shape[2] * rope["partial_rotary_factor"]) // 2
    frequencies = rope["rope_theta"] ** (-torch.arange(num_pairs) / num_pairs)
    angles = torch.arange(len(x))[:, None, None] * frequencies
    first, second, rest = x.tensor_split([num_pairs, 2 * num_pairs], dim=2)
    turned = torch.complex(first, second) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, rest], dim=2)


def _mlp(module, x):
    activations = F.silu(module.linear("gate_proj", x)) * module.linear("up_proj", x)
    return module.linear("down_proj", activations)


def _experts(module, x):
    weights, ids = module.linear("gate", x).softmax(dim=1).topk(module.config.num_experts_per_tok)
    weights = weights / weights.sum(dim=1, keepdim=True)
    gate, up = torch.einsum("teoi,ti->teo", module["experts.gate_up_proj"][ids], x).chunk(2, dim=2)
    outputs = torch.einsum("teoi,tei->teo", module["experts.down_proj"][ids], F.silu(gate) * up)
    shared = _mlp(module.child("shared_expert"), x)
    shared = shared * module.linear("shared_expert_gate", x).sigmoid()
    return (weights[:, :, None] * outputs).sum(dim=1) + shared
