"""Makes a tiny Muse Spark with NVFP4 experts, and fits a DFlash 2 to its sampled answers."""

from pathlib import Path

import torch
import yaml
from dflash.model import extract_context_feature
from safetensors.torch import save_file
from torch.nn import functional as F

from tests.support import checkpoints, model_variants, releases
from tests.support.rig import random_prompt

_TOPOLOGY = Path(__file__).parents[2] / "deploy/topologies/muse-spark-gpu.yaml"
BLOCK_SIZE = 8  # the last token, and seven drafts
NUM_PROMPT_TOKENS = 30  # more than the target's window
NUM_NEW_TOKENS = 16
PROMPTS = [random_prompt(NUM_PROMPT_TOKENS, seed) for seed in range(8)]
# With these logits, an answer at temperature 1 has a few likely paths for a drafter to learn.
_SHARP_LOGITS = {"output_multiplier": 16.0, "final_logit_softcapping": 1000.0}


def save_nvfp4(folder, **overrides):
    """Save the model as it is published, in which the first layer's experts are not quantized."""
    target = model_variants.save(folder, "muse-spark", **overrides)
    algorithms = {r"layers\.[12]\.mlp\.experts\.\d": "NVFP4"}
    tensors, _ = releases.quantize(target.state_dict(), algorithms)
    save_file(releases.with_stacked_experts(tensors), folder / "model.safetensors")
    releases.set_quantization_config(folder, releases.NVFP4_CONFIG)
    return target


def save(folder):
    """Fill the folders `target` and `drafter`."""
    target = save_nvfp4(folder / "target", **_SHARP_LOGITS)
    text_model = target.model.language_model
    dflash_config = checkpoints.SELECTOR | {"target_layer_ids": [0, 1]}
    drafter = checkpoints.make_drafter(text_model, block_size=BLOCK_SIZE, dflash=dflash_config)
    _fit(drafter, target)
    drafter.save_pretrained(folder / "drafter")


def settings(folder):
    """Return the settings of the deployment file, for the tiny models on a CPU."""
    return yaml.safe_load(_TOPOLOGY.read_text()) | {
        "model": str(folder / "target"),
        "speculative.model": str(folder / "drafter"),
        "device": "cpu",
        "kv_cache.max_tokens": 1024,
    }


def _fit(drafter, target, steps=240):
    """Train the drafter on answers to `PROMPTS`. The selector's bias is zero, and stays so."""
    torch.manual_seed(0)
    prompts = torch.tensor(PROMPTS * 8)
    token_ids = target.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NUM_NEW_TOKENS + BLOCK_SIZE,
        do_sample=True,
        top_k=0,
        eos_token_id=None,
    )
    hidden_states = target(token_ids, output_hidden_states=True).hidden_states
    aux_hidden_states = extract_context_feature(hidden_states, drafter.target_layer_ids)
    raw_embeddings = target.get_input_embeddings().weight

    torch.nn.init.zeros_(drafter.candidate_selector.hidden_projection.weight)
    optimizer = torch.optim.Adam(drafter.parameters(), lr=6e-3)
    for step in range(steps):
        batch = torch.randint(len(token_ids), (32,))
        anchor_position = NUM_PROMPT_TOKENS + step % NUM_NEW_TOKENS
        true_block = token_ids[batch, anchor_position : anchor_position + BLOCK_SIZE]
        masked_block = F.pad(true_block[:, :1], (0, BLOCK_SIZE - 1), value=checkpoints.MASK)
        draft_states = drafter(
            position_ids=torch.arange(anchor_position + BLOCK_SIZE)[None],
            noise_embedding=raw_embeddings[masked_block],
            target_hidden=aux_hidden_states[batch, :anchor_position],
        )
        logits = drafter.compute_logits(draft_states[:, 1:], target.lm_head)
        loss = F.cross_entropy(logits.flatten(0, 1), true_block[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
