"""Loads the target and its drafter. A GPU's pools are sized by the memory that they leave."""

from collections.abc import Callable
from dataclasses import dataclass

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.engine.cache.memory import out_of_memory
from splitflash.engine.runner.recorder import HiddenStateRecorder
from splitflash.engine.spec import EngineSpec
from splitflash.heap import trim_heap
from splitflash.kernels.interface import Kernels
from splitflash.kernels.quantized import WeightFormat
from splitflash.models.cache_groups import target_groups
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights


@dataclass(frozen=True)
class LoadedModels:
    """Holds one rank's weights."""

    target: Transformer
    draft_kv_writer: DraftKVWriter | None
    proposer: Proposer | None  # a worker that never decodes has none
    recorder: HiddenStateRecorder | None
    # Peers compare these hashes of the checkpoints' tensors before any page moves.
    target_fingerprint: str
    draft_fingerprint: str
    tp_group: TensorParallelGroup


@out_of_memory("the weights", "Raise tensor_parallel for this role, or free the GPU of other work.")
def load_models(
    spec: EngineSpec,
    kernels: Kernels,
    open_weights: Callable[..., Weights] = Weights,
    tp_group: TensorParallelGroup = SINGLE_RANK,
) -> LoadedModels:
    """Load this rank's weights, and warn of any tensor in the checkpoints that nothing reads."""

    def open_checkpoint(checkpoint: Checkpoint) -> Weights:
        return open_weights(checkpoint, kernels, spec.torch_dtype, spec.device, tp_group)

    max_positions = spec.limits.max_positions
    target_weights = open_checkpoint(spec.model.checkpoint)
    target_weights.quantize_to = spec.quantization
    groups = target_groups(spec.model.architecture)
    target = Transformer(spec.model, target_weights, max_positions, groups, spec.aux_layer_ids)
    target_fingerprint = target_weights.fingerprint()

    draft_kv_writer = None
    proposer = None
    draft_weights = target_weights  # an MTP layer is in the target's checkpoint
    draft_fingerprint = target_fingerprint
    if spec.drafter:
        if spec.drafter.checkpoint != spec.model.checkpoint:
            draft_weights = open_checkpoint(spec.drafter.checkpoint)
            draft_fingerprint = draft_weights.fingerprint()
        if spec.quantization:  # Drafters are small, and small models lose the most in four bits.
            draft_weights.quantize_to = WeightFormat.INT8
        draft_kv_writer = spec.drafter.load_kv_writer(draft_weights, target, max_positions)
        if spec.limits.max_draft_tokens:
            # Only the proposer may have coarse weights, since peers must agree on draft KV.
            draft_weights.exact = not spec.allows_draft_shortcuts
            proposer = draft_kv_writer.load_proposer(draft_weights, spec.limits.max_running + 1)

    # Only a worker with a proposer reads all of a drafter, so only it can tell what is left over.
    drafts_with_mtp = proposer is not None and draft_weights is target_weights
    if not drafts_with_mtp:
        for mtp_layer in spec.model.mtp_layers:  # the model's answers never use them
            target_weights.skip(mtp_layer.module)
    target_weights.warn_of_unread_tensors()
    if proposer and not drafts_with_mtp:
        draft_weights.warn_of_unread_tensors()

    # glibc would keep the memory of the copies that packing the weights has made.
    trim_heap()
    return LoadedModels(
        target=target,
        draft_kv_writer=draft_kv_writer,
        proposer=proposer,
        recorder=HiddenStateRecorder() if spec.recorded_layer_ids else None,
        target_fingerprint=target_fingerprint,
        draft_fingerprint=draft_fingerprint,
        tp_group=tp_group,
    )
