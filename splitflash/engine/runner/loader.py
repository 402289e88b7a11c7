"""The target and its drafter, loaded. A GPU's pools are sized by the room that they leave."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.engine.cache.memory import out_of_memory
from splitflash.engine.spec import DRAFT, TARGET, EngineSpec
from splitflash.kernels.base import Kernels
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class Networks:
    model: Transformer
    encoder: DraftKVWriter | None
    proposer: Proposer | None
    fingerprints: dict[str, str]  # by cache group
    tp_group: TensorParallelGroup


@out_of_memory("the weights", "Raise tensor_parallel for this role, or free the GPU of other work.")
def load_networks(
    spec: EngineSpec,
    kernels: Kernels,
    open_weights: Callable[..., Weights] = Weights,
    tp_group: TensorParallelGroup = SINGLE_RANK,
) -> Networks:
    limits, dtype, drafter = spec.limits, getattr(torch, spec.dtype), spec.drafter
    positions = limits.max_length + limits.lookahead
    weights = open_weights(spec.model.checkpoint, kernels, dtype, spec.device, tp_group)
    model = Transformer(spec.model, weights, positions, drafter.aux_layer_ids if drafter else ())
    fingerprints, encoder, proposer = {TARGET: weights.fingerprint()}, None, None
    if drafter:
        weights = open_weights(drafter.checkpoint, kernels, dtype, spec.device, tp_group)
        within = drafter.checkpoint == spec.model.checkpoint
        fingerprints[DRAFT] = fingerprints[TARGET] if within else weights.fingerprint()
        encoder = drafter.load(weights, model, positions)
        if limits.max_draft_tokens:
            weights.exact = not spec.shortcuts  # draft KV is exact, since peers share it
            proposer = encoder.load_proposer(weights, limits.max_running + 1)
    with suppress(AttributeError):  # glibc would keep the room of the copies that packing makes
        ctypes.CDLL(None).malloc_trim(0)
    return Networks(model, encoder, proposer, fingerprints, tp_group)
