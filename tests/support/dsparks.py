"""Makes tiny DSparks of Gemma 4's and Muse Spark's layers, and gives their draft logits.

No package that tests can install runs either format. So transformers' own decoder layers do the
work here: they run over the context and the draft block together, and only the block's rows are
kept. The rest is plain torch.
"""

import json
import re

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.muse_spark import modeling_muse_spark as muse_spark

from tests.support.checkpoints import BLOCK, MASK, SHAPE, VOCAB

HIDDEN = SHAPE["hidden_size"]
NUM_LAYERS = 2
MARKOV_RANK = 8


class _DSpark(nn.Module):
    """Holds what the two formats share. A subclass adds its layers and its norms."""

    def __init__(self, target):
        super().__init__()
        num_target_layers = target.config.get_text_config().num_hidden_layers
        self.keys = SHAPE | {
            "num_hidden_layers": NUM_LAYERS,
            "target_layer_ids": [0, num_target_layers - 1],
            "mask_token_id": MASK,
            "block_size": BLOCK,
            "markov_rank": MARKOV_RANK,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        self.fc = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        self.lm_head = nn.Linear(HIDDEN, VOCAB, bias=False)
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(VOCAB, MARKOV_RANK),
                "markov_w2": nn.Linear(MARKOV_RANK, VOCAB, bias=False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(HIDDEN + MARKOV_RANK, 1)})

    @torch.no_grad()
    def draft_logits(self, target, text, drafts):
        """Return `[draft position, vocab]` for the draft block whose anchor ends `text`."""
        aux_hidden_states = self.aux_hidden_states(target, torch.tensor([text[:-1]]))
        context = self.hidden_norm(self.fc(torch.cat(aux_hidden_states, dim=2)))
        x = self.embed(target, torch.tensor([[text[-1]] + [MASK] * (BLOCK - 1)]))
        positions = torch.arange(context.shape[1] + BLOCK)[None]
        for layer in self.layers:
            x = self.run_layer(layer, context, x, positions)[:, -BLOCK:]
        previous_ids = torch.tensor([text[-1], *drafts[:-1]])
        bias = self.markov_head.markov_w2(self.markov_head.markov_w1(previous_ids))
        return self.join(self.lm_head(self.norm(x[0])), bias)

    def aux_hidden_states(self, target, token_ids):
        """Return the layers' own outputs. In `hidden_states`, the last one would be normed."""
        outputs = []
        layers = target.get_decoder().layers
        hooks = [
            layers[layer_id].register_forward_hook(lambda *call: outputs.append(call[-1]))
            for layer_id in self.keys["target_layer_ids"]
        ]
        target(token_ids)
        for hook in hooks:
            hook.remove()
        return outputs

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.keys))
        save_file(self.tensors(), folder / "model.safetensors")

    def tensors(self):
        return self.state_dict()

    @torch.no_grad()
    def randomize(self):
        torch.manual_seed(0)
        for name, tensor in self.state_dict().items():
            if "norm" in name or "layer_scalar" in name:
                tensor += torch.empty_like(tensor).uniform_(-0.3, 0.3)
            elif name.endswith("_proj.weight"):
                tensor.normal_(0, 0.08)
            else:
                tensor.normal_(0, 0.3)


class Gemma4DSpark(_DSpark):
    """Is DeepSpec's `Gemma4DSparkModel`, whose config is an edited copy of its target's."""

    def __init__(self, target, *, attention_k_eq_v):
        super().__init__(target)
        self.keys |= {
            "architectures": ["Gemma4DSparkModel"],
            "model_type": "gemma4_unified_text",
            "num_target_layers": target.config.get_text_config().num_hidden_layers,
            "layer_types": ["full_attention"] * NUM_LAYERS,
            "head_dim": 8,  # only sliding layers would have this
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": attention_k_eq_v,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 4.0,
            "tie_word_embeddings": False,
            "num_anchors": 512,
        }
        config = _text_config("gemma4_text", self.keys)
        self.embed_tokens = gemma4.Gemma4TextScaledWordEmbedding(VOCAB, HIDDEN, 0, HIDDEN**0.5)
        self.hidden_norm = gemma4.Gemma4RMSNorm(HIDDEN)
        self.layers = nn.ModuleList(
            gemma4.Gemma4TextDecoderLayer(config, layer_id) for layer_id in range(NUM_LAYERS)
        )
        self.norm = gemma4.Gemma4RMSNorm(HIDDEN)
        self.rotary_emb = gemma4.Gemma4TextRotaryEmbedding(config)
        self.randomize()

    def embed(self, target, token_ids):
        return self.embed_tokens(token_ids)

    def run_layer(self, layer, context, block, positions):
        def spare_the_context(module, inputs, normed):
            return torch.cat([context, normed[:, -BLOCK:]], dim=1)

        x = torch.cat([context, block], dim=1)
        with layer.input_layernorm.register_forward_hook(spare_the_context):
            return layer(
                x,
                shared_kv_states={},
                position_embeddings=self.rotary_emb(x, positions, "full_attention"),
            )

    def join(self, logits, markov_bias):
        cap = self.keys["final_logit_softcapping"]
        return cap * torch.tanh(logits / cap) + markov_bias


class MuseSparkDSpark(_DSpark):
    """Is `MuseSparkDSparkModel`, as vLLM runs it."""

    _SAVED_NAMES = (
        ("input_layernorm", "self_attn.pre_qkv_proj_norm"),
        ("self_attn.gate_proj", "self_attn.o_gate_proj"),
        ("post_attention_residual_gate", "add_attn"),
        ("pre_feedforward_layernorm", "pre_ffn_norm"),
        ("mlp", "feed_forward"),
        ("post_feedforward_layernorm", "post_ffn_norm"),
        ("post_feedforward_residual_gate", "add_ffn"),
    )
    _HEAD_DIM = 16
    _WINDOW = 12

    def __init__(self, target):
        super().__init__(target)
        shared_keys = {
            "head_dim": self._HEAD_DIM,
            "layer_types": ["sliding_attention"] * NUM_LAYERS,
            "sliding_window": self._WINDOW,
            "rms_norm_eps": 1e-3,
        }
        transformers_keys = {
            "mlp_layer_types": ["dense"] * NUM_LAYERS,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            "post_norm_eps": 1e-2,
            "qk_scale_factor": 43.7840518911 / self._HEAD_DIM**0.5,
        }
        config = _text_config("muse_spark_text", self.keys | shared_keys | transformers_keys)
        self.keys |= shared_keys | {
            "architectures": ["MuseSparkDSparkModel"],
            "model_type": "muse_spark_dspark",
            "target_hidden_size": HIDDEN,
            "target_num_hidden_layers": target.config.get_text_config().num_hidden_layers,
            "num_target_layers": len(self.keys["target_layer_ids"]),
            "ffn_dim_multiplier": self.keys.pop("intermediate_size") / HIDDEN,
            "global_attn_cfg": [self._WINDOW],
            "rope_theta": 500.0,
            "draft_position_mode": "rope",
            "rms_post_norm_eps": 1e-2,
            "metap": {"use_metap": True, "metap_mode": "sp", "base_width": HIDDEN / 4},
            "output_soft_cap_temp": 3.0,
            "moe": {"is_enabled": False},
            "norm_zero_centered_gamma": True,
            "output_norm_gain_center_type": "zero",
            "post_norm_affine": False,
            "use_attn_o_gate": True,
            "use_attn_o_norm": True,
            "use_ffn_learnable_scales": True,
            "use_residual_gate": True,
            "sample_from_anchor": True,
            "draft_vocab_size": VOCAB,
            "dflash_config": {"causal": True, "use_aux_hidden_state": True},
        }
        self.hidden_norm = muse_spark.MuseSparkTextCenteredRMSNorm(HIDDEN, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            muse_spark.MuseSparkTextDecoderLayer(config, layer_id) for layer_id in range(NUM_LAYERS)
        )
        self.norm = muse_spark.MuseSparkTextCenteredRMSNorm(HIDDEN, config.rms_norm_eps)
        self.rotary_emb = muse_spark.MuseSparkTextRotaryEmbedding(config)
        self.randomize()

    def embed(self, target, token_ids):
        return target.get_input_embeddings().weight[token_ids]

    def run_layer(self, layer, context, block, positions):
        x = torch.cat([context, block], dim=1)
        distances = positions.T - positions
        mask = torch.where((distances >= 0) & (distances < self._WINDOW), 0, -torch.inf)
        return layer(x, self.rotary_emb(x, positions), mask[None, None])

    def join(self, logits, markov_bias):
        cap = self.keys["output_soft_cap_temp"]
        return cap * torch.tanh((logits + markov_bias) / 2 / cap)  # `metap` gives the 2

    def tensors(self):
        tensors = {"d2t": torch.zeros(VOCAB, dtype=torch.int64)}
        for name, tensor in self.state_dict().items():
            if re.search(r"\.[qk]_proj\.", name):
                # transformers' RoPE pairs a head's two halves, and this format's pairs neighbours.
                halves = tensor.view(-1, 2, self._HEAD_DIM // 2, HIDDEN)
                tensor = halves.transpose(1, 2).reshape(-1, HIDDEN)
            for module, saved_module in self._SAVED_NAMES:
                name = name.replace(f".{module}.", f".{saved_module}.")
            tensors[name] = tensor
        return tensors


def _text_config(model_type, keys):
    keys = {key: value for key, value in keys.items() if key != "model_type"}
    return AutoConfig.for_model(model_type, **keys, attn_implementation="eager")
