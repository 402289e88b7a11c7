"""EAGLE-3 (arXiv 2503.01840): one layer that drafts token by token, from the target's states.

A row joins a token with the state of the position before it. Kept at the token's position, it
needs nothing that comes later, so a page depends only on the text up to its end. For the next row,
the cache also keeps each position's state, in layers after the first. That state then crosses
chunks, cached prefixes and the hand-off as any KV does.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from splitflash.drafters.base import DrafterSpec, Encoder, Guess, Proposal, Proposer, row_by_row
from splitflash.drafters.head import load_embedding, load_head
from splitflash.kernels.base import Batch
from splitflash.models.transformer import Layer, Transformer, load_rotary, rope_table
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from splitflash.drafters.config import DrafterConfig


@dataclass(frozen=True)
class Eagle3Spec(DrafterSpec):
    methods = ("eagle3", "eagle")
    architectures = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator")
    lookback = 1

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
            taps=config.taps(key, first_id, usual),
            drafts=config.drafts(default=4),
            block_size=None,
            shortlist=config.shortlist(),
            head_size=config.head_size(),
            **{flag: bool(config.get(flag)) for flag in flags},
        )

    @property
    def cache_layers(self) -> int:
        arch = self.architecture
        return 1 + -(-arch.hidden_size // (2 * arch.kv_heads * arch.head_dim))

    @property
    def context_maths(self) -> object:
        return self.taps, self.norm_before_fc, self.fc_norm

    def load(self, weights: Weights, target: Transformer, positions: int) -> Encoder:
        return Eagle3Encoder(self, weights, target, positions)


class Eagle3Encoder:
    def __init__(
        self, spec: Eagle3Spec, weights: Weights, target: Transformer, positions: int
    ) -> None:
        arch, taps = spec.architecture, len(spec.taps)
        hidden, kv, eps = arch.hidden_size, arch.kv_heads * arch.head_dim, arch.norm_eps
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
        self.kv = weights.matrix({f"{name}.self_attn.{x}_proj": kv for x in "kv"}, 2 * hidden)
        self.rotary = load_rotary(weights, f"{name}.self_attn", arch, self.rope)

    def store(self, tokens: Tensor, tapped: list[Tensor], cache: Tensor, batch: Batch) -> None:
        self.kernels.replay(self._store, cache, batch, tokens, *tapped)

    def _store(self, cache: Tensor, batch: Batch, tokens: Tensor, *tapped: Tensor) -> list[Tensor]:
        ops = self.kernels
        if self.tap_norms:
            tapped = tuple(map(ops.norm, tapped, self.tap_norms))
        earlier = ops.keep(ops.linear(ops.join(tapped), self.fuse, self.fuse_norm), cache, batch)
        kv = ops.linear(self.joined(tokens, ops.norm(earlier, self.state_norm)), self.kv)
        ops.rope_store(kv, self.rotary, cache, 0, batch)
        return []

    def joined(self, tokens: Tensor, normed_states: Tensor) -> Tensor:
        words = self.kernels.norm(self.kernels.embed(tokens, self.embedding), self.token_norm)
        return self.kernels.join([words, normed_states])

    def load_proposer(self, weights: Weights, slots: int) -> Proposer:
        return Eagle3Proposer(self, weights, slots)


class Eagle3Proposer:
    def __init__(self, encoder: Eagle3Encoder, weights: Weights, slots: int) -> None:
        spec, arch = encoder.spec, encoder.spec.architecture
        self.spec, self.encoder, self.kernels = spec, encoder, weights.kernels
        self.layer = Layer(weights, encoder.layer_name, 0, arch, encoder.rope, 2 * arch.hidden_size)
        self.norm = weights.norm("norm", arch.hidden_size, arch.norm_eps)
        self.head = load_head(weights, encoder.target, spec.head_size, spec.shortlist, slots)

    def propose(self, anchors: Tensor, cache: Tensor, batch: Batch, width: int) -> Proposal:
        tokens, state = anchors, self.kernels.recall(self.encoder.fuse.outputs, cache, batch)
        # The context's first row had no state to read, so only its own block sees it.
        hidden = torch.minimum(batch.first_visible + 1, batch.lengths - width)
        for row in row_by_row(replace(batch, first_visible=hidden)):
            state, scores, chance = self.kernels.replay(self._guess, cache, row, tokens, state)
            tokens = yield Guess(self.head.spread(scores[:, None]), chance)

    def _guess(self, cache: Tensor, row: Batch, tokens: Tensor, state: Tensor) -> list[Tensor]:
        ops, encoder, layer = self.kernels, self.encoder, self.layer
        normed = ops.norm(state, encoder.state_norm)
        residual = normed if self.spec.norm_before_residual else state
        state = layer.attend(encoder.joined(tokens, normed), cache, row, residual=residual)
        state = layer.feed(state, layer.mlp_norm, residual=state)
        output = ops.norm(state, self.norm)
        scores = self.head.scores(output, row.slots)
        return [output if self.spec.norm_output else state, scores, ops.peak_probability(scores)]
