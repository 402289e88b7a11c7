"""Implements multi-token prediction (MTP): one more layer in a GLM's or Qwen's own checkpoint.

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
from splitflash.kernels.interface import Caches, Norm
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.attention import load_kv_proj, load_rotary
from splitflash.models.layers.decoder import DecoderLayer, run_layers, with_replay
from splitflash.models.layers.norm import load_norm
from splitflash.models.layers.rope import RopeTables
from splitflash.models.spec import MtpLayerSpec, NormSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights
from splitflash.models.wrapper import text_config

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

# We run one layer, with the target's embedding. The first three keys each give the layers' number.
_FOLLOWED_VALUES = {
    "num_nextn_predict_layers": (1,),
    "num_mtp_layers": (1,),
    "mtp_num_hidden_layers": (1,),
    "mtp_use_dedicated_embeddings": (False,),
}


@dataclass(frozen=True, kw_only=True)
class MtpSpec(ChainSpec):
    methods = ("mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp")
    architectures = ("Glm4MoeForCausalLM",)

    layer: MtpLayerSpec

    @classmethod
    def from_config(cls, config: "DrafterConfig") -> Self:
        target = config.target
        name = config.checkpoint.name
        if config.checkpoint.folder != target.checkpoint.folder:
            raise config.wrong_target("an MTP layer drafts only for the checkpoint that it is in")
        if not target.mtp_layers:
            raise SetupError(f"{name} has no MTP layer that we know. Name a drafter with --draft.")
        keys = text_config(config.raw)
        for key, followed_values in _FOLLOWED_VALUES.items():
            if keys.get(key) not in (None, *followed_values):
                raise config.checkpoint.unsupported(key, keys[key])
        if not target.may_have_mtp_layer:
            raise _missing_layer_error(name)
        (layer,) = target.mtp_layers
        return cls(
            checkpoint=target.checkpoint,
            architecture=replace(target.architecture, layers=(layer.decoder,)),
            aux_layer_ids=(config.num_target_layers,),  # the hidden state after the final norm
            num_draft_tokens=4,
            layer=layer,
        )

    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        return MtpKVWriter(self, weights, target, max_positions)


class MtpKVWriter:
    def __init__(
        self, spec: MtpSpec, weights: Weights, target: Transformer, max_positions: int
    ) -> None:
        layer = spec.layer
        attention = layer.decoder.attention
        prefix = layer.decoder_name
        hidden_size = spec.architecture.hidden_size
        if f"{layer.final_norm.name}.weight" not in weights:
            raise _missing_layer_error(weights.checkpoint_name)
        self.spec = spec
        self.target = target
        self.kernels = weights.kernels

        self.embedding_norm = _load_norm(layer.embedding_norm, weights, hidden_size)
        self.hidden_norm = _load_norm(layer.hidden_norm, weights, hidden_size)
        self.input_proj = weights.matrix(
            {layer.input_proj_name: hidden_size}, inputs=2 * hidden_size
        )
        self.mixer_norm = load_norm(layer.decoder.mixer_norm, weights, prefix, hidden_size)
        self.kv_proj = load_kv_proj(attention, weights, [prefix], input_size=hidden_size)
        self.rope_tables = RopeTables(max_positions, weights.device)
        self.rotary = load_rotary(attention, weights, prefix, self.rope_tables)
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
        return kernels.linear(kernels.concat_columns([embeddings, hidden_states]), self.input_proj)


class MtpProposer(ChainProposer):
    def __init__(self, writer: MtpKVWriter, weights: Weights) -> None:
        architecture = writer.spec.architecture
        layer = writer.spec.layer
        self.writer = writer
        self.kernels = weights.kernels
        self.layer = DecoderLayer(
            architecture,
            layer_id=0,
            weights=weights,
            prefix=layer.decoder_name,
            rope_tables=writer.rope_tables,
            cache_groups=writer.spec.cache_groups,
        )
        self.norm = _load_norm(layer.final_norm, weights, architecture.hidden_size)
        for name in layer.table_copy_names:
            weights.skip(name)
        lm_head = writer.target.lm_head
        head = DraftHead(lm_head, target_ids=None, vocab_size=lm_head.vocab_size)
        draft_step = with_replay(self._draft_step, weights)
        super().__init__(writer.hidden_state_cache, head, draft_step)

    def _draft_step(self, caches: Caches, token_ids: Tensor, hidden_states: Tensor) -> list[Tensor]:
        x = self.writer.layer_input(token_ids, hidden_states)
        hidden_states, _ = run_layers([self.layer], self.norm, x, caches)
        logits = self.head.logits(hidden_states, caches[DRAFT_KV].metadata.request_slots)
        return [hidden_states, logits, self.kernels.peak_probability(logits)]


def _load_norm(spec: NormSpec, weights: Weights, size: int) -> Norm:
    assert spec.name  # it is a whole name, and not a relative one
    return weights.norm(spec.name, size, spec.eps, is_centred=spec.is_centred)


def _missing_layer_error(checkpoint_name: str) -> SetupError:
    return SetupError(
        f"{checkpoint_name} was saved without its MTP layer. Use another --draft, or none."
    )
