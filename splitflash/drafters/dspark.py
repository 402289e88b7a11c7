"""DSpark (arXiv 2607.05147): DFlash, with heads that read the draft before each slot.

The Markov head corrects the slot's logits. The confidence head says how likely it is to stand.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from splitflash.drafters.base import DraftLogits, Proposal, Proposer
from splitflash.drafters.dflash import Backbone, DFlashSpec
from splitflash.kernels.base import Caches
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class DSparkSpec(DFlashSpec):
    methods = ("dspark",)
    architectures = ("Qwen3DSparkModel",)
    anchor_drafts = True

    markov_rank: int  # 0 for no Markov head
    markov_type: str
    has_confidence: bool
    confidence_reads_token: bool

    @classmethod
    def describe(cls, config: "DrafterConfig", **own: object) -> Self:
        rank = config.count("markov_rank", 256 if config.speculators else None, least=0)
        markov_type = config.get("markov_head_type", "vanilla")
        if markov_type not in ("vanilla", "gated", "rnn"):
            raise config.refusal("markov_head_type")
        return super().describe(
            config,
            markov_rank=rank,
            markov_type=markov_type,
            has_confidence=bool(config.get("enable_confidence_head", config.speculators)),
            confidence_reads_token=bool(rank and config.get("confidence_head_with_markov", True)),
        )

    @property
    def gives_confidence(self) -> bool:
        return self.has_confidence

    def proposer(self, backbone: Backbone, weights: Weights) -> Proposer:
        return DSparkProposer(self, backbone, weights)


class _Markov:
    def __init__(self, spec: DSparkSpec, weights: Weights) -> None:
        hidden, rank = spec.architecture.hidden_size, spec.markov_rank
        self._kernels, self._type = weights.kernels, spec.markov_type
        self.words = weights.tensor(
            "markov_head.markov_w1.weight", spec.architecture.vocab_size, rank
        )
        self._out = weights.matrix({"markov_head.markov_w2": spec.head_size}, rank)
        if self._type == "gated":
            self._mix = weights.matrix({"markov_head.gate_proj": rank}, hidden + rank)
        elif self._type == "rnn":
            self._mix = weights.matrix({"markov_head.joint_proj": 3 * rank}, hidden + 2 * rank)

    def step(self, word: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to a slot's scores, and the memory for the next slot."""
        ops, latent = self._kernels, word
        if self._type == "gated":
            latent = word * ops.linear(torch.cat([state, word], dim=1), self._mix).sigmoid()
        elif self._type == "rnn":
            joint = ops.linear(torch.cat([memory, word, state], dim=1), self._mix)
            keep, candidate, output = joint.chunk(3, dim=1)
            memory, latent = candidate.tanh().lerp(memory, keep.sigmoid()), output.tanh()
        return ops.logits(latent, self._out), memory


class DSparkProposer:
    def __init__(self, spec: DSparkSpec, backbone: Backbone, weights: Weights) -> None:
        self.spec, self.backbone, self.head = spec, backbone, backbone.head
        self.markov = _Markov(spec, weights) if spec.markov_rank else None
        self.confidence = None
        if spec.has_confidence:
            inputs = spec.architecture.hidden_size + spec.markov_rank * spec.confidence_reads_token
            self.confidence = weights.matrix({"confidence_head.proj": 1}, inputs)

    def propose(self, anchors: Tensor, caches: Caches, width: int) -> Proposal:
        states = self.backbone.states(anchors, caches, width)
        scores = self.backbone.scores(states, caches[DRAFT_KV].metadata.request_slots)
        previous, memory = anchors, states.new_zeros(len(anchors), self.spec.markov_rank)
        for state, score in zip(states.unbind(1), scores.unbind(1), strict=True):
            features, chance = state, None
            if self.markov:
                word = self.markov.words[previous]
                bias, memory = self.markov.step(word, state, memory)
                score = score + bias
                if self.spec.confidence_reads_token:
                    features = torch.cat([state, word], dim=1)
            if self.confidence:
                odds = self.backbone.kernels.logits(features.contiguous(), self.confidence)
                chance = odds[:, 0].sigmoid()
            previous = yield DraftLogits(self.head.spread(score[:, None]), chance)
