"""Implements DFlash 2, which adds two things to DFlash.

Short convolutions along the draft block surround each attention and each MLP. A selector then
rescores each draft position's top-k tokens by how well they follow the token drafted before.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DraftLogits, Proposal, Proposer
from splitflash.drafters.dflash import DFlashBackbone, DFlashSpec
from splitflash.kernels.interface import UNLISTED_LOGIT, Caches
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

# In the authors' own format, these keys are required.
_SPECULATORS_DEFAULTS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


@dataclass(frozen=True, kw_only=True)
class DFlash2Spec(DFlashSpec):
    methods = ("dflash2", "dflash")
    architectures = ("DFlash2DraftModel",)
    default_sliding_window_non_causal = True

    conv_kernel_size: int
    conv_group_size: int  # so many channels share a dynamic weight
    selector_rank: int
    selector_top_k: int

    @classmethod
    def from_config(cls, config: "DrafterConfig", **subclass_fields: Any) -> Self:
        sizes = {
            key: config.get_int(key, default if config.is_speculators else None)
            for key, default in _SPECULATORS_DEFAULTS.items()
        }
        spec = super().from_config(config, **sizes, **subclass_fields)
        if spec.architecture.hidden_size % spec.conv_group_size:
            raise config.unsupported("conv_group_size")
        if spec.selector_top_k > spec.draft_vocab_size:
            raise config.unsupported("selector_top_k")
        return spec

    def make_proposer(self, backbone: DFlashBackbone, weights: Weights) -> Proposer:
        return DFlash2Proposer(self, backbone, weights)


def convolve(x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor) -> Tensor:
    """Mix each position of `[block, position, hidden]` with those before it in its draft block.

    The weight for the position `offset` places back is the sum of `base_kernel`, which is
    `[offset, hidden]`, and `dynamic_kernel`, which is `[block, position, offset, channel group]`.
    """
    block_size = x.shape[1]
    num_groups = dynamic_kernel.shape[3]
    grouped = x.unflatten(2, (num_groups, -1))
    output = x.new_zeros(())
    for offset, base_weight in enumerate(base_kernel.unflatten(1, (num_groups, -1))):
        shifted = F.pad(grouped, (0, 0, 0, 0, offset, 0))[:, :block_size]
        weight = base_weight + dynamic_kernel[:, :, offset, :, None]
        output = output + weight * shifted
    return output.flatten(2)


class _ConvolutionPair:
    """Convolves the input and the output of an attention or an MLP. The input steers both."""

    def __init__(self, spec: DFlash2Spec, weights: Weights, name: str) -> None:
        hidden_size = spec.architecture.hidden_size
        kernel_size = spec.conv_kernel_size
        self._kernels = weights.kernels
        self._block_size = spec.block_size
        self._kernel_size = kernel_size
        base_kernels = weights.tensor(f"{name}.base_kernel", 2, kernel_size, hidden_size)
        self._base_kernels = base_kernels.float()
        num_outputs = 2 * kernel_size * hidden_size // spec.conv_group_size
        self._kernel_proj = weights.matrix(
            {f"{name}.kernel_projection": num_outputs}, inputs=hidden_size
        )

    def convolve_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the convolved input, and the dynamic kernel to pass to `convolve_output`."""
        dynamic_kernels = self._kernels.logits(x, self._kernel_proj)
        input_kernel, output_kernel = dynamic_kernels.unflatten(
            1, (2, self._kernel_size, -1)
        ).unbind(1)
        return self._convolve(x, self._base_kernels[0], input_kernel), output_kernel

    def convolve_output(self, x: Tensor, dynamic_kernel: Tensor) -> Tensor:
        return self._convolve(x, self._base_kernels[1], dynamic_kernel)

    def _convolve(self, x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor) -> Tensor:
        by_block = (-1, self._block_size)
        blocks = x.unflatten(0, by_block)
        output = convolve(blocks, base_kernel, dynamic_kernel.unflatten(0, by_block))
        return output.flatten(0, 1).to(x.dtype)


class DFlash2Proposer:
    def __init__(self, spec: DFlash2Spec, backbone: DFlashBackbone, weights: Weights) -> None:
        self.backbone = backbone
        self.head = backbone.head
        self.kernels = weights.kernels
        self.top_k = spec.selector_top_k
        prefixes = [f"layers.{layer_id}" for layer_id in range(len(backbone.layers))]
        self.attention_convs = [
            _ConvolutionPair(spec, weights, f"{prefix}.attention_conv") for prefix in prefixes
        ]
        self.mlp_convs = [
            _ConvolutionPair(spec, weights, f"{prefix}.mlp_conv") for prefix in prefixes
        ]
        self.selector_proj = weights.matrix(
            {"candidate_selector.hidden_projection": spec.selector_rank},
            inputs=spec.architecture.hidden_size,
        )
        self.predecessor_codebook = _load_codebook(spec, weights, "predecessor_codebook")
        self.successor_codebook = _load_codebook(spec, weights, "successor_codebook")

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        backbone = self.backbone
        hidden_states = self._forward(anchors, caches)
        draft_states = backbone.select_draft_positions(hidden_states, num_draft_tokens).contiguous()
        logits = self.head.to_target_vocab(backbone.logits(draft_states, caches))
        top_logits, top_ids = logits.topk(self.top_k, dim=2)
        gates = self.kernels.logits(draft_states.flatten(0, 1), self.selector_proj)
        gates = gates.unflatten(0, draft_states.shape[:2])  # [sequence, draft position, rank]

        previous_ids = anchors
        for position in range(num_draft_tokens):
            candidate_ids = top_ids[:, position]
            query = self.predecessor_codebook[previous_ids] * gates[:, position]
            pair_scores = (self.successor_codebook[candidate_ids] * query[:, None]).sum(dim=2)
            position_logits = torch.full_like(logits[:, 0], UNLISTED_LOGIT)
            position_logits.scatter_(1, candidate_ids, top_logits[:, position] + pair_scores)
            previous_ids = yield DraftLogits(position_logits[:, None])

    def _forward(self, anchors: Tensor, caches: Caches) -> Tensor:
        kernels = self.kernels
        x = self.backbone.embed_blocks(anchors)
        layers = zip(self.backbone.layers, self.attention_convs, self.mlp_convs, strict=True)
        for layer, attention_conv, mlp_conv in layers:
            y, output_kernel = attention_conv.convolve_input(kernels.norm(x, layer.mixer_norm))
            x = x + attention_conv.convolve_output(layer.run_mixer(y, caches), output_kernel)
            y, output_kernel = mlp_conv.convolve_input(kernels.norm(x, layer.feed_forward_norm))
            x = x + mlp_conv.convolve_output(layer.run_feed_forward(y), output_kernel)
        return kernels.norm(x, self.backbone.norm)


def _load_codebook(spec: DFlash2Spec, weights: Weights, codebook: str) -> Tensor:
    # The authors' code saves a codebook with `.weight`, but their published files lack that.
    name = f"candidate_selector.{codebook}"
    if name not in weights:
        name += ".weight"
    return weights.tensor(name, spec.architecture.vocab_size, spec.selector_rank)
