"""DFlash (arXiv 2602.06036): a whole block of drafts from one pass over mask tokens.

A position's draft KV is a function of the target's states at that position alone. So it can be
chunked, paged, cached and sent exactly as target KV is.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import ContextEncoder, DrafterSpec, Proposer
from splitflash.kernels.base import Batch
from splitflash.models.transformer import Layer, Transformer, load_rotary
from splitflash.models.weights import Weights

_UNLISTED = -80.0  # all but never drafted, unless a grammar allows nothing else


@dataclass(frozen=True)
class DFlashSpec(DrafterSpec):
    mask_token_id: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None

    def load_encoder(self, weights: Weights, rope: Tensor) -> ContextEncoder:
        return DFlashEncoder(self, weights, rope)

    def load_proposer(self, weights: Weights, rope: Tensor, target: Transformer) -> Proposer:
        return DFlashProposer(self, weights, rope, target)


class DFlashEncoder:
    def __init__(self, spec: DFlashSpec, weights: Weights, rope: Tensor) -> None:
        arch = spec.architecture
        hidden, kv = arch.hidden_size, arch.kv_heads * arch.head_dim
        attentions = [f"layers.{index}.self_attn" for index in range(len(arch.layers))]
        self.kernels = weights.kernels
        self.fuse = weights.matrix({"fc": hidden}, len(spec.taps) * hidden)
        self.norm = weights.norm("hidden_norm", hidden, arch.norm_eps)
        # Every layer projects the same vector, so one product serves them all.
        self.kv = weights.matrix({f"{a}.{x}_proj": kv for a in attentions for x in "kv"}, hidden)
        self.rotaries = [load_rotary(weights, name, arch, rope) for name in attentions]

    def store(self, tapped: list[Tensor], cache: Tensor, batch: Batch) -> None:
        context = self.kernels.linear(torch.cat(tapped, dim=1), self.fuse)
        by_layer = self.kernels.linear(context, self.kv, self.norm).chunk(len(self.rotaries), dim=1)
        for layer, (kv, rotary) in enumerate(zip(by_layer, self.rotaries, strict=True)):
            self.kernels.rope_store(kv, rotary, cache, layer, batch)


class DFlashProposer:
    def __init__(
        self, spec: DFlashSpec, weights: Weights, rope: Tensor, target: Transformer
    ) -> None:
        arch = spec.architecture
        self.spec, self.target, self.kernels = spec, target, weights.kernels
        self.layers = [Layer(weights, "", index, arch, rope) for index in range(len(arch.layers))]
        self.norm = weights.norm("norm", arch.hidden_size, arch.norm_eps)
        self.head = target.head
        if spec.shortlist:
            common = torch.arange(spec.shortlist, device=weights.device)
            self.head = self.kernels.pack(self.kernels.embed(common, target.head))

    def propose(self, anchors: Tensor, cache: Tensor, batch: Batch, width: int) -> Tensor:
        spec = self.spec
        # The block keeps its trained size however few drafts are wanted: shorter ones draft worse.
        block = F.pad(anchors[:, None], (0, spec.block_size - 1), value=spec.mask_token_id)
        x = self.target.embed(block.flatten())
        if spec.embedding_scale != 1:
            x = x * spec.embedding_scale
        (x,) = self.kernels.replay(self._forward, x, cache, batch)
        wanted = x.unflatten(0, block.shape)[:, 1 : width + 1].flatten(0, 1).contiguous()
        logits = self.kernels.logits(wanted, self.head)
        if spec.logit_scale != 1:
            logits = logits * spec.logit_scale
        if spec.logit_cap:
            logits = torch.tanh(logits / spec.logit_cap) * spec.logit_cap
        if spec.shortlist:
            unlisted = spec.architecture.vocab_size - spec.shortlist
            logits = F.pad(logits, (0, unlisted), value=_UNLISTED)
        return logits.unflatten(0, (len(anchors), width))

    def _forward(self, x: Tensor, cache: Tensor, batch: Batch) -> list[Tensor]:
        for layer in self.layers:
            x = layer(x, cache, batch)
        return [self.kernels.norm(x, self.norm)]
