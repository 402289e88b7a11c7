"""Lists the ops of a model's step for `bench kernels`, each with the work that it must do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from splitflash.engine.cache.memory import allocate
from splitflash.engine.cache.spec import pages_for
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.cpu.packing import Arithmetic, PackedMatrix
from splitflash.kernels.interface import AttentionMetadata, Caches, CacheView, Matrix, StateCaches
from splitflash.kernels.quantized import WeightFormat
from splitflash.models.cache_groups import (
    CONV_STATE,
    PENDING_INPUTS,
    RECURRENT_STATE,
    CacheKind,
    pending_inputs_shape,
    target_groups,
)
from splitflash.models.layers.attention import Attention
from splitflash.models.layers.decoder import run_layers
from splitflash.models.layers.delta_net import GatedDeltaNet
from splitflash.models.layers.mlp import Mlp
from splitflash.models.layers.moe import MoE
from splitflash.models.spec import ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

_MAX_DECODE_TOKENS = 64  # more are taken for a prefill chunk, which needs logits only for its last


class Op(NamedTuple):
    """Runs one op in every layer, and says how much work that must take."""

    name: str
    run: Callable[[], object]
    num_bytes: int  # that must be read from memory
    num_operations: int
    num_integer_operations: int = 0  # those among them that have a peak rate of their own


class Workload:
    """Holds a loaded model, and one sequence whose pages are scattered and full of noise."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: CpuKernels,
        dtype: torch.dtype,
        quantization: WeightFormat | None,
        max_positions: int,
        page_size: int,
    ) -> None:
        self._architecture = spec.architecture
        self._kernels = kernels
        self._dtype = dtype
        self._page_size = page_size
        groups = target_groups(spec.architecture)
        weights = Weights(spec.checkpoint, kernels, dtype, "cpu")
        weights.quantize_to = quantization
        self._model = Transformer(spec, weights, max_positions, groups)
        mixers = [layer.mixer for layer in self._model.layers]
        self._attentions = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        self._delta_nets = [mixer for mixer in mixers if isinstance(mixer, GatedDeltaNet)]
        feed_forwards = [layer.feed_forward for layer in self._model.layers]
        self._moes = [part for part in feed_forwards if isinstance(part, MoE)]
        for layer in self._model.layers:
            if layer.parallel_experts:
                self._moes.append(layer.parallel_experts.experts)
        self._mlps = [part for part in feed_forwards if isinstance(part, Mlp)]
        self._mlps += [moe.shared_expert for moe in self._moes if moe.shared_expert]

        num_pages = pages_for(max_positions, page_size)
        self._block_table = torch.randperm(num_pages)[None]
        self._state_block_table = torch.tensor([[0]])
        self._kv_pages = {}
        self._state_pages = {}
        for group in groups:
            shape = group.page_shape(page_size)
            if group.kind is CacheKind.STATE:
                group_dtype = getattr(torch, group.dtype) if group.dtype else dtype
                self._state_pages[group.name] = _noise((1, *shape), group_dtype)
            else:
                self._kv_pages[group.name] = _noise((num_pages, *shape), dtype)
        if self._delta_nets:
            shape = pending_inputs_shape(spec.architecture, _MAX_DECODE_TOKENS, world_size=1)
            self._state_pages[PENDING_INPUTS] = _noise((1, *shape), dtype)

    def ops(self, num_tokens: int, num_cached_tokens: int) -> list[Op]:
        """Return each op of a step, and last the whole step.

        A hybrid model verifies a few tokens as drafts, and then commits them all to its state.
        """
        model = self._model
        metadata = self._metadata(num_tokens, num_cached_tokens)
        has_drafts = bool(self._delta_nets) and 1 < num_tokens <= _MAX_DECODE_TOKENS
        caches = self._caches(metadata, has_drafts)
        num_logit_tokens = num_tokens if num_tokens <= _MAX_DECODE_TOKENS else 1
        token_ids = metadata.positions % self._architecture.vocab_size
        ops = [
            self._matmul_op(name, matrices, num_tokens)
            for name, matrices in self._layer_matrices().items()
            if matrices
        ]
        if self._moes:
            ops.append(self._experts_op(token_ids, caches))
        ops += [
            self._matmul_op("head", [model.lm_head.matrix], num_logit_tokens),
            self._rope_store_op(caches, num_tokens),
            self._attention_op(caches, metadata.positions),
        ]
        if self._delta_nets:
            ops.append(self._delta_rule_op(caches, num_tokens))
        commit = self._commit_op(caches, num_tokens) if has_drafts else None
        if commit:
            ops.append(commit)

        def run_step() -> None:
            (hidden_states,) = model(token_ids, caches)
            model.logits(hidden_states[:num_logit_tokens])
            if commit:
                commit.run()

        num_bytes = sum(op.num_bytes for op in ops)
        num_operations = sum(op.num_operations for op in ops)
        num_integer_operations = sum(op.num_integer_operations for op in ops)
        return [*ops, Op("step", run_step, num_bytes, num_operations, num_integer_operations)]

    def logits(self, token_ids: Tensor) -> Tensor:
        """Return `[token, vocab]` for a text that starts the sequence. No hybrid can give this."""
        caches = self._caches(self._metadata(len(token_ids), 0), has_drafts=False)
        (hidden_states,) = self._model(token_ids, caches)
        return self._model.logits(hidden_states)

    def _layer_matrices(self) -> dict[str, list[Matrix]]:
        """Return the matrices that every token passes, by the name of their op."""
        in_projs = [mixer.qkv_proj for mixer in self._attentions]
        in_projs += [mixer.gate_proj for mixer in self._attentions if mixer.gate_proj]
        out_projs = [mixer.o_proj for mixer in self._attentions]
        for mixer in self._delta_nets:
            in_projs += [mixer.qkvz_proj, mixer.ba_proj]
            out_projs.append(mixer.out_proj)
        routers = [moe.router_proj for moe in self._moes]
        routers += [moe.router_correction for moe in self._moes if moe.router_correction]
        routers += [moe.shared_expert_gate for moe in self._moes if moe.shared_expert_gate]
        latent_projs = []
        for moe in self._moes:
            if moe.latent:
                latent_projs += [moe.latent.input_proj, moe.latent.output_proj]
        return {
            "qkv": in_projs,
            "out": out_projs,
            "gate_up": [mlp.gate_up_proj for mlp in self._mlps],
            "down": [mlp.down_proj for mlp in self._mlps],
            "router": routers,
            "latent": latent_projs,
        }

    def _matmul_op(self, name: str, matrices: list[Matrix], num_tokens: int) -> Op:
        widths = {matrix.inputs for matrix in matrices}
        x_by_width = {width: self._random(num_tokens, width) for width in widths}
        multiply = self._kernels.logits if name == "head" else self._kernels.linear

        def run() -> None:
            for matrix in matrices:
                multiply(x_by_width[matrix.inputs], matrix)

        num_weights = sum(map(_num_weights, matrices))
        num_bytes = sum(map(_num_bytes, matrices))
        num_integers = sum(map(_num_weights, filter(_multiplies_integers, matrices)))
        return Op(name, run, num_bytes, 2 * num_tokens * num_weights, 2 * num_tokens * num_integers)

    def _experts_op(self, token_ids: Tensor, caches: Caches) -> Op:
        """Return the experts' work, with the inputs and the choices that they have in the step."""
        model = self._model
        experts = self._kernels.experts
        with mock.patch.object(self._kernels, "experts", wraps=experts) as spy:
            run_layers(model.layers, model.norm, model.embed(token_ids), caches)
        arguments_by_layer = [call.args for call in spy.call_args_list]

        def run() -> None:
            for arguments in arguments_by_layer:
                experts(*arguments)

        num_bytes = 0
        num_operations = 0
        num_integer_operations = 0
        for _, choices, gate_up, down, *_ in arguments_by_layer:
            # An expert is read once, however many tokens choose it.
            for expert_id in choices.ids.unique().tolist():
                num_bytes += _num_bytes(gate_up.matrices[expert_id])
                num_bytes += _num_bytes(down.matrices[expert_id])
            for matrix in (gate_up.matrices[0], down.matrices[0]):
                num_of_matrix = 2 * choices.ids.numel() * _num_weights(matrix)
                num_operations += num_of_matrix
                if _multiplies_integers(matrix):
                    num_integer_operations += num_of_matrix
        return Op("experts", run, num_bytes, num_operations, num_integer_operations)

    def _rope_store_op(self, caches: Caches, num_tokens: int) -> Op:
        mixers = self._attentions
        qkvs = [self._random(num_tokens, mixer.qkv_proj.outputs) for mixer in mixers]

        def run() -> None:
            for mixer, qkv in zip(mixers, qkvs, strict=True):
                pages, metadata = caches[mixer.cache_group]
                self._kernels.rope_store(qkv, mixer.rotary, pages, mixer.cache_index, metadata)

        num_bytes = num_tokens * sum(map(self._kv_bytes_per_token, mixers))
        return Op("rope_store", run, num_bytes, num_operations=0)

    def _attention_op(self, caches: Caches, positions: Tensor) -> Op:
        mixers = self._attentions
        queries = [
            self._random(len(positions), mixer.o_proj.inputs).unflatten(1, (-1, mixer.head_dim))
            for mixer in mixers
        ]

        def run() -> None:
            for mixer, q in zip(mixers, queries, strict=True):
                pages, metadata = caches[mixer.cache_group]
                self._kernels.attention(q, pages, mixer.cache_index, metadata, mixer.options)

        num_bytes = 0
        num_operations = 0
        for mixer in mixers:
            keys_per_query = (positions + 1).clamp(min=1, max=mixer.options.window)
            num_keys = int(keys_per_query[0]) + len(positions) - 1
            num_bytes += num_keys * self._kv_bytes_per_token(mixer)
            # A query and a key take two dot products in each head, for the score and the value.
            num_operations += 4 * int(keys_per_query.sum()) * mixer.o_proj.inputs
        return Op("attention", run, num_bytes, num_operations)

    def _delta_rule_op(self, caches: Caches, num_tokens: int) -> Op:
        mixers = self._delta_nets
        qkvz = self._random(num_tokens, mixers[0].qkvz_proj.outputs)
        ba = self._random(num_tokens, mixers[0].ba_proj.outputs)
        states, metadata = caches[RECURRENT_STATE]
        own = StateCaches(states, caches[CONV_STATE].pages, caches[PENDING_INPUTS].pages, metadata)

        def run() -> None:
            for mixer in mixers:
                self._kernels.gated_delta_rule(qkvz, ba, mixer.rule, own, mixer.cache_index)

        # Each value of the state is decayed, and multiplied and added for k, the update and q.
        return Op("delta_rule", run, states.nbytes, 7 * num_tokens * states.numel())

    def _commit_op(self, caches: Caches, num_tokens: int) -> Op:
        run = partial(self._model.commit_state, torch.tensor([num_tokens]), caches)
        states = caches[RECURRENT_STATE].pages
        return Op("commit", run, states.nbytes, 5 * num_tokens * states.numel())  # it needs no q

    def _kv_bytes_per_token(self, mixer: Attention) -> int:
        num_values = mixer.qkv_proj.outputs - mixer.o_proj.inputs  # all but the queries
        return num_values * self._dtype.itemsize

    def _caches(self, metadata: AttentionMetadata, has_drafts: bool) -> Caches:
        state_metadata = replace(
            metadata,
            block_table=self._state_block_table,
            slot_mapping=torch.zeros_like(metadata.positions),  # no snapshots
            has_drafts=torch.tensor([has_drafts]),
        )
        kv = {name: CacheView(pages, metadata) for name, pages in self._kv_pages.items()}
        state = {
            name: CacheView(pages, state_metadata) for name, pages in self._state_pages.items()
        }
        return kv | state

    def _metadata(self, num_tokens: int, num_cached_tokens: int) -> AttentionMetadata:
        seq_len = num_cached_tokens + num_tokens
        positions = torch.arange(num_cached_tokens, seq_len)
        page_ids = self._block_table[0, positions // self._page_size]
        return AttentionMetadata(
            query_start_loc=torch.tensor([0, num_tokens]),
            seq_lens=torch.tensor([seq_len]),
            first_visible=torch.tensor([0]),
            request_slots=torch.tensor([0]),
            block_table=self._block_table,
            positions=positions,
            slot_mapping=page_ids * self._page_size + positions % self._page_size,
            max_query_len=num_tokens,
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self._dtype)


def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return allocate(shape, dtype, "cpu").normal_()


def _num_weights(matrix: Matrix) -> int:
    num_rows = 2 * matrix.outputs if matrix.gated else matrix.outputs  # a gate has its own rows
    return num_rows * matrix.inputs


def _multiplies_integers(matrix: Matrix) -> bool:
    assert isinstance(matrix, PackedMatrix)
    return matrix.arithmetic is not Arithmetic.FLOATS


def _num_bytes(matrix: Matrix) -> int:
    """Return what a product reads of a matrix: its packed weights, and their scales or patches."""
    assert isinstance(matrix, PackedMatrix)
    return matrix.data.nbytes + sum(table.nbytes for table in matrix.tables if table is not None)
