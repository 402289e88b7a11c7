"""How much work each check does. The defaults suit a GPU, and a rehearsal brings smaller ones."""

from dataclasses import dataclass

from splitflash.bench.gpu.families import (
    FamilyShape,
    gemma4,
    glm4_moe,
    gpt_oss,
    llama,
    minimax_m2,
    mistral,
    muse_glimmer,
    muse_spark,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from splitflash.bench.gpu.random_model import DeltaNetShape, ModelShape, Storage

QWEN3_8B = ModelShape(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    num_layers=36,
    num_draft_layers=5,
    draft_block_size=16,
)
QWEN3_5_27B = ModelShape(
    vocab_size=248_320,
    hidden_size=5120,
    intermediate_size=17_408,
    num_heads=24,
    num_kv_heads=4,
    head_dim=256,
    num_layers=64,
    num_draft_layers=5,
    draft_block_size=16,
    delta_net=DeltaNetShape(num_key_heads=16, num_value_heads=48, key_dim=128, value_dim=128),
)
# These families bring kernels of their own.
# Muse's sizes are the defaults of transformers. The others are those of the published configs.
FAMILY_SHAPES = {
    "Muse Glimmer": FamilyShape(
        family=muse_glimmer,
        vocab_size=202_048,
        hidden_size=6656,
        intermediate_size=19_968,
        num_heads=32,
        num_kv_heads=2,
        head_dim=128,
        sliding_window=2048,
    ),
    "Muse Spark": FamilyShape(
        family=muse_spark,
        vocab_size=202_048,
        hidden_size=8192,
        intermediate_size=16_384,
        num_heads=128,
        num_kv_heads=16,
        head_dim=64,
        sliding_window=2048,
        num_experts=256,
        top_k=8,
        expert_size=4096,
        latent_size=4096,
    ),
    "Gemma-4-31B": FamilyShape(
        family=gemma4,
        vocab_size=262_144,
        hidden_size=5376,
        intermediate_size=21_504,
        num_heads=32,
        num_kv_heads=16,
        head_dim=256,
        sliding_window=1024,
        num_global_kv_heads=4,
    ),
    "Gemma-4-26B-A4B": FamilyShape(
        family=gemma4,
        vocab_size=262_144,
        hidden_size=2816,
        intermediate_size=2112,
        num_heads=16,
        num_kv_heads=8,
        head_dim=256,
        sliding_window=1024,
        num_global_kv_heads=2,
        num_experts=128,
        top_k=8,
        expert_size=704,
    ),
    "gpt-oss-120b": FamilyShape(
        family=gpt_oss,
        vocab_size=201_088,
        hidden_size=2880,
        intermediate_size=2880,
        num_heads=64,
        num_kv_heads=8,
        head_dim=64,
        sliding_window=128,
        num_experts=128,
        top_k=4,
        expert_size=2880,
    ),
    "MiniMax-M2.7": FamilyShape(
        family=minimax_m2,
        vocab_size=200_064,
        hidden_size=3072,
        intermediate_size=1536,
        num_heads=48,
        num_kv_heads=8,
        head_dim=128,
        num_experts=256,
        top_k=8,
        expert_size=1536,
    ),
}
# With Qwen3 and Qwen3.5 above, this has every family of targets.
TARGET_SHAPES = {
    "Llama-3.1-8B": FamilyShape(
        family=llama,
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
    ),
    "Mistral-7B": FamilyShape(
        family=mistral,
        vocab_size=32_000,
        hidden_size=4096,
        intermediate_size=14_336,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        sliding_window=4096,
    ),
    "SmolLM3-3B": FamilyShape(
        family=smollm3,
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=11_008,
        num_heads=16,
        num_kv_heads=4,
        head_dim=128,
    ),
    "Qwen2.5-7B": FamilyShape(
        family=llama,
        vocab_size=152_064,
        hidden_size=3584,
        intermediate_size=18_944,
        num_heads=28,
        num_kv_heads=4,
        head_dim=128,
        storage=Storage(has_qkv_biases=True),
    ),
    "Qwen3-30B-A3B": FamilyShape(
        family=qwen3_moe,
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=6144,
        num_heads=32,
        num_kv_heads=4,
        head_dim=128,
        num_experts=128,
        top_k=8,
        expert_size=768,
    ),
    "Qwen3-Next-80B-A3B": FamilyShape(
        family=qwen3_next,
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=5120,
        num_heads=16,
        num_kv_heads=2,
        head_dim=256,
        num_experts=512,
        top_k=10,
        expert_size=512,
        delta_net=DeltaNetShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128),
    ),
    "Qwen3.5-35B-A3B": FamilyShape(
        family=qwen3_5_moe,
        vocab_size=248_320,
        hidden_size=2048,
        intermediate_size=6144,
        num_heads=16,
        num_kv_heads=2,
        head_dim=256,
        num_experts=256,
        top_k=8,
        expert_size=512,
        delta_net=DeltaNetShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128),
    ),
    "GLM-4.5": FamilyShape(
        family=glm4_moe,
        vocab_size=151_552,
        hidden_size=5120,
        intermediate_size=12_288,
        num_heads=96,
        num_kv_heads=8,
        head_dim=128,
        num_experts=160,
        top_k=8,
        expert_size=1536,
        storage=Storage(has_qkv_biases=True, has_float32_routers=True),
    ),
    **FAMILY_SHAPES,
}


@dataclass(frozen=True, kw_only=True)
class StepSizes:
    """Sizes the parts that compare engines."""

    # A few layers are enough to compare runs.
    num_layers: int = 5
    num_draft_layers: int = 2
    # A comparison runs three prompts of about this length, and compares so many outputs of each.
    prompt_len: int = 300
    num_outputs: int = 40
    # These two must let a request outgrow its window by a page, and then need a new page.
    sliding_window: int = 64
    sliding_prompt_len: int = 300
    # Otherwise a comparison skips the warm-up, and captures only the graph that its jobs reach.
    warms_up: bool = True
    # A step with prefill chunks is padded to fit a graph, if it then has no more tokens than this.
    max_padded_tokens: int = 512
    # The check of an engine as it serves has so many request slots and requests.
    served_max_running: int = 64
    served_num_requests: int = 70
    served_max_tokens: int = 200
    # One prompt of this length runs among so many short ones.
    long_prompt_len: int = 32_000
    num_short_prompts: int = 15
    # So many short prompts end in one step.
    num_prompts_together: int = 64


@dataclass(frozen=True, kw_only=True)
class SpeedSizes:
    """Sizes the parts that measure."""

    # The memory's bandwidth is measured on so many float32 values.
    num_bandwidth_values: int = 1 << 28
    # Each batch size is timed over so many steps, after prompts of this length.
    batch_sizes: tuple[int, ...] = (1, 8, 32)
    num_steps: int = 60
    prompt_len: int = 1024
    # Attention is timed over several layers, so that the GPU's cache cannot hold the keys.
    attention_num_layers: int = 8
    attention_seq_len: int = 4096
    attention_batch_size: int = 32
    # In the uneven batch, one context of this length is among so many short ones.
    long_seq_len: int = 32_768
    short_seq_len: int = 512
    num_short_seqs: int = 15
    # Without a drafter, a batch of this size is timed with penalties and without. With one, it is
    # the largest of `batch_sizes`.
    penalized_batch_size: int = 64
    # Prefill is timed on one prompt of this length.
    prefill_len: int = 8192
    # A hand-off is timed on the target's pages for a prompt of this length.
    transfer_len: int = 8192
    # A killed worker's replacement must be ready within this time.
    replacement_timeout_s: float = 180
    # The time of a graph is the mean of so many replays, in the best of so many rounds.
    num_replays: int = 10
    num_rounds: int = 5
