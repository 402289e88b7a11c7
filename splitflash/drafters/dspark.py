"""Implements DSpark (arXiv 2607.05147): DFlash, with two heads that read the previous draft token.

The Markov head corrects a draft position's logits. The confidence head estimates how likely that
position is to be accepted.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from splitflash.drafters.base import DraftLogits, Proposal, Proposer
from splitflash.drafters.dflash import DFlashBackbone, DFlashSpec
from splitflash.kernels.interface import Caches
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

_SPECFORGE_CLASS = "DSparkDraftModel"
# The heads' modules go by DeepSpec's names, by those of early SpecForge, or by ModelOpt's.
_MARKOV_PREFIXES = ("markov_head.", "logit_head.markov_head.", "")
_CONFIDENCE_MODULES = ("confidence_head.proj", "logit_head.confidence_head.proj", "confidence_proj")


@dataclass(frozen=True, kw_only=True)
class DSparkSpec(DFlashSpec):
    methods = ("dspark", "dflash")  # DeepSpec saves its DFlash as a DSpark without heads
    architectures = ("Qwen3DSparkModel", _SPECFORGE_CLASS)
    default_sample_from_anchor = True
    inherits_gemmas_scales = False

    markov_rank: int  # 0 means that there is no Markov head
    markov_type: str
    has_confidence_head: bool
    confidence_reads_token: bool  # it also reads the Markov head's embedding of the previous token

    @classmethod
    def from_config(cls, config: "DrafterConfig", **subclass_fields: Any) -> Self:
        default_rank = 256 if config.is_speculators else None
        markov_rank = config.get_int("markov_rank", default_rank, minimum=0)
        markov_type = str(config.get("markov_head_type", "vanilla")).lower()
        if markov_type not in ("vanilla", "gated", "rnn"):
            raise config.unsupported("markov_head_type")
        # Without a flag, SpecForge has a confidence head if that head's loss has a weight.
        has_confidence_loss = config.get("confidence_head_alpha", 0) > 0
        has_confidence_head = config.get_flag(
            "enable_confidence_head",
            "use_confidence_head",
            default=config.is_speculators or has_confidence_loss,
        )
        with_markov = config.get_flag(
            "confidence_head_with_markov", default=config.family_name != _SPECFORGE_CLASS
        )
        return super().from_config(
            config,
            markov_rank=markov_rank,
            markov_type=markov_type,
            has_confidence_head=has_confidence_head,
            confidence_reads_token=markov_rank > 0 and with_markov,
            **subclass_fields,
        )

    def make_proposer(self, backbone: DFlashBackbone, weights: Weights) -> Proposer:
        return DSparkProposer(self, backbone, weights)


class _MarkovHead:
    """Computes a low-rank bias for a draft position's logits, from the token before it."""

    def __init__(self, spec: DSparkSpec, weights: Weights) -> None:
        hidden_size = spec.architecture.hidden_size
        vocab_size = spec.architecture.vocab_size
        rank = spec.markov_rank
        self._kernels = weights.kernels
        self._type = spec.markov_type
        first_module = weights.find_module(*(f"{prefix}markov_w1" for prefix in _MARKOV_PREFIXES))
        prefix = first_module.removesuffix("markov_w1")
        self.embedding = weights.tensor(f"{prefix}markov_w1.weight", vocab_size, rank)
        self._output_proj = weights.matrix(
            {f"{prefix}markov_w2": spec.draft_vocab_size}, inputs=rank
        )
        if self._type == "gated":
            self._gate_proj = weights.matrix(
                {f"{prefix}gate_proj": rank}, inputs=hidden_size + rank
            )
        elif self._type == "rnn":
            self._joint_proj = weights.matrix(
                {f"{prefix}joint_proj": 3 * rank}, inputs=hidden_size + 2 * rank
            )

    def step(
        self, token_embedding: Tensor, hidden_states: Tensor, rnn_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the bias for this draft position, and the RNN's state for the next."""
        kernels = self._kernels
        latent = token_embedding
        if self._type == "gated":
            inputs = torch.cat([hidden_states, token_embedding], dim=1)
            latent = token_embedding * kernels.linear(inputs, self._gate_proj).sigmoid()
        elif self._type == "rnn":
            inputs = torch.cat([rnn_state, token_embedding, hidden_states], dim=1)
            keep_gate, candidate, output = kernels.linear(inputs, self._joint_proj).chunk(3, dim=1)
            rnn_state = candidate.tanh().lerp(rnn_state, keep_gate.sigmoid())
            latent = output.tanh()
        return kernels.logits(latent, self._output_proj), rnn_state


class DSparkProposer:
    def __init__(self, spec: DSparkSpec, backbone: DFlashBackbone, weights: Weights) -> None:
        self.spec = spec
        self.backbone = backbone
        self.head = backbone.head
        self.kernels = weights.kernels
        self.markov_head = _MarkovHead(spec, weights) if spec.markov_rank else None
        self.confidence_proj = None
        if spec.has_confidence_head:
            num_inputs = spec.architecture.hidden_size
            if spec.confidence_reads_token:
                num_inputs += spec.markov_rank
            module = weights.find_module(*_CONFIDENCE_MODULES)
            self.confidence_proj = weights.matrix({module: 1}, inputs=num_inputs)

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        draft_states = self.backbone.draft_states(anchors, caches, num_draft_tokens)
        scales_markov_bias = self.spec.block_format.scales_markov_bias
        block_logits = self.backbone.unscaled_logits(draft_states, caches)
        if not scales_markov_bias:
            block_logits = self.backbone.scale_logits(block_logits)
        previous_ids = anchors
        rnn_state = draft_states.new_zeros(len(anchors), self.spec.markov_rank)
        for position in range(num_draft_tokens):
            hidden_states = draft_states[:, position]
            logits = block_logits[:, position]
            confidence_input = hidden_states
            if self.markov_head:
                token_embedding = self.markov_head.embedding[previous_ids]
                bias, rnn_state = self.markov_head.step(token_embedding, hidden_states, rnn_state)
                logits = logits + self.head.to_logits_order(bias)
                if self.spec.confidence_reads_token:
                    confidence_input = torch.cat([hidden_states, token_embedding], dim=1)
            if scales_markov_bias:
                logits = self.backbone.scale_logits(logits.contiguous())

            confidence: Tensor | None
            if self.confidence_proj:
                log_odds = self.kernels.logits(confidence_input.contiguous(), self.confidence_proj)
                confidence = log_odds[:, 0].sigmoid()
            else:
                confidence = self.backbone.confidence(logits)
            previous_ids = yield DraftLogits(self.head.to_target_vocab(logits[:, None]), confidence)
