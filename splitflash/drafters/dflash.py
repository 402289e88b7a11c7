"""DFlash (arXiv 2602.06036): a whole block of drafts from one pass over mask tokens.

A position's draft KV is a function of the target's states at that position alone.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DrafterSpec, DraftKVWriter, DraftLogits, Proposal, Proposer
from splitflash.drafters.head import load_embedding, load_head
from splitflash.kernels.base import Caches, Norm, Rotary
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.transformer import (
    Layer,
    Transformer,
    load_kv,
    pass_through,
    replayed,
    rope_table,
)
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class DFlashSpec(DrafterSpec):
    methods: ClassVar[tuple[str, ...]] = ("dflash",)
    architectures = ("DFlashDraftModel",)
    # Defaults in which the families that are built on this one differ.
    anchor_drafts: ClassVar[bool] = False  # the anchor's own row gives the first draft
    windows_look_ahead: ClassVar[bool] = False

    block_size: int
    mask_token_id: int
    head_size: int
    shortlist: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None

    @classmethod
    def describe(cls, config: "DrafterConfig", **own: object) -> Self:
        arch = config.block_architecture(windows_look_ahead=cls.windows_look_ahead)
        skipped = int(not config.get("sample_from_anchor", cls.anchor_drafts))
        block_size = config.count("block_size", 8 if config.speculators else 16, least=skipped + 1)
        taps = ("aux_hidden_state_layer_ids", 1) if config.speculators else ("target_layer_ids", 0)
        return cls(
            checkpoint=config.checkpoint,
            architecture=arch,
            aux_layer_ids=config.taps(*taps),
            num_draft_tokens=block_size - skipped,
            block_size=block_size,
            mask_token_id=config.token("mask_token_id"),
            head_size=config.head_size(),
            shortlist=config.shortlist(),
            embedding_scale=float(config.get("input_embedding_scale", 1)),
            logit_scale=float(config.get("output_multiplier", 1)),
            logit_cap=max(float(config.get("final_logit_softcapping", 0)), 0) or None,
            **own,
        )

    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter:
        return DFlashKVWriter(self, weights, target, positions)

    def proposer(self, backbone: "Backbone", weights: Weights) -> Proposer:
        return DFlashProposer(backbone)


class DFlashKVWriter:
    def __init__(
        self, spec: DFlashSpec, weights: Weights, target: Transformer, positions: int
    ) -> None:
        arch = spec.architecture
        hidden = arch.hidden_size
        attentions = [f"layers.{index}.self_attn" for index in range(len(arch.layers))]
        self.spec, self.target, self.kernels = spec, target, weights.kernels
        self.rope = rope_table(arch, positions, weights.device)
        self.fuse = weights.matrix({"fc": hidden}, len(spec.aux_layer_ids) * hidden)
        self.norm = weights.norm("hidden_norm", hidden, arch.norm_eps)
        # Every layer projects the same vector, so one product serves them all.
        self.kv = load_kv(weights, attentions, arch, hidden)
        norms = [weights.tensor(f"{a}.k_norm.weight", arch.head_dim) for a in attentions]
        self.rotary = Rotary(self.rope, None, Norm(torch.stack(norms), arch.norm_eps))

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        caches: Caches,
    ) -> None:
        self.kernels.replay(self._store, caches, *aux_hidden_states)

    def _store(self, caches: Caches, *aux_hidden_states: Tensor) -> list[Tensor]:
        context = self.kernels.linear(self.kernels.join(aux_hidden_states), self.fuse)
        kv = self.kernels.linear(context, self.kv, self.norm)
        self.kernels.store_layers(kv, self.rotary, *caches[DRAFT_KV])
        return []

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        return self.spec.proposer(Backbone(self, weights, slots), weights)


class Backbone:
    """The pass over a block, which DFlash 2 and DSpark share."""

    def __init__(self, encoder: DFlashKVWriter, weights: Weights, slots: int) -> None:
        spec, arch = encoder.spec, encoder.spec.architecture
        self.spec, self.kernels = spec, weights.kernels
        self.embedding = load_embedding(weights, encoder.target)
        self.layers = [
            Layer(weights, f"layers.{index}", index, arch, encoder.rope, spec.cache_groups)
            for index in range(len(arch.layers))
        ]
        self.norm = weights.norm("norm", arch.hidden_size, arch.norm_eps)
        self.head = load_head(weights, encoder.target, spec.head_size, spec.shortlist, slots)
        self._pass = replayed(self._forward, weights, arch)

    def embed(self, anchors: Tensor) -> Tensor:
        """The block keeps its trained size however few drafts are wanted: shorter ones do worse."""
        spec = self.spec
        block = F.pad(anchors[:, None], (0, spec.block_size - 1), value=spec.mask_token_id)
        x = self.embedding.rows(block.flatten())
        return x if spec.embedding_scale == 1 else x * spec.embedding_scale

    def states(self, anchors: Tensor, caches: Caches, width: int) -> Tensor:
        (x,) = self._pass(caches, self.embed(anchors))
        return self.drafting(x, width)

    def drafting(self, x: Tensor, width: int) -> Tensor:
        """Of every row's state, those that give the drafts: `[sequence, width, hidden]`."""
        first = self.spec.block_size - self.spec.num_draft_tokens
        return x.unflatten(0, (-1, self.spec.block_size))[:, first : first + width]

    def scores(self, states: Tensor, slots: Tensor) -> Tensor:
        spec, flat = self.spec, states.flatten(0, 1).contiguous()
        scores = self.head.scores(flat, slots).unflatten(0, states.shape[:2])
        if spec.logit_scale != 1:
            scores = scores * spec.logit_scale
        return torch.tanh(scores / spec.logit_cap) * spec.logit_cap if spec.logit_cap else scores

    def _forward(self, caches: Caches, x: Tensor) -> list[Tensor]:
        return [*pass_through(self.layers, self.norm, x, caches)][-1:]


class DFlashProposer:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.head = backbone, backbone.head

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        states = self.backbone.states(anchors, caches, width)
        yield DraftLogits(
            self.head.spread(self.backbone.scores(states, caches[DRAFT_KV].metadata.request_slots))
        )
