"""Multi-token prediction, as in GLM-4.5: the layer after the target's last, in its own checkpoint.

It is trained for one draft. For more, it reads its own output in place of the target's state.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from torch import Tensor

from splitflash.drafters.base import DraftKVWriter, Proposer
from splitflash.drafters.chain import ChainProposer, ChainSpec, KeptStates
from splitflash.drafters.head import DraftHead
from splitflash.errors import SetupError
from splitflash.kernels.base import Caches
from splitflash.models.cache_groups import (
    DRAFT_KV,
)
from splitflash.models.spec import AttentionSpec
from splitflash.models.transformer import (
    Layer,
    Transformer,
    load_kv,
    load_rotary,
    pass_through,
    replayed,
    rope_table,
)
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class MtpSpec(ChainSpec):
    methods = ("mtp", "glm4_moe_mtp")
    architectures = ("Glm4MoeForCausalLM",)

    @classmethod
    def describe(cls, config: "DrafterConfig") -> Self:
        target, name = config.target, config.checkpoint.name
        if config.checkpoint.folder != target.checkpoint.folder:
            raise config.misfit("an MTP layer drafts only for the checkpoint that it is in")
        layers = config.get("num_nextn_predict_layers", config.get("num_mtp_layers"))
        if config.kind not in cls.architectures or not layers:
            raise SetupError(f"{name} has no MTP layer that we know. Name a drafter with --draft.")
        if layers > 1:
            raise config.refusal("num_nextn_predict_layers")
        if target.checkpoint.surely_lacks(f"model.layers.{config.depth}.enorm.weight"):
            raise _without_layer(name)
        arch = target.architecture
        mixture = arch.mixture and replace(arch.mixture, layers=(0,))
        own = replace(arch, layers=(AttentionSpec(),), mixture=mixture)
        return cls(
            target.checkpoint,
            own,
            aux_layer_ids=(config.depth,),
            num_draft_tokens=4,
            block_size=None,
        )

    def load(self, weights: Weights, target: Transformer, positions: int) -> DraftKVWriter:
        return Mtp(self, weights, target, positions)


class Mtp:
    def __init__(
        self, spec: MtpSpec, weights: Weights, target: Transformer, positions: int
    ) -> None:
        self.arch, self.target, self.kernels = spec.architecture, target, weights.kernels
        self.groups = spec.cache_groups
        self.name = name = f"model.layers.{len(target.layers)}"
        arch, hidden = self.arch, self.arch.hidden_size
        if f"{name}.enorm.weight" not in weights:
            raise _without_layer(weights.owner)
        self.token_norm, self.state_norm, self.attention_norm = (
            weights.norm(f"{name}.{norm}", hidden, arch.norm_eps)
            for norm in ("enorm", "hnorm", "input_layernorm")
        )
        self.fuse = weights.matrix({f"{name}.eh_proj": hidden}, 2 * hidden)
        self.kv = load_kv(weights, [f"{name}.self_attn"], arch, hidden)
        self.rope = rope_table(arch, positions, weights.device)
        self.rotary = load_rotary(weights, f"{name}.self_attn", arch, self.rope)
        self.states = KeptStates(weights, arch)

    def store(
        self,
        tokens: Tensor,
        aux_hidden_states: list[Tensor],
        caches: Caches,
    ) -> None:
        x = self._fused(tokens, self.states.keep(aux_hidden_states[0], caches))
        kv = self.kernels.linear(x, self.kv, self.attention_norm)
        pages, metadata = caches[DRAFT_KV]
        self.kernels.rope_store(kv, self.rotary, pages, 0, metadata)

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        arch, table = self.arch, self.target.head
        layer = Layer(weights, self.name, 0, arch, self.rope, self.groups)
        norm = weights.norm(f"{self.name}.shared_head.norm", arch.hidden_size, arch.norm_eps)

        def guess(caches: Caches, tokens: Tensor, state: Tensor) -> list[Tensor]:
            *_, state = pass_through([layer], norm, self._fused(tokens, state), caches)
            scores = table.logits(state)
            return [state, scores, self.kernels.peak_probability(scores)]

        head = DraftHead(table, None, table.size)
        return ChainProposer(self.states, head, replayed(guess, weights, arch))

    def _fused(self, tokens: Tensor, states: Tensor) -> Tensor:
        ops = self.kernels
        words = ops.norm(self.target.embedding.rows(tokens), self.token_norm)
        return ops.linear(ops.join([words, ops.norm(states, self.state_norm)]), self.fuse)


def _without_layer(name: str) -> SetupError:
    return SetupError(f"{name} was saved without its MTP layer. Use another --draft, or none.")
