"""Small checkpoints, saved by the oracles themselves."""

import functools
import json
import shutil
from types import SimpleNamespace

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from tests.support import oracles

EOS, MASK = 2, 3
SPECIALS = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
VOCAB = len(SPECIALS) + 256
BLOCK = 4
MAX_LENGTH = 640
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
}

EXPERTS = {"head_dim": 16, "moe_intermediate_size": 24, "num_experts_per_tok": 3}
QWEN3_MOE = EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]}
GLM = EXPERTS | {"n_routed_experts": 8, "routed_scaling_factor": 2.5, "attention_bias": True}


def save_tokenizer(folder):
    """One token for each byte, so that characters split across tokens are the rule."""
    symbols = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIALS[EOS])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def save_target(folder, family="llama", *, seed=0, shard_size="1GB", **overrides):
    torch.manual_seed(seed)
    settings = SHAPE | {"num_hidden_layers": 3, "bos_token_id": 1, "eos_token_id": EOS} | overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
    randomize(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return model


def sliding_copy(llama, folder, window, layer_ids):
    """Save a Llama's weights as a Qwen2 in which these layers slide, so that its drafters fit."""
    depth = llama.config.num_hidden_layers
    kinds = ["sliding_attention" if i in layer_ids else "full_attention" for i in range(depth)]
    options = {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
    model = save_target(folder, "qwen2", num_hidden_layers=depth, **options)
    biases = {name: x * 0 for name, x in model.state_dict().items() if name.endswith("bias")}
    model.load_state_dict(llama.state_dict() | biases)
    model.save_pretrained(folder)
    reference = functools.cache(functools.partial(oracles.greedy, model))
    return SimpleNamespace(
        target=model, model=str(folder), ref=lambda prompt, count: reference(tuple(prompt), count)
    )


def make_drafter(target, *, seed=0, dflash=None, **overrides):
    torch.manual_seed(seed)
    shape = SHAPE | {"vocab_size": target.config.vocab_size, "num_key_value_heads": 1}
    config = Qwen3Config(
        **shape | {"num_hidden_layers": 2, "head_dim": 16, "block_size": BLOCK} | overrides,
        num_target_layers=target.config.num_hidden_layers,
        dflash_config={"mask_token_id": MASK, "target_layer_ids": [0, 2]} | (dflash or {}),
    )
    second = "selector_rank" in config.dflash_config
    drafter = (DFlash2DraftModel if second else DFlashDraftModel)(config).eval()
    randomize(drafter)
    return drafter


def train_drafter(drafter, target, steps=220):
    """Until its accepted counts span the block. A random drafter is always rejected."""
    torch.manual_seed(0)
    prompt, length = 12, 36
    with torch.no_grad():
        tokens = torch.randint(len(SPECIALS), VOCAB, (384, prompt))
        tokens = target.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_length=length, eos_token_id=None
        )
        states = target(tokens, output_hidden_states=True).hidden_states
        context = extract_context_feature(states, drafter.target_layer_ids)
    target.requires_grad_(False)
    optimizer = torch.optim.Adam(drafter.parameters(), 6e-3)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (64,))
        at = int(torch.randint(prompt, length - BLOCK, ()))
        block = F.pad(tokens[rows, at : at + 1], (0, BLOCK - 1), value=MASK)
        hidden = drafter(
            position_ids=torch.arange(at + BLOCK)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=context[rows, :at],
        )
        logits = target.lm_head(hidden[:, 1:])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[rows, at + 1 : at + BLOCK].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def edited_copy(source, folder, **changes):
    """A checkpoint with other values in its config. None removes a key."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    removed = [key for key, value in changes.items() if value is None]
    kept = {key: value for key, value in config.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept))
    return str(folder)


@torch.no_grad()
def randomize(model):
    """Freshly made norms are 1 and biases 0, which would hide a kernel that ignores them."""
    biases = [(name, x) for name, x in model.named_buffers() if "correction_bias" in name]
    for name, parameter in (*model.named_parameters(), *biases):
        if "norm" in name:
            parameter.uniform_(0.7, 1.3)
        elif "embed" in name or "codebook" in name or "base_kernel" in name:
            parameter.normal_(0, 1)
        else:
            parameter.normal_(0, 0.3 if "lm_head" in name else 0.08)
