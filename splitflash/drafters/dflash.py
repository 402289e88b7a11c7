"""Implements DFlash (arXiv 2602.06036), which drafts a whole block in one pass.

The draft block is the anchor, followed by mask tokens. It attends to itself and to the context,
whose draft KV at each position is a projection of the target's aux hidden states there alone.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.drafters.base import DrafterSpec, DraftKVWriter, DraftLogits, Proposal, Proposer
from splitflash.drafters.block_format import BlockFormat
from splitflash.drafters.head import load_embedding, load_head
from splitflash.errors import SetupError
from splitflash.kernels.interface import Caches, Matrix, Norm, Rotary
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.attention import load_kv_proj
from splitflash.models.layers.decoder import DecoderLayer, run_layers, with_replay
from splitflash.models.layers.norm import load_norm, load_optional_norm
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import AttentionSpec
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
    # DFlash's authors train with Gemma's embedding scale and logit cap, and some of their configs
    # do not say so. For any other target, only the drafter's own keys count.
    inherits_gemmas_scales: ClassVar[bool] = True

    block_size: int
    mask_token_id: int
    draft_vocab_size: int
    block_format: BlockFormat = field(default_factory=BlockFormat)
    shortlist: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    @classmethod
    def from_config(cls, config: "DrafterConfig", **subclass_fields: Any) -> Self:
        architecture = config.block_architecture(
            sliding_window_non_causal=cls.default_sliding_window_non_causal
        )
        target = config.target.architecture
        if architecture.hidden_size != target.hidden_size:
            raise config.unsupported("target_hidden_size")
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
            aux_layer_ids = config.aux_layer_ids(
                "target_layer_ids",
                first_layer_id=0,
                last_is_normed=config.block_format.last_aux_layer_is_normed,
            )
        # Where a key is missing, a drafter scales as the model that its own layers come from.
        scaled_like = architecture
        # `speculators` trains on the raw tables of any target.
        if cls.inherits_gemmas_scales and config.is_for_gemma and not config.is_speculators:
            scaled_like = target
        embedding_scale = config.get("input_embedding_scale", scaled_like.embedding_scale)
        logit_scale = config.get(
            "output_multiplier", config.get("logit_scale", scaled_like.logit_scale)
        )
        soft_cap = float(config.get("final_logit_softcapping", scaled_like.logit_soft_cap or 0))
        return cls(
            checkpoint=config.checkpoint,
            architecture=architecture,
            aux_layer_ids=aux_layer_ids,
            num_draft_tokens=block_size - first_draft_index,
            block_format=config.block_format,
            block_size=block_size,
            mask_token_id=config.token_id("mask_token_id"),
            draft_vocab_size=config.draft_vocab_size(),
            shortlist=config.shortlist(),
            embedding_scale=float(embedding_scale),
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
        self.fc = weights.matrix(
            {spec.block_format.fc_name: hidden_size}, inputs=len(spec.aux_layer_ids) * hidden_size
        )
        self.hidden_norm = _load_outer_norm(spec, weights, spec.block_format.hidden_norm_name)

        # All layers have the same heads and RoPE, so one store serves them all.
        layer = architecture.layers[0]
        attention = layer.attention
        prefixes = [f"layers.{layer_id}" for layer_id in range(len(architecture.layers))]
        self.rotary = _load_context_rotary(attention, weights, prefixes, self.rope_tables)
        # One matmul does too, unless each layer norms the context in its own way.
        self.kv_projs: list[Matrix] = []
        self.layer_norms: list[Norm] = []
        if spec.block_format.norms_context_in_each_layer:
            for prefix in prefixes:
                self.kv_projs.append(load_kv_proj(attention, weights, [prefix], hidden_size))
                self.layer_norms.append(load_norm(layer.mixer_norm, weights, prefix, hidden_size))
        else:
            self.kv_projs.append(load_kv_proj(attention, weights, prefixes, hidden_size))

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        self.kernels.replay(self._store, caches, *aux_hidden_states)

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        backbone = DFlashBackbone(self, weights, num_request_slots)
        return self.spec.make_proposer(backbone, weights)

    def _store(self, caches: Caches, *aux_hidden_states: Tensor) -> list[Tensor]:
        kernels = self.kernels
        pages, metadata = caches[DRAFT_KV]
        context = kernels.linear(kernels.concat_columns(aux_hidden_states), self.fc)
        if self.layer_norms:
            context = kernels.norm(context, self.hidden_norm)
            layers = zip(self.kv_projs, self.layer_norms, strict=True)
            kv = kernels.concat_columns(
                [kernels.linear(context, proj, norm) for proj, norm in layers]
            )
        else:
            kv = kernels.linear(context, self.kv_projs[0], self.hidden_norm)
        kernels.store_kv_all_layers(kv, self.rotary, pages, metadata)
        return []


def _load_outer_norm(spec: DFlashSpec, weights: Weights, name: str) -> Norm:
    """Load one of the two norms that belong to no layer."""
    architecture = spec.architecture
    return weights.norm(
        name,
        architecture.hidden_size,
        architecture.norm_eps,
        is_centred=architecture.has_centred_norms,
    )


def _load_context_rotary(
    attention: AttentionSpec, weights: Weights, prefixes: list[str], rope_tables: RopeTables
) -> Rotary:
    """Load what the context's K and V pass through, with the layers' K norms stacked into one."""
    assert attention.k_norm
    k_norms = [
        load_norm(attention.k_norm, weights, f"{prefix}.{attention.name}", attention.head_dim)
        for prefix in prefixes
    ]
    return Rotary(
        rope_tables.get(attention.rope),
        q_norm=None,
        k_norm=replace(k_norms[0], weight=torch.stack([norm.weight for norm in k_norms])),
        v_norm=load_optional_norm(attention.v_norm, weights, prefixes[0], attention.head_dim),
    )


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
        self.norm = _load_outer_norm(spec, weights, "norm")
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
        return self.scale_logits(self.unscaled_logits(draft_states, caches))

    def unscaled_logits(self, draft_states: Tensor, caches: Caches) -> Tensor:
        """Return the same, before the drafter's scale and cap."""
        request_slots = caches[DRAFT_KV].metadata.request_slots
        logits = self.head.logits(draft_states.flatten(0, 1).contiguous(), request_slots)
        return logits.unflatten(0, draft_states.shape[:2])

    def scale_logits(self, logits: Tensor) -> Tensor:
        """Apply the drafter's scale, and then its cap, to `[..., draft vocab]`."""
        spec = self.spec
        if spec.logit_scale == 1 and not spec.logit_soft_cap:
            return logits
        rows = logits.flatten(0, -2)
        return self.kernels.scale(rows, spec.logit_scale, spec.logit_soft_cap).view_as(logits)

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
