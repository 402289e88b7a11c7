"""Implements EAGLE-3 (arXiv 2503.01840): one layer that drafts token by token.

Its first hidden state is a projection of the outputs of several of the target's layers. For later
draft positions, it reads its own output.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.drafters.chain import ChainProposer, ChainSpec, HiddenStateCache
from splitflash.drafters.head import load_embedding, load_head
from splitflash.errors import SetupError
from splitflash.kernels.interface import Caches
from splitflash.models.cache_groups import DRAFT_KV
from splitflash.models.layers.attention import load_kv_proj, load_rotary
from splitflash.models.layers.decoder import DecoderLayer, with_replay
from splitflash.models.layers.norm import load_norm
from splitflash.models.layers.rope import RopeTables
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig

# The class decides what the layer is made of, since `model_type` is often a copy of the target's.
# Only `speculators` goes by `model_type`.
_LAYER_TYPE_OF_CLASS = {
    "LlamaForCausalLMEagle3": "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "Eagle3Qwen3ForCausalLM": "qwen3",
    "Qwen3Eagle3Model": "qwen3",
    "Eagle3Speculator": None,
}


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(ChainSpec):
    methods = ("eagle3", "eagle")
    architectures = tuple(_LAYER_TYPE_OF_CLASS)

    draft_vocab_size: int
    shortlist: tuple[int, ...]
    # These four are config keys.
    fc_norm: bool  # each aux hidden state is normed by itself
    norm_before_fc: bool  # the aux hidden states are normed together
    norm_before_residual: bool  # attention's residual is the normed hidden state
    norm_output: bool  # the next draft position reads the hidden state after the final norm

    @classmethod
    def from_config(cls, config: "DrafterConfig") -> Self:
        architecture = config.architecture(_LAYER_TYPE_OF_CLASS.get(config.family_name))
        if len(architecture.layers) != 1:
            raise config.unsupported("num_hidden_layers")
        return cls(
            checkpoint=config.checkpoint,
            architecture=architecture,
            aux_layer_ids=_read_aux_layer_ids(config),
            num_draft_tokens=config.num_draft_tokens(default=config.get_int("ttt_length", 4)),
            draft_vocab_size=config.draft_vocab_size(),
            shortlist=config.shortlist(),
            fc_norm=bool(config.get("fc_norm")),
            norm_before_fc=bool(config.get("norm_before_fc")),
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_output=bool(config.get("norm_output")),
        )

    @property
    def context_maths(self) -> object:
        return self.aux_layer_ids, self.norm_before_fc, self.fc_norm

    def load_kv_writer(
        self, weights: Weights, target: Transformer, max_positions: int
    ) -> DraftKVWriter:
        return Eagle3KVWriter(self, weights, target, max_positions)


def _read_aux_layer_ids(config: "DrafterConfig") -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    if config.get(key) is None:
        # DFlash's two keys count as they do there. DeepSpec uses the first for EAGLE-3 as well.
        if config.get("target_layer_ids") is not None:
            return config.aux_layer_ids("target_layer_ids", first_layer_id=0)
        if config.get("aux_hidden_state_layer_ids") is not None:
            return config.aux_layer_ids("aux_hidden_state_layer_ids", first_layer_id=1)
    num_layers = config.num_target_layers
    # Ids count from 1, but inside `eagle_config` from 0, unless one would then be out of range.
    nested_ids = (config.raw.get("eagle_config") or {}).get(key)
    first_layer_id = 0 if nested_ids and num_layers not in nested_ids else 1
    default = (2, num_layers // 2, num_layers - 3)
    return config.aux_layer_ids(key, first_layer_id=first_layer_id, default=default)


def _check_own_tables(weights: Weights) -> None:
    """Refuse a drafter of another width than its target, if it would borrow the target's tables."""
    for name in ("embed_tokens.weight", "lm_head.weight"):
        if name not in weights:
            raise SetupError(
                f"{weights.checkpoint_name} lacks the tensor {name}, and cannot borrow the "
                "model's, since its hidden_size is not its target_hidden_size"
            )


class Eagle3KVWriter:
    def __init__(
        self, spec: Eagle3Spec, weights: Weights, target: Transformer, max_positions: int
    ) -> None:
        architecture = spec.architecture
        (layer,) = architecture.layers
        hidden_size = architecture.hidden_size
        eps = architecture.norm_eps
        num_aux_layers = len(spec.aux_layer_ids)
        aux_size = target.embedding.hidden_size
        self.spec = spec
        self.kernels = weights.kernels
        self.target = target
        if hidden_size != aux_size:
            _check_own_tables(weights)
        self.embedding = load_embedding(weights, target, hidden_size)

        self.aux_norms = []
        if spec.fc_norm:
            for index in range(num_aux_layers):
                self.aux_norms.append(weights.norm(f"fc_norm.{index}", aux_size, eps))
        self.fc_input_norm = None
        if spec.norm_before_fc:
            self.fc_input_norm = weights.norm("input_norm", num_aux_layers * aux_size, eps)
        self.fc = weights.matrix({"fc": hidden_size}, inputs=num_aux_layers * aux_size)

        # The authors call the layer `midlayer`, and `speculators` calls it `layers.0`.
        prefix = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        self.layer_prefix = prefix
        self.embedding_norm = load_norm(layer.mixer_norm, weights, prefix, hidden_size)
        self.hidden_norm = weights.norm(f"{prefix}.hidden_norm", hidden_size, eps)
        self.kv_proj = load_kv_proj(layer.attention, weights, [prefix], input_size=2 * hidden_size)
        self.rope_tables = RopeTables(max_positions, weights.device)
        self.rotary = load_rotary(layer.attention, weights, prefix, self.rope_tables)
        self.hidden_state_cache = HiddenStateCache(spec, weights)
        self._run_store = with_replay(self._store, weights)

    def store(self, token_ids: Tensor, aux_hidden_states: list[Tensor], caches: Caches) -> None:
        self._run_store(caches, token_ids, *aux_hidden_states)

    def load_proposer(self, weights: Weights, num_request_slots: int) -> Proposer:
        return Eagle3Proposer(self, weights, num_request_slots)

    def attention_input(self, token_ids: Tensor, normed_hidden_states: Tensor) -> Tensor:
        """Return `[token, 2 * hidden]`: each token's normed embedding, and then its state."""
        embeddings = self.kernels.norm(self.embedding.embed(token_ids), self.embedding_norm)
        return self.kernels.concat_columns([embeddings, normed_hidden_states])

    def _store(self, caches: Caches, token_ids: Tensor, *aux_hidden_states: Tensor) -> list[Tensor]:
        kernels = self.kernels
        if self.aux_norms:
            pairs = zip(aux_hidden_states, self.aux_norms, strict=True)
            aux_hidden_states = tuple(kernels.norm(states, norm) for states, norm in pairs)
        hidden_states = kernels.linear(
            kernels.concat_columns(aux_hidden_states), self.fc, self.fc_input_norm
        )
        previous_states = self.hidden_state_cache.store_and_shift(hidden_states, caches)
        x = self.attention_input(token_ids, kernels.norm(previous_states, self.hidden_norm))
        pages, metadata = caches[DRAFT_KV]
        kernels.rope_store(kernels.linear(x, self.kv_proj), self.rotary, pages, 0, metadata)
        return []


class Eagle3Proposer(ChainProposer):
    def __init__(self, writer: Eagle3KVWriter, weights: Weights, num_request_slots: int) -> None:
        spec = writer.spec
        architecture = spec.architecture
        self.spec = spec
        self.writer = writer
        self.kernels = weights.kernels
        self.layer = DecoderLayer(
            architecture,
            layer_id=0,
            weights=weights,
            prefix=writer.layer_prefix,
            rope_tables=writer.rope_tables,
            cache_groups=spec.cache_groups,
            mixer_input_size=2 * architecture.hidden_size,
        )
        self.norm = weights.norm("norm", architecture.hidden_size, architecture.norm_eps)
        head = load_head(
            weights,
            writer.target,
            hidden_size=writer.embedding.hidden_size,
            draft_vocab_size=spec.draft_vocab_size,
            shortlist=spec.shortlist,
            num_request_slots=num_request_slots,
        )
        draft_step = with_replay(self._draft_step, weights)
        super().__init__(writer.hidden_state_cache, head, draft_step)

    def _draft_step(self, caches: Caches, token_ids: Tensor, hidden_states: Tensor) -> list[Tensor]:
        kernels = self.kernels
        layer = self.layer
        normed = kernels.norm(hidden_states, self.writer.hidden_norm)
        residual = normed if self.spec.norm_before_residual else hidden_states
        x = self.writer.attention_input(token_ids, normed)
        x = layer.run_mixer(x, caches, residual=residual)
        x = layer.run_feed_forward(x, norm=layer.feed_forward_norm, residual=x)
        output = kernels.norm(x, self.norm)
        logits = self.head.logits(output, caches[DRAFT_KV].metadata.request_slots)
        next_states = output if self.spec.norm_output else x
        return [next_states, logits, kernels.peak_probability(logits)]
