"""The cases in which the `kernels` part compares the gated delta net with `reference`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.random_model import DeltaNetShape
from splitflash.kernels.interface import AttentionMetadata, DeltaRule, Kernels, Norm, StateCaches

_AWKWARD_SHAPE = DeltaNetShape(
    num_key_heads=2, num_value_heads=4, key_dim=12, value_dim=20, conv_kernel_size=3
)
_NUM_PAGES = 10
_NUM_SLOTS = 7
_PADDING_SLOT = _NUM_SLOTS - 1
_MAX_PENDING_TOKENS = 16


class Query(NamedTuple):
    """Describes one sequence of a batch."""

    request_slot: int
    page: int
    first_position: int
    num_tokens: int
    has_drafts: bool = False
    snapshots: tuple[tuple[int, int], ...] = ()  # each is a token's offset, and its page


class RandomDeltaNet:
    """Holds the last layer of a random model, and pools in which only the last pages are filled."""

    def __init__(
        self, setup: CheckSetup, shape: DeltaNetShape, num_layers: int = 2, first_page: int = 0
    ) -> None:
        self._setup = setup
        self._first_page = first_page
        self._index = num_layers - 1
        num_heads = shape.num_value_heads
        num_taps = shape.conv_kernel_size
        num_channels = 2 * shape.num_key_heads * shape.key_dim + num_heads * shape.value_dim
        self._qkvz_width = num_channels + num_heads * shape.value_dim
        self._ba_width = 2 * num_heads
        num_pages = first_page + _NUM_PAGES
        state_shape = (num_heads, num_layers, shape.key_dim, shape.value_dim)
        conv_width = num_channels // shape.num_key_heads
        conv_shape = (shape.num_key_heads, num_layers, num_taps - 1, conv_width)

        with torch.device(setup.device):
            # The first head decays slowly, by a high rate times a tiny step.
            self._rule = DeltaRule(
                conv_weight=torch.randn(num_taps, num_channels) / 2,
                decay_rates=torch.logspace(2.5, -2, num_heads),
                dt_bias=torch.linspace(-10, 2, num_heads, device=setup.device),
                norm=Norm(1 + setup.random(shape.value_dim, scale=0.2), 1e-6),
            )
            self._all_states = torch.empty(num_pages, *state_shape)
            self._all_conv_inputs = torch.empty(num_pages, *conv_shape, dtype=setup.dtype)
        self.states = self._all_states[first_page:].normal_(std=0.3)
        self.conv_inputs = self._all_conv_inputs[first_page:].normal_()
        self.pending_inputs = setup.random(
            _NUM_SLOTS, num_layers, _MAX_PENDING_TOKENS, num_channels + self._ba_width
        )

    def random_inputs(self, num_tokens: int) -> tuple[Tensor, Tensor]:
        qkvz = self._setup.random(num_tokens, self._qkvz_width)
        return qkvz, self._setup.random(num_tokens, self._ba_width, scale=2)

    def forward(
        self, kernels: Kernels, queries: Sequence[Query], qkvz: Tensor, ba: Tensor
    ) -> Tensor:
        return kernels.gated_delta_rule(qkvz, ba, self._rule, self._caches(queries), self._index)

    def commit(self, kernels: Kernels, queries: Sequence[Query], num_tokens: list[int]) -> None:
        counts = torch.tensor(num_tokens, device=self._setup.device)
        kernels.apply_pending_inputs(counts, self._rule, self._caches(queries), self._index)

    def _caches(self, queries: Sequence[Query]) -> StateCaches:
        query_lens = [query.num_tokens for query in queries]
        query_start_loc = [0, *accumulate(query_lens)]
        block_table = [[0, 0] for _ in range(_NUM_SLOTS)]
        positions: list[int] = []
        snapshot_pages = [0] * sum(query_lens)
        for query, start in zip(queries, query_start_loc, strict=False):
            block_table[query.request_slot][0] = self._first_page + query.page
            positions += range(query.first_position, query.first_position + query.num_tokens)
            for offset, page in query.snapshots:
                snapshot_pages[start + offset] = self._first_page + page
        with torch.device(self._setup.device):
            metadata = AttentionMetadata(
                query_start_loc=torch.tensor(query_start_loc),
                seq_lens=torch.tensor([positions[end - 1] + 1 for end in query_start_loc[1:]]),
                first_visible=torch.tensor([0] * len(queries)),
                request_slots=torch.tensor([query.request_slot for query in queries]),
                block_table=torch.tensor(block_table),
                positions=torch.tensor(positions),
                slot_mapping=torch.tensor(snapshot_pages),
                max_query_len=max(query_lens),
                has_drafts=torch.tensor([query.has_drafts for query in queries]),
            )
        return StateCaches(self._all_states, self._all_conv_inputs, self.pending_inputs, metadata)


def delta_net(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Run and commit a step that mixes drafts, a plain decode, padding and parts of prompts."""
    chunk_len = 10 if setup.is_rehearsal else 300
    padding = Query(_PADDING_SLOT, page=0, first_position=0, num_tokens=2, has_drafts=True)
    queries = [
        # The first snapshot is of a token that is accepted, and the second of one that is not.
        Query(3, 5, 40, num_tokens=4, has_drafts=True, snapshots=((1, 6), (3, 7))),
        Query(0, 2, 7, num_tokens=1),
        padding,
        padding,
        Query(4, 1, 0, num_tokens=chunk_len, snapshots=((0, 8), (8, 9))),
        Query(1, 4, 1, num_tokens=2),
    ]
    # The interpreter is slow, and the other two cases have a rehearsal's own shape.
    shapes = [_AWKWARD_SHAPE] if setup.is_rehearsal else [_model_shape(setup), _AWKWARD_SHAPE]
    for shape in shapes:
        layer = RandomDeltaNet(setup, shape)
        # A prompt that starts must not read its page, even to multiply it by zero.
        layer.states[1] = torch.inf
        layer.conv_inputs[1] = torch.inf
        inputs = layer.random_inputs(sum(query.num_tokens for query in queries))
        yield layer.forward(kernels, queries, *inputs)
        # What padding leaves in its slot and in page 0 means nothing.
        yield layer.pending_inputs[:_PADDING_SLOT]
        layer.commit(kernels, queries, [3, 1, 1, 1, 0, 0])
        yield layer.states[1:]
        yield layer.conv_inputs[1:]


def pending_inputs(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Tokens leave the same bits whether they are committed drafts, or come in two plain steps."""
    layer = RandomDeltaNet(setup, _model_shape(setup))
    layer.states[2] = layer.states[1]
    layer.conv_inputs[2] = layer.conv_inputs[1]
    qkvz, ba = layer.random_inputs(11)

    drafted = [Query(0, page=1, first_position=5, num_tokens=11, has_drafts=True)]
    layer.forward(kernels, drafted, qkvz, ba)
    layer.commit(kernels, drafted, [10])
    for start, end in ((0, 1), (1, 10)):
        plain = [Query(1, page=2, first_position=5 + start, num_tokens=end - start)]
        layer.forward(kernels, plain, qkvz[start:end].clone(), ba[start:end].clone())
    yield layer.states[1] == layer.states[2]
    yield layer.conv_inputs[1] == layer.conv_inputs[2]


def far_states(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use states that lie more than 2**31 elements into their pool."""
    shape = _model_shape(setup)
    num_layers = 4
    state_size = shape.num_value_heads * num_layers * shape.key_dim * shape.value_dim
    layer = RandomDeltaNet(setup, shape, num_layers, first_page=2**31 // state_size + 1)
    queries = [Query(0, page=1, first_position=9, num_tokens=2, snapshots=((0, 2),))]
    yield layer.forward(kernels, queries, *layer.random_inputs(2))
    yield layer.states
    yield layer.conv_inputs


def _model_shape(setup: CheckSetup) -> DeltaNetShape:
    assert setup.hybrid_shape.delta_net
    return setup.hybrid_shape.delta_net
