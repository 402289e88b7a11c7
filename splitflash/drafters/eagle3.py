"""EAGLE-3 (arXiv 2503.01840): a chain that starts from the states of several target layers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.drafters.chain import ChainProposer, ChainSpec, KeptStates
from splitflash.drafters.head import load_embedding, load_head
from splitflash.kernels.base import Caches
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.transformer import (
    Layer,
    Transformer,
    load_kv,
    load_rotary,
    replayed,
    rope_table,
)
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class Eagle3Spec(ChainSpec):
    methods = ("eagle3", "eagle")
    architectures = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator")

    head_size: int
    shortlist: int
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool  # of each tap by itself
    norm_output: bool  # the next draft reads the state after the final norm

    @classmethod
    def describe(cls, config: "DrafterConfig") -> Self:
        arch = config.architecture()
        if len(arch.layers) != 1:
            raise config.refusal("num_hidden_layers")
        if not config.get("use_aux_hidden_state", True):
            raise config.refusal("use_aux_hidden_state")
        key, usual = "eagle_aux_hidden_state_layer_ids", (2, config.depth // 2, config.depth - 3)
        # In `eagle_config`, 0 is the first layer's output, unless the ids run past the last's.
        nested = config.eagle_config.get(key)
        first_id = int(not nested or config.depth in nested)
        flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        return cls(
            checkpoint=config.checkpoint,
            architecture=arch,
            aux_layer_ids=config.taps(key, first_id, usual),
            num_draft_tokens=config.drafts(default=4),
            block_size=None,
            shortlist=config.shortlist(),
            head_size=config.head_size(),
            **{flag: bool(config.get(flag)) for flag in flags},
        )

    @property
    def context_maths(self) -> object:
        return self.aux_layer_ids, self.norm_before_fc, self.fc_norm

    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter:
        return Eagle3KVWriter(self, weights, target, positions)


class Eagle3KVWriter:
    def __init__(
        self, spec: Eagle3Spec, weights: Weights, target: Transformer, positions: int
    ) -> None:
        arch, taps = spec.architecture, len(spec.aux_layer_ids)
        hidden, eps = arch.hidden_size, arch.norm_eps
        self.spec, self.target, self.kernels = spec, target, weights.kernels
        self.layer_name = name = (
            "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        )
        self.rope = rope_table(arch, positions, weights.device)
        self.tap_norms = [
            weights.norm(f"fc_norm.{i}", hidden, eps) for i in range(taps * spec.fc_norm)
        ]
        self.fuse_norm = (
            weights.norm("input_norm", taps * hidden, eps) if spec.norm_before_fc else None
        )
        self.fuse = weights.matrix({"fc": hidden}, taps * hidden)
        self.embedding = load_embedding(weights, target)
        self.token_norm = weights.norm(f"{name}.input_layernorm", hidden, eps)
        self.state_norm = weights.norm(f"{name}.hidden_norm", hidden, eps)
        self.kv = load_kv(weights, [f"{name}.self_attn"], arch, 2 * hidden)
        self.rotary = load_rotary(weights, f"{name}.self_attn", arch, self.rope)
        self.states, self._pass = KeptStates(weights, arch), replayed(self._store, weights, arch)

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        caches: Caches,
    ) -> None:
        self._pass(caches, tokens, *aux_hidden_states)

    def _store(self, caches: Caches, tokens: Tensor, *aux_hidden_states: Tensor) -> list[Tensor]:
        ops = self.kernels
        if self.tap_norms:
            aux_hidden_states = tuple(map(ops.norm, aux_hidden_states, self.tap_norms))
        fused = ops.linear(ops.join(aux_hidden_states), self.fuse, self.fuse_norm)
        earlier = self.states.keep(fused, caches)
        kv = ops.linear(self.joined(tokens, ops.norm(earlier, self.state_norm)), self.kv)
        pages, metadata = caches[DRAFT_KV]
        ops.rope_store(kv, self.rotary, pages, 0, metadata)
        return []

    def joined(self, tokens: Tensor, normed_states: Tensor) -> Tensor:
        words = self.kernels.norm(self.embedding.rows(tokens), self.token_norm)
        return self.kernels.join([words, normed_states])

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        return Eagle3Proposer(self, weights, slots)


class Eagle3Proposer(ChainProposer):
    def __init__(self, encoder: Eagle3KVWriter, weights: Weights, slots: int) -> None:
        spec, arch = encoder.spec, encoder.spec.architecture
        self.spec, self.encoder, self.kernels = spec, encoder, weights.kernels
        self.layer = Layer(
            weights,
            encoder.layer_name,
            0,
            arch,
            encoder.rope,
            spec.cache_groups,
            2 * arch.hidden_size,
        )
        self.norm = weights.norm("norm", arch.hidden_size, arch.norm_eps)
        head = load_head(weights, encoder.target, spec.head_size, spec.shortlist, slots)
        super().__init__(encoder.states, head, replayed(self._guess, weights, arch))

    def _guess(self, caches: Caches, tokens: Tensor, state: Tensor) -> list[Tensor]:
        ops, encoder, layer = self.kernels, self.encoder, self.layer
        normed = ops.norm(state, encoder.state_norm)
        residual = normed if self.spec.norm_before_residual else state
        state = layer.attend(encoder.joined(tokens, normed), caches, residual=residual)
        state = layer.feed(state, layer.mlp_norm, residual=state)
        output = ops.norm(state, self.norm)
        scores = self.head.scores(output, caches[DRAFT_KV].metadata.request_slots)
        return [output if self.spec.norm_output else state, scores, ops.peak_probability(scores)]
