"""Implements DFlash 2, which adds two things to DFlash.

Short convolutions along the draft block surround each attention and each MLP. A selector then
rescores each draft position's top-k tokens by how well they follow the token drafted before.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from splitflash.drafters.base import DraftLogits, Proposal, Proposer
from splitflash.drafters.dflash import DFlashBackbone, DFlashSpec
from splitflash.kernels.interface import UNLISTED_LOGIT, Caches
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.decoder import with_replay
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


class _ConvolutionPair:
    """Convolves the input and the output of an attention or an MLP. The input steers both."""

    def __init__(self, spec: DFlash2Spec, weights: Weights, name: str) -> None:
        hidden_size = spec.architecture.hidden_size
        kernel_size = spec.conv_kernel_size
        self._kernels = weights.kernels
        self._kernel_size = kernel_size
        base_kernels = weights.tensor(f"{name}.base_kernel", 2, kernel_size, hidden_size)
        self._base_kernels = base_kernels.float()
        num_outputs = 2 * kernel_size * hidden_size // spec.conv_group_size
        self._kernel_proj = weights.matrix(
            {f"{name}.kernel_projection": num_outputs}, inputs=hidden_size
        )

    def convolve_input(self, x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
        """Return the convolved input, and the dynamic kernel to pass to `convolve_output`."""
        dynamic_kernels = self._kernels.logits(x, self._kernel_proj)
        dynamic_kernels = dynamic_kernels.unflatten(1, (2, self._kernel_size, -1))
        input_kernel, output_kernel = dynamic_kernels.unbind(1)
        blocks = x.unflatten(0, (-1, block_size))
        output = self._kernels.convolve_blocks(blocks, self._base_kernels[0], input_kernel)
        return output.flatten(0, 1), output_kernel

    def convolve_output(
        self, x: Tensor, block_size: int, dynamic_kernel: Tensor, residual: Tensor
    ) -> Tensor:
        """Return the sum of `residual` and the convolved output."""
        blocks = x.unflatten(0, (-1, block_size))
        output = self._kernels.convolve_blocks(
            blocks, self._base_kernels[1], dynamic_kernel, residual.view_as(blocks)
        )
        return output.flatten(0, 1)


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
        self._run_forward = with_replay(self._forward, weights)

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        backbone = self.backbone
        embeddings = backbone.embed_blocks(anchors, num_draft_tokens)
        (hidden_states,) = self._run_forward(caches, embeddings)
        draft_states = backbone.select_draft_positions(hidden_states, num_draft_tokens).contiguous()
        logits = self.head.to_target_vocab(backbone.logits(draft_states, caches))

        # These are [sequence, draft position, top-k], and the gates end in the selector's rank.
        by_position = (len(anchors), num_draft_tokens, -1)
        top_logits, top_ids = self.kernels.top_logits(logits.flatten(0, 1), self.top_k)
        top_logits = top_logits.view(by_position)
        top_ids = top_ids.view(by_position)
        gates = self.kernels.logits(draft_states.flatten(0, 1), self.selector_proj)
        gates = gates.view(by_position)

        previous_ids = anchors
        for position in range(num_draft_tokens):
            candidate_ids = top_ids[:, position]
            query = self.predecessor_codebook[previous_ids] * gates[:, position]
            pair_scores = (self.successor_codebook[candidate_ids] * query[:, None]).sum(dim=2)
            scores = top_logits[:, position] + pair_scores
            position_logits = torch.full_like(logits[:, 0], UNLISTED_LOGIT)
            position_logits.scatter_(1, candidate_ids, scores)
            confidence = backbone.confidence(scores)
            previous_ids = yield DraftLogits(position_logits[:, None], confidence)

    def _forward(self, caches: Caches, x: Tensor) -> list[Tensor]:
        kernels = self.kernels
        block_size = caches[DRAFT_KV].metadata.max_query_len
        layers = zip(self.backbone.layers, self.attention_convs, self.mlp_convs, strict=True)
        for layer, attention_conv, mlp_conv in layers:
            y = kernels.norm(x, layer.mixer_norm)
            y, output_kernel = attention_conv.convolve_input(y, block_size)
            y = layer.run_mixer(y, caches)
            x = attention_conv.convolve_output(y, block_size, output_kernel, residual=x)

            y = kernels.norm(x, layer.feed_forward_norm)
            y, output_kernel = mlp_conv.convolve_input(y, block_size)
            y = layer.run_feed_forward(y)
            x = mlp_conv.convolve_output(y, block_size, output_kernel, residual=x)
        return [kernels.norm(x, self.backbone.norm)]


def _load_codebook(spec: DFlash2Spec, weights: Weights, codebook: str) -> Tensor:
    # The authors' code saves a codebook with `.weight`, but their published files lack that.
    name = f"candidate_selector.{codebook}"
    if name not in weights:
        name += ".weight"
    return weights.tensor(name, spec.architecture.vocab_size, spec.selector_rank)
