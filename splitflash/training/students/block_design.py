"""This module chooses the shape of a block student: one for DFlash, DFlash 2 or DSpark.

A trainer's saved state fits only the shape that it was trained in. So designs have numbers, which
the state records, and a resumed run goes on in the design with which it began.
"""

import math
from dataclasses import dataclass

from splitflash.training.students.layers import DecoderConfig, paired_heads_config
from splitflash.training.teacher import Teacher

FIRST_DESIGN = 1  # a state that records no design has this one
LATEST_DESIGN = 2

# The student gets a layer for each so many units of the target's num_layers * hidden_size.
_TARGET_SIZE_PER_LAYER = 32768
_MIN_LAYERS = 2
_MAX_LAYERS = 5


@dataclass(frozen=True)
class BlockDesign:
    """These are the sizes of a block student, and the ways in which its designs differ."""

    decoder: DecoderConfig
    # In a causal block no row sees a later one, so training can stop at a block's first mistake.
    is_causal: bool
    # Whether `fc` reads each token's embedding too, and the layers start with circuits.
    has_circuits: bool
    embedding_size: float  # the root mean square to which a block's embeddings are scaled
    codebook_rank: int  # of DFlash 2's selector, and of DSpark's Markov head
    conv_group_size: int  # in DFlash 2, this many channels share one dynamic weight
    selector_top_k: int  # DFlash 2's selector rescores this many candidates for each draft
    peak_learning_rate: float
    # A training step starts draft blocks at this part of the anchors.
    trained_anchor_fraction: float


def choose_block_design(teacher: Teacher, design_number: int) -> BlockDesign:
    """Return the design with this number, sized for the teacher's target."""
    hidden_size = teacher.hidden_size
    num_layers = teacher.num_layers * hidden_size // _TARGET_SIZE_PER_LAYER
    num_layers = min(_MAX_LAYERS, max(_MIN_LAYERS, num_layers))
    if design_number == FIRST_DESIGN:
        return _first_design(teacher, num_layers)
    return _second_design(hidden_size, num_layers)


def _second_design(hidden_size: int, num_layers: int) -> BlockDesign:
    """Return the design of new runs, whose draft block is causal and starts with circuits."""
    # The MLP is 4/3 as wide as the state, rounded up to a multiple of 64.
    intermediate_size = math.ceil(hidden_size / 48) * 64
    return BlockDesign(
        decoder=paired_heads_config(hidden_size, num_layers, intermediate_size),
        is_causal=True,
        has_circuits=True,
        embedding_size=0.2,  # a larger mask would drown what attention brings
        # A codebook has a row for every token, so at a high rank it would outweigh the layers.
        codebook_rank=max(1, hidden_size // 192) * 8,
        conv_group_size=64 if hidden_size % 64 == 0 else 16,
        selector_top_k=32,
        peak_learning_rate=1.4e-3,  # at a higher one, the first layer soon garbles the circuits
        trained_anchor_fraction=1.0,
    )


def _first_design(teacher: Teacher, num_layers: int) -> BlockDesign:
    """Return the design that no new run takes, and that older run folders need."""
    attention = teacher.model.architecture.layers[0].attention
    decoder = DecoderConfig(
        num_layers=num_layers,
        hidden_size=teacher.hidden_size,
        intermediate_size=2 * teacher.hidden_size,
        num_heads=attention.num_heads,
        num_kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        rope_theta=1e4,
    )
    return BlockDesign(
        decoder=decoder,
        is_causal=False,
        has_circuits=False,
        embedding_size=1.0,
        codebook_rank=64,
        conv_group_size=16,
        selector_top_k=16,
        peak_learning_rate=2.2e-3,
        trained_anchor_fraction=0.2,
    )
