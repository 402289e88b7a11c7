"""Makes tiny checkpoints with random weights. The oracles' own code saves them.

Importing this module also makes the loader's warning of unread tensors an error. So every test
that loads a model in its own process asserts that all of the checkpoint is used.
"""

import functools
import json
import logging
import shutil
from types import SimpleNamespace

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from tests.support import oracles

SPECIALS = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
EOS = SPECIALS.index("<|im_end|>")
MASK = SPECIALS.index("<|mask|>")
VOCAB = len(SPECIALS) + 256  # the vocabulary's size
BLOCK = 4  # the size of a DFlash drafter's draft block
MAX_LENGTH = 640
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# These are config keys: for every model, for DFlash 2, and for the families with experts.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
EXPERTS = {"head_dim": 16, "moe_intermediate_size": 24, "num_experts_per_tok": 3}
QWEN3_MOE = EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]}
GLM = EXPERTS | {"n_routed_experts": 8, "routed_scaling_factor": 2.5, "attention_bias": True}
DELTA_NET = {
    "num_hidden_layers": 4,  # three gated delta nets, and then gated attention
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}

# A drafter is trained on the target's greedy answers to random prompts, which have these lengths.
NUM_PROMPT_TOKENS = 12
NUM_SAMPLE_TOKENS = 36


def _fail_on_warning(record):
    assert record.levelno < logging.WARNING, record.getMessage()
    return True


WEIGHTS_LOG = logging.getLogger("splitflash.models.weights")
WEIGHTS_LOG.addFilter(_fail_on_warning)


def save_tokenizer(folder):
    """Save a tokenizer with one token for each byte, so that many characters span tokens."""
    symbols = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIALS[EOS])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def save_target(folder, family="llama", *, seed=0, shard_size="1GB", **overrides):
    """Save a random model whose `model_type` is `family`, and return transformers' module."""
    torch.manual_seed(seed)
    defaults = {
        "num_hidden_layers": 3,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(family, **SHAPE | defaults | overrides)
    model = AutoModelForCausalLM.from_config(config).eval()
    randomize(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return model


def save_as_family(llama, folder, family, **overrides):
    """Save a Llama's weights as a model of another family, so that the Llama's drafters fit it."""
    num_layers = llama.config.num_hidden_layers
    model = save_target(folder, family, num_hidden_layers=num_layers, **overrides)
    zero_biases = {
        name: torch.zeros_like(tensor)
        for name, tensor in model.state_dict().items()
        if name.endswith("bias")
    }
    model.load_state_dict(llama.state_dict() | zero_biases)
    model.save_pretrained(folder)
    return model


def sliding_copy(llama, folder, window, layer_ids):
    """Save a Llama as a Qwen2 in which these layers slide. The result is in the form of `tiny`."""
    layer_types = [
        "sliding_attention" if layer_id in layer_ids else "full_attention"
        for layer_id in range(llama.config.num_hidden_layers)
    ]
    sliding = {"use_sliding_window": True, "sliding_window": window, "layer_types": layer_types}
    model = save_as_family(llama, folder, "qwen2", **sliding)
    cached_greedy = functools.cache(functools.partial(oracles.greedy, model))
    return SimpleNamespace(
        target=model,
        model=str(folder),
        ref=lambda prompt, num_tokens: cached_greedy(tuple(prompt), num_tokens),
    )


def make_drafter(target, *, seed=0, dflash=None, **overrides):
    """Return a random DFlash drafter. With `SELECTOR` in `dflash`, it is a DFlash 2."""
    torch.manual_seed(seed)
    defaults = {
        "vocab_size": target.config.vocab_size,
        "num_key_value_heads": 1,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "block_size": BLOCK,
    }
    config = Qwen3Config(
        **SHAPE | defaults | overrides,
        num_target_layers=target.config.num_hidden_layers,
        dflash_config={"mask_token_id": MASK, "target_layer_ids": [0, 2]} | (dflash or {}),
    )
    is_dflash2 = "selector_rank" in config.dflash_config
    drafter = DFlash2DraftModel(config) if is_dflash2 else DFlashDraftModel(config)
    randomize(drafter)
    return drafter.eval()


@torch.no_grad()
def greedy_samples(target, num_samples):
    """Return random prompts with the target's answers, as `[num_samples, NUM_SAMPLE_TOKENS]`."""
    prompts = torch.randint(len(SPECIALS), VOCAB, (num_samples, NUM_PROMPT_TOKENS))
    return target.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_length=NUM_SAMPLE_TOKENS,
        eos_token_id=None,
    )


def train_drafter(drafter, target, steps=220):
    """Train a DFlash drafter until anything from none to all of a block's drafts are accepted."""
    torch.manual_seed(0)
    target.requires_grad_(False)
    token_ids = greedy_samples(target, num_samples=384)
    hidden_states = target(token_ids, output_hidden_states=True).hidden_states
    aux_hidden_states = extract_context_feature(hidden_states, drafter.target_layer_ids)

    optimizer = torch.optim.Adam(drafter.parameters(), lr=6e-3)
    for _ in range(steps):
        batch = torch.randint(len(token_ids), (64,))
        anchor_position = int(torch.randint(NUM_PROMPT_TOKENS, NUM_SAMPLE_TOKENS - BLOCK, ()))
        true_block = token_ids[batch, anchor_position : anchor_position + BLOCK]
        masked_block = F.pad(true_block[:, :1], (0, BLOCK - 1), value=MASK)
        draft_states = drafter(
            position_ids=torch.arange(anchor_position + BLOCK)[None],
            noise_embedding=target.model.embed_tokens(masked_block),
            target_hidden=aux_hidden_states[batch, :anchor_position],
        )
        logits = target.lm_head(draft_states[:, 1:])
        loss = F.cross_entropy(logits.flatten(0, 1), true_block[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def edited_copy(source, folder, **changes):
    """Copy a checkpoint with other values in its config, where None removes a key."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        config[key] = value
        if value is None:
            del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def add_tensors(folder, tensors):
    """Add tensors to a checkpoint's model.safetensors, or replace those of the same names."""
    path = folder / "model.safetensors"
    # Loaded tensors may be views of the file that is about to be overwritten.
    merged = {name: tensor.clone() for name, tensor in (load_file(path) | tensors).items()}
    save_file(merged, path, metadata={"format": "pt"})


@torch.no_grad()
def randomize(model):
    """Give every weight a random value. New norms are 1 and biases 0, which would hide mistakes."""
    router_biases = [pair for pair in model.named_buffers() if "correction_bias" in pair[0]]
    for name, tensor in (*model.named_parameters(), *router_biases):
        if "norm" in name and not tensor.any():  # a centred norm, which adds 1 to its weight
            tensor.uniform_(-0.3, 0.3)
        elif "norm" in name:
            tensor.uniform_(0.7, 1.3)
        elif "embed" in name or "codebook" in name or "base_kernel" in name:
            tensor.normal_(0, 1)
        elif "A_log" in name:
            tensor.uniform_(-6, 0)  # some heads forget at once, and others remember a whole prompt
        elif "dt_bias" in name or "conv1d" in name:
            tensor.normal_(0, 0.6)
        elif "linear_attn.out_proj" in name:
            tensor.normal_(0, 0.03)  # with more, no tiny drafter could learn the answers
        elif "lm_head" in name:
            tensor.normal_(0, 0.3)
        else:
            tensor.normal_(0, 0.08)
