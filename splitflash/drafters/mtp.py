"""Implements multi-token prediction (MTP) as in GLM-4.5: one more layer in the target's checkpoint.

The layer reads the target's final hidden state, and is trained for one draft token. For later draft
positions, it reads its own output.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from torch import Tensor

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.drafters.chain import ChainProposer, ChainSpec, HiddenStateCache
from splitflash.drafters.head import DraftHead
from splitflash.errors import SetupError
from splitflash.kernels.interface import Caches
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.attention import load_kv_proj, load_rotary
from splitflash.models.layers.decoder import DecoderLayer, load_norm, run_layers, with_replay
from splitflash.models.layers.rope import RopeTables
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True, kw_only=True)
class MtpSpec(ChainSpec):
    methods = ("mtp", "glm4_moe_mtp")
    architectures = ("Glm4MoeForCausalLM",)

    layer_prefix: str  # the checkpoint's name for the layer

    @classmethod
    def from_config(cls, config: "DrafterConfig") -> Self:
        target = config.target
        name = config.checkpoint.name
        if config.checkpoint.folder != target.checkpoint.folder:
            raise config.wrong_target("an MTP layer drafts only for the checkpoint that it is in")
        num_layers = config.get("num_nextn_predict_layers", config.get("num_mtp_layers"))
        if config.family_name not in cls.architectures or not num_layers:
            raise SetupError(f"{name} has no MTP layer that we know. Name a drafter with --draft.")
        if num_layers > 1:
            raise config.unsupported("num_nextn_predict_layers")
        layer_prefix = target.names.layer(config.num_target_layers)
        if target.checkpoint.index_rules_out(f"{layer_prefix}.enorm.weight"):
            raise _missing_layer_error(name)
        return cls(
            checkpoint=target.checkpoint,
            architecture=replace(target.architecture, layers=target.mtp_layers),
            aux_layer_ids=(config.num_target_layers,),  # the hidden state after the final norm
            num_draft_tokens=4,
            layer_prefix=layer_prefix,
        )

    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        return MtpKVWriter(self, weights, target, max_positions)


class MtpKVWriter:
    def __init__(
        self, spec: MtpSpec, weights: Weights, target: Transformer, max_positions: int
    ) -> None:
        (layer,) = spec.architecture.layers
        hidden_size = spec.architecture.hidden_size
        eps = spec.architecture.norm_eps
        prefix = spec.layer_prefix
        if f"{prefix}.enorm.weight" not in weights:
            raise _missing_layer_error(weights.checkpoint_name)
        self.spec = spec
        self.target = target
        self.kernels = weights.kernels

        self.embedding_norm = weights.norm(f"{prefix}.enorm", hidden_size, eps)
        self.hidden_norm = weights.norm(f"{prefix}.hnorm", hidden_size, eps)
        self.eh_proj = weights.matrix({f"{prefix}.eh_proj": hidden_size}, inputs=2 * hidden_size)
        self.mixer_norm = load_norm(layer.mixer_norm, weights, prefix, hidden_size)
        self.kv_proj = load_kv_proj(layer.attention, weights, [prefix], input_size=hidden_size)
        self.rope_tables = RopeTables(max_positions, weights.device)
        self.rotary = load_rotary(layer.attention, weights, prefix, self.rope_tables)
        self.hidden_state_cache = HiddenStateCache(spec, weights)

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        (hidden_states,) = aux_hidden_states
        previous_states = self.hidden_state_cache.store_and_shift(hidden_states, caches)
        x = self.layer_input(token_ids, previous_states)
        kv = self.kernels.linear(x, self.kv_proj, self.mixer_norm)
        pages, metadata = caches[DRAFT_KV]
        self.kernels.rope_store(kv, self.rotary, pages, 0, metadata)

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        return MtpProposer(self, weights)

    def layer_input(self, token_ids: Tensor, hidden_states: Tensor) -> Tensor:
        """Project each token's embedding and the hidden state before it to `[token, hidden]`."""
        kernels = self.kernels
        embeddings = kernels.norm(self.target.embedding.embed(token_ids), self.embedding_norm)
        hidden_states = kernels.norm(hidden_states, self.hidden_norm)
        return kernels.linear(kernels.concat_columns([embeddings, hidden_states]), self.eh_proj)


class MtpProposer(ChainProposer):
    def __init__(self, writer: MtpKVWriter, weights: Weights) -> None:
        architecture = writer.spec.architecture
        prefix = writer.spec.layer_prefix
        self.writer = writer
        self.kernels = weights.kernels
        self.layer = DecoderLayer(
            architecture,
            layer_id=0,
            weights=weights,
            prefix=prefix,
            rope_tables=writer.rope_tables,
            cache_groups=writer.spec.cache_groups,
        )
        self.norm = weights.norm(
            f"{prefix}.shared_head.norm", architecture.hidden_size, architecture.norm_eps
        )
        # The layer shares the target's embedding and LM head. A checkpoint may save them again.
        weights.skip(f"{prefix}.embed_tokens")
        weights.skip(f"{prefix}.shared_head.head")
        lm_head = writer.target.lm_head
        head = DraftHead(lm_head, target_ids=None, vocab_size=lm_head.vocab_size)
        draft_step = with_replay(self._draft_step, weights, architecture)
        super().__init__(writer.hidden_state_cache, head, draft_step)

    def _draft_step(self, caches: Caches, token_ids: Tensor, hidden_states: Tensor) -> list[Tensor]:
        x = self.writer.layer_input(token_ids, hidden_states)
        hidden_states, _ = run_layers([self.layer], self.norm, x, caches)
        logits = self.head.logits(hidden_states, caches[DRAFT_KV].metadata.request_slots)
        return [hidden_states, logits, self.kernels.peak_probability(logits)]


def _missing_layer_error(checkpoint_name: str) -> SetupError:
    return SetupError(
        f"{checkpoint_name} was saved without its MTP layer. Use another --draft, or none."
    )
