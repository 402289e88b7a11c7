"""Describes a drafter of each family for a random target. They have the widths of its shape."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from splitflash.bench.gpu.random_model import (
    MASK_TOKEN_ID,
    MTP_FINAL_NORM,
    NORM_EPS,
    ModelShape,
    qwen3_layer,
    stack_of,
)
from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.dflash import DFlashSpec
from splitflash.drafters.dflash2 import DFlash2Spec
from splitflash.drafters.dspark import DSparkSpec
from splitflash.drafters.eagle3 import Eagle3Spec
from splitflash.drafters.mtp import MtpSpec
from splitflash.drafters.small_model import SmallModelSpec
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import ModelSpec, ModuleNames, MtpLayerSpec, NormSpec

_CHECKPOINT = Checkpoint("a random drafter", Path())
_MAX_CHAIN_LENGTH = 4
_MAX_RANK = 256  # of DFlash2's selector and DSpark's Markov head


def drafter_spec(shape: ModelShape, target: ModelSpec) -> DrafterSpec | None:
    return DRAFTERS[shape.drafter](shape, target) if shape.drafter else None


def _dflash(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    return DFlashSpec(**_block_fields(shape))


def _dflash2(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    return DFlash2Spec(
        **_block_fields(shape),
        conv_kernel_size=2,
        conv_group_size=16,
        selector_rank=min(_MAX_RANK, shape.hidden_size),
        selector_top_k=16,
    )


def _dspark(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    # The anchor's own position gives its first draft token, so its block is shorter by one.
    fields = _block_fields(shape)
    fields["block_size"] -= 1
    return DSparkSpec(
        **fields,
        markov_rank=min(_MAX_RANK, shape.hidden_size),
        markov_type="gated",
        has_confidence_head=True,
        confidence_reads_token=True,
    )


def _eagle3(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    layer = qwen3_layer(shape).with_attention(q_norm=None, k_norm=None)
    return Eagle3Spec(
        checkpoint=_CHECKPOINT,
        architecture=stack_of(shape, (layer,)),
        aux_layer_ids=shape.aux_layer_ids,
        num_draft_tokens=_chain_length(shape),
        draft_vocab_size=shape.vocab_size,
        shortlist=(),
        fc_norm=False,
        norm_before_fc=False,
        norm_before_residual=False,
        norm_output=False,
    )


def _mtp(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    decoder = target.architecture.layers[-1]
    layer = MtpLayerSpec(
        module="mtp",
        embedding_norm=NormSpec(name="mtp.pre_fc_norm_embedding", eps=NORM_EPS),
        hidden_norm=NormSpec(name="mtp.pre_fc_norm_hidden", eps=NORM_EPS),
        input_proj_name="mtp.fc",
        decoder_name="mtp.layers.0",
        decoder=decoder,
        final_norm=NormSpec(name=MTP_FINAL_NORM, eps=NORM_EPS),
    )
    return MtpSpec(
        checkpoint=target.checkpoint,
        architecture=replace(target.architecture, layers=(decoder,)),
        aux_layer_ids=(len(target.architecture.layers),),
        num_draft_tokens=_chain_length(shape),
        layer=layer,
    )


def _small_model(shape: ModelShape, target: ModelSpec) -> DrafterSpec:
    architecture = stack_of(shape, (qwen3_layer(shape),) * shape.num_draft_layers)
    # A random tensor depends on its name, so the target's names would give the target's layers.
    names = ModuleNames(layers="small.layers")
    return SmallModelSpec(
        checkpoint=_CHECKPOINT,
        architecture=architecture,
        aux_layer_ids=(),
        num_draft_tokens=_chain_length(shape),
        model=replace(target, checkpoint=_CHECKPOINT, architecture=architecture, names=names),
    )


def _block_fields(shape: ModelShape) -> dict[str, Any]:
    """Return what the families that draft a whole block in one pass have in common."""
    layers = (qwen3_layer(shape, causal=False),) * shape.num_draft_layers
    return {
        "checkpoint": _CHECKPOINT,
        "architecture": stack_of(shape, layers),
        "aux_layer_ids": shape.aux_layer_ids,
        "num_draft_tokens": shape.draft_block_size - 1,
        "block_size": shape.draft_block_size,
        "mask_token_id": MASK_TOKEN_ID,
        "draft_vocab_size": shape.vocab_size,
    }


def _chain_length(shape: ModelShape) -> int:
    return min(shape.draft_block_size - 1, _MAX_CHAIN_LENGTH)


# The keys are values of `speculative.method`.
DRAFTERS: dict[str, Callable[[ModelShape, ModelSpec], DrafterSpec]] = {
    "dflash": _dflash,
    "dflash2": _dflash2,
    "dspark": _dspark,
    "eagle3": _eagle3,
    "mtp": _mtp,
    "draft_model": _small_model,
}
