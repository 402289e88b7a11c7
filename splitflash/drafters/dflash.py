"""Implements DFlash (arXiv 2602.06036), which drafts a whole block in one pass.

The draft block is the anchor, followed by mask tokens. It attends to itself and to the context,
whose draft KV at each position is a projection of the target's aux hidden states there alone.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DrafterSpec, DraftKVWriter, DraftLogits, Proposal, Proposer
from splitflash.drafters.head import load_embedding, load_head
from splitflash.errors import SetupError
from splitflash.kernels.interface import Caches, Norm, Rotary
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.attention import load_kv_proj
from splitflash.models.layers.decoder import DecoderLayer, run_layers, with_replay
from splitflash.models.layers.rope import RopeTables
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

# In vLLM, this file replaces the embedding of the mask token.
_MASK_EMBEDDING_FILE = "mask_embedding.pt"


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(DrafterSpec):
    methods: ClassVar[tuple[str, ...]] = ("dflash",)
    architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel",)
    # The families that are built on this one have other defaults for these two config keys.
    # With the first, the anchor's own position gives the first draft token.
    default_sample_from_anchor: ClassVar[bool] = False
    default_sliding_window_non_causal: ClassVar[bool] = False

    block_size: int
    mask_token_id: int
    draft_vocab_size: int
    shortlist: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    @classmethod
    def from_config(cls, config: "DrafterConfig", **subclass_fields: Any) -> Self:
        architecture = config.block_architecture(
            sliding_window_non_causal=cls.default_sliding_window_non_causal
        )
        if config.checkpoint.has_file(_MASK_EMBEDDING_FILE):
            raise SetupError(
                f"{config.checkpoint.name} has a {_MASK_EMBEDDING_FILE}, which is not supported"
            )
        # vLLM's own key means the opposite of the two that exporters write.
        has_bonus_anchor = config.get_flag(
            "dspark_bonus_anchor", default=not cls.default_sample_from_anchor
        )
        samples_from_anchor = config.get_flag(
            "sample_from_anchor", "shift_label", default=not has_bonus_anchor
        )
        first_draft_index = 0 if samples_from_anchor else 1
        default_block_size = 8 if config.is_speculators else 16
        block_size = config.get_int("block_size", default_block_size, minimum=first_draft_index + 1)
        if config.is_speculators:
            aux_layer_ids = config.aux_layer_ids("aux_hidden_state_layer_ids", first_layer_id=1)
        else:
            # These are trained on transformers' `hidden_states`, whose last one is normed.
            aux_layer_ids = config.aux_layer_ids(
                "target_layer_ids", first_layer_id=0, last_is_normed=True
            )
        logit_scale = config.get("output_multiplier", config.get("logit_scale", 1))
        soft_cap = float(config.get("final_logit_softcapping", 0))
        return cls(
            checkpoint=config.checkpoint,
            architecture=architecture,
            aux_layer_ids=aux_layer_ids,
            num_draft_tokens=block_size - first_draft_index,
            block_size=block_size,
            mask_token_id=config.token_id("mask_token_id"),
            draft_vocab_size=config.draft_vocab_size(),
            shortlist=config.shortlist(),
            embedding_scale=float(config.get("input_embedding_scale", 1)),
            logit_scale=float(logit_scale),
            logit_soft_cap=soft_cap if soft_cap > 0 else None,
            **subclass_fields,
        )

    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        return DFlashKVWriter(self, weights, target, max_positions)

    def make_proposer(self, backbone: "DFlashBackbone", weights: Weights) -> Proposer:
        """Put this family's own parts around the backbone."""
        return DFlashProposer(backbone)

    @property
    def can_shorten_block(self) -> bool:
        return all(layer.attention.causal for layer in self.architecture.layers)


class DFlashKVWriter:
    def __init__(
        self, spec: DFlashSpec, weights: Weights, target: Transformer, max_positions: int
    ) -> None:
        architecture = spec.architecture
        hidden_size = architecture.hidden_size
        self.spec = spec
        self.target = target
        self.kernels = weights.kernels
        self.rope_tables = RopeTables(max_positions, weights.device)
        self.fc = weights.matrix({"fc": hidden_size}, inputs=len(spec.aux_layer_ids) * hidden_size)
        self.hidden_norm = weights.norm("hidden_norm", hidden_size, architecture.norm_eps)

        # All layers project the same vector, and have the same heads and RoPE. So one matmul and
        # one store serve them all.
        attention = architecture.layers[0].attention
        prefixes = [f"layers.{layer_id}" for layer_id in range(len(architecture.layers))]
        self.kv_proj = load_kv_proj(attention, weights, prefixes, input_size=hidden_size)
        k_norm_weights = [
            weights.tensor(f"{prefix}.self_attn.k_norm.weight", attention.head_dim)
            for prefix in prefixes
        ]
        k_norms = Norm(torch.stack(k_norm_weights), architecture.norm_eps)
        self.rotary = Rotary(self.rope_tables.get(attention.rope), q_norm=None, k_norm=k_norms)

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        self.kernels.replay(self._store, caches, *aux_hidden_states)

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        backbone = DFlashBackbone(self, weights, num_request_slots)
        return self.spec.make_proposer(backbone, weights)

    def _store(self, caches: Caches, *aux_hidden_states: Tensor) -> list[Tensor]:
        kernels = self.kernels
        pages, metadata = caches[DRAFT_KV]
        context = kernels.linear(kernels.concat_columns(aux_hidden_states), self.fc)
        kv = kernels.linear(context, self.kv_proj, self.hidden_norm)
        kernels.store_kv_all_layers(kv, self.rotary, pages, metadata)
        return []


class DFlashBackbone:
    """Runs the layers over each sequence's draft block. DFlash 2 and DSpark use it too."""

    def __init__(self, writer: DFlashKVWriter, weights: Weights, num_request_slots: int) -> None:
        spec = writer.spec
        architecture = spec.architecture
        self.spec = spec
        self.kernels = weights.kernels
        self.embedding = load_embedding(weights, writer.target, architecture.hidden_size)
        self.layers = [
            DecoderLayer(
                architecture,
                layer_id,
                weights,
                f"layers.{layer_id}",
                rope_tables=writer.rope_tables,
                cache_groups=spec.cache_groups,
            )
            for layer_id in range(len(architecture.layers))
        ]
        self.norm = weights.norm("norm", architecture.hidden_size, architecture.norm_eps)
        self.head = load_head(
            weights,
            writer.target,
            hidden_size=architecture.hidden_size,
            draft_vocab_size=spec.draft_vocab_size,
            shortlist=spec.shortlist,
            num_request_slots=num_request_slots,
        )
        # Only an engine that allows shortcuts stops by confidence.
        self.gives_confidence = not weights.exact
        self._run_forward = with_replay(self._forward, weights)

    def draft_states(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Tensor:
        """Return the final hidden states, as `[sequence, draft position, hidden]`."""
        (hidden_states,) = self._run_forward(caches, self.embed_blocks(anchors, num_draft_tokens))
        return self.select_draft_positions(hidden_states, num_draft_tokens)

    def embed_blocks(self, anchors: Tensor, num_draft_tokens: int) -> Tensor:
        """Return the draft blocks' embeddings, as `[sequence * position, hidden]`."""
        spec = self.spec
        num_masks = spec.num_query_tokens(num_draft_tokens) - 1
        token_ids = F.pad(anchors[:, None], (0, num_masks), value=spec.mask_token_id)
        embeddings = self.embedding.embed(token_ids.flatten())
        if spec.embedding_scale != 1:
            embeddings = embeddings * spec.embedding_scale
        return embeddings

    def select_draft_positions(self, hidden_states: Tensor, num_draft_tokens: int) -> Tensor:
        """Cut `[sequence, draft position, hidden]` out of the states of whole draft blocks."""
        first_index = self.spec.block_size - self.spec.num_draft_tokens
        blocks = hidden_states.unflatten(0, (-1, self.spec.num_query_tokens(num_draft_tokens)))
        return blocks[:, first_index : first_index + num_draft_tokens]

    def logits(self, draft_states: Tensor, caches: Caches) -> Tensor:
        """Return `[sequence, draft position, draft vocab]`."""
        spec = self.spec
        request_slots = caches[DRAFT_KV].metadata.request_slots
        logits = self.head.logits(draft_states.flatten(0, 1).contiguous(), request_slots)
        logits = logits.unflatten(0, draft_states.shape[:2])
        if spec.logit_scale != 1:
            logits = logits * spec.logit_scale
        if spec.logit_soft_cap:
            logits = torch.tanh(logits / spec.logit_soft_cap) * spec.logit_soft_cap
        return logits

    def confidence(self, logits: Tensor) -> Tensor | None:
        """Return the best token's probability in one draft position's `[sequence, token]`."""
        if not self.gives_confidence:
            return None
        return self.kernels.peak_probability(logits.contiguous())

    def _forward(self, caches: Caches, embeddings: Tensor) -> list[Tensor]:
        hidden_states, _ = run_layers(self.layers, self.norm, embeddings, caches)
        return [hidden_states]


class DFlashProposer:
    """Computes the logits of all draft positions at once, since none reads another's token."""

    def __init__(self, backbone: DFlashBackbone) -> None:
        self.backbone = backbone
        self.head = backbone.head

    def propose(self, anchors: Tensor, caches: Caches, num_draft_tokens: int) -> Proposal:
        draft_states = self.backbone.draft_states(anchors, caches, num_draft_tokens)
        logits = self.head.to_target_vocab(self.backbone.logits(draft_states, caches))
        if not self.backbone.gives_confidence:
            yield DraftLogits(logits)
            return
        for position_logits in logits.split(1, dim=1):
            yield DraftLogits(position_logits, self.backbone.confidence(position_logits[:, 0]))
