"""The gated delta net on the native back end."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.interface import AttentionMetadata, CacheView, DeltaRule, StateCaches
from tests.kernels.cases import (
    LAYER,
    NUM_LAYERS,
    REFERENCE,
    assert_close,
    assert_same_bits,
    random,
    random_norm,
)

NUM_PAGES = 8
NUM_SLOTS = 4
PAGE_OF_SLOT = [3, 1, 2, 0]  # The last is the padding's slot, with the scratch page.
PADDING_SLOT = 3
MAX_PENDING_TOKENS = 20


class Shape(NamedTuple):
    num_key_heads: int = 2
    num_value_heads: int = 4
    key_dim: int = 8
    value_dim: int = 16
    num_taps: int = 4


SMALL = Shape()
ODD = Shape(3, 9, 21, 37, num_taps=3)
PUBLISHED = Shape(1, 1, 128, 128)


class Chunk(NamedTuple):
    """Holds one sequence's part of a batch."""

    slot: int
    position: int  # of its first token
    inputs: torch.Tensor  # [token, qkvz and then ba]
    has_drafts: bool = False
    snapshots: dict | None = None  # the page for each position after which the state is saved


class Layer:
    """Holds a random layer with random pages, and runs batches through it."""

    def __init__(self, dtype, shape=SMALL, seed=0):
        torch.manual_seed(seed)
        num_key_heads, num_value_heads, key_dim, value_dim, num_taps = shape
        num_channels = 2 * num_key_heads * key_dim + num_value_heads * value_dim
        self.dtype = dtype
        self.widths = [num_channels + num_value_heads * value_dim, 2 * num_value_heads]
        self.rule = DeltaRule(
            conv_weight=torch.randn(num_taps, num_channels) * 0.6,
            decay_rates=torch.empty(num_value_heads).uniform_(-6, 0).exp(),
            dt_bias=torch.randn(num_value_heads),
            norm=random_norm(dtype, value_dim),
        )
        self.states = torch.randn(NUM_PAGES, num_value_heads, NUM_LAYERS, key_dim, value_dim)
        conv_shape = (num_key_heads, NUM_LAYERS, num_taps - 1, num_channels // num_key_heads)
        self.conv_inputs = random(dtype, NUM_PAGES, *conv_shape)
        pending_shape = (NUM_LAYERS, MAX_PENDING_TOKENS, num_channels + 2 * num_value_heads)
        self.pending_inputs = random(dtype, NUM_SLOTS, *pending_shape)
        self.block_table = torch.tensor([[page, -1] for page in PAGE_OF_SLOT])

    def inputs(self, num_tokens):
        return random(self.dtype, num_tokens, sum(self.widths))

    def caches(self, *chunks):
        query_lens = [len(chunk.inputs) for chunk in chunks]
        positions = []
        snapshot_pages = []
        for chunk in chunks:
            for position in range(chunk.position, chunk.position + len(chunk.inputs)):
                positions.append(position)
                snapshot_pages.append((chunk.snapshots or {}).get(position, 0))
        metadata = AttentionMetadata(
            query_start_loc=torch.tensor([0, *query_lens]).cumsum(0),
            seq_lens=torch.tensor([chunk.position + len(chunk.inputs) for chunk in chunks]),
            first_visible=torch.zeros(len(chunks), dtype=torch.int64),
            request_slots=torch.tensor([chunk.slot for chunk in chunks]),
            block_table=self.block_table,
            positions=torch.tensor(positions),
            slot_mapping=torch.tensor(snapshot_pages),
            max_query_len=max(query_lens),
            has_drafts=torch.tensor([chunk.has_drafts for chunk in chunks]),
        )
        return StateCaches(self.states, self.conv_inputs, self.pending_inputs, metadata)

    def qkvz_and_ba(self, *chunks):
        inputs = torch.cat([chunk.inputs for chunk in chunks])
        return [part.contiguous() for part in inputs.split(self.widths, dim=1)]

    def run(self, kernels, *chunks):
        qkvz, ba = self.qkvz_and_ba(*chunks)
        return kernels.gated_delta_rule(qkvz, ba, self.rule, self.caches(*chunks), LAYER)

    def commit(self, kernels, num_tokens, *chunks):
        caches = self.caches(*chunks)
        kernels.apply_pending_inputs(torch.tensor(num_tokens), self.rule, caches, LAYER)

    def bytes_of(self, pages=slice(None)):
        """Return a copy of what these pages hold for the layer under test."""
        parts = [self.states[pages, :, LAYER], self.conv_inputs[pages, :, LAYER]]
        return torch.cat([part.flatten().view(torch.uint8) for part in parts])


def assert_caches_match(actual, expected):
    assert_close(actual.states, expected.states)
    assert_same_bits(actual.conv_inputs, expected.conv_inputs)
    assert_same_bits(actual.pending_inputs, expected.pending_inputs)


@pytest.mark.parametrize(
    "shape", [SMALL, ODD, PUBLISHED, Shape(1, 2, 2, 3, 1)], ids=["small", "odd", "128", "one tap"]
)
def test_a_mixed_batch_and_its_commit_match_the_reference(cpu, dtype, shape):
    actual = Layer(dtype, shape)
    expected = Layer(dtype, shape)
    batch = [
        Chunk(2, 9, actual.inputs(1)),
        Chunk(0, 30, actual.inputs(18), has_drafts=True, snapshots={31: 4, 47: 5}),
        Chunk(1, 0, actual.inputs(37), snapshots={0: 6, 20: 7}),
    ]
    assert_close(actual.run(cpu, *batch), expected.run(REFERENCE, *batch))
    assert_caches_match(actual, expected)

    num_tokens = [1, 17, 99]  # Only the second counts, and it stops short of a snapshot.
    actual.commit(cpu, num_tokens, *batch)
    expected.commit(REFERENCE, num_tokens, *batch)
    assert_caches_match(actual, expected)


@pytest.mark.parametrize("shape", [SMALL, ODD], ids=["small", "odd"])
def test_bits_do_not_depend_on_chunks_threads_or_the_batch(cpu, dtype, shape):
    whole = Layer(dtype, shape)
    inputs = whole.inputs(50)
    expected = whole.run(CpuKernels(1, cpu.level), Chunk(0, 0, inputs))

    for chunk_lens in ([1] * 50, [2, 1, 16, 31], [17, 33]):
        layer = Layer(dtype, shape)
        outputs = []
        position = 0
        for part in inputs.split(chunk_lens):
            other = Chunk(1, 5, layer.inputs(3))
            padding = Chunk(PADDING_SLOT, 0, layer.inputs(2), has_drafts=position % 2 == 0)
            output = layer.run(cpu, other, Chunk(0, position, part), padding, padding)
            outputs.append(output[3:-4])
            position += len(part)
        assert_same_bits(torch.cat(outputs), expected)
        assert_same_bits(layer.bytes_of(PAGE_OF_SLOT[0]), whole.bytes_of(PAGE_OF_SLOT[0]))


@pytest.mark.parametrize("position", [0, 7])
def test_a_commit_gives_the_bits_of_plain_decoding(cpu, dtype, position):
    inputs = Layer(dtype).inputs(MAX_PENDING_TOKENS)
    snapshots = {position + 2: 5}
    for count in (1, 2, 3, 4, 16, 17, MAX_PENDING_TOKENS):
        plain = Layer(dtype)
        expected = plain.run(cpu, Chunk(0, position, inputs[:count], snapshots=snapshots))

        layer = Layer(dtype)
        before = layer.bytes_of()
        drafts = Chunk(0, position, inputs, has_drafts=True, snapshots=snapshots)
        assert_same_bits(layer.run(cpu, drafts)[:count], expected)
        assert_same_bits(layer.bytes_of(), before)
        layer.commit(cpu, [count], drafts)
        assert_same_bits(layer.bytes_of(), plain.bytes_of())


def test_a_snapshot_is_the_state_after_its_token(cpu, dtype):
    layer = Layer(dtype)
    inputs = layer.inputs(40)
    snapshots = {0: 4, 15: 5, 16: 6, 39: 7}
    layer.run(cpu, Chunk(0, 0, inputs, snapshots=snapshots))
    for position, page in snapshots.items():
        layer.run(cpu, Chunk(1, 0, inputs[: position + 1]))
        assert_same_bits(layer.bytes_of(page), layer.bytes_of(PAGE_OF_SLOT[1]))


def test_position_0_ignores_what_the_page_held(cpu, dtype):
    zeroed = Layer(dtype)
    spoiled = Layer(dtype)
    for layer, value in ((zeroed, 0), (spoiled, torch.nan)):
        layer.states.fill_(value)
        layer.conv_inputs.fill_(value)
    inputs = zeroed.inputs(2)  # They are fewer than the convolution keeps.
    assert_same_bits(spoiled.run(cpu, Chunk(0, 0, inputs)), zeroed.run(cpu, Chunk(0, 5, inputs)))
    assert_same_bits(spoiled.bytes_of(PAGE_OF_SLOT[0]), zeroed.bytes_of(PAGE_OF_SLOT[0]))


def test_extreme_gates_match_the_reference(cpu):
    actual = Layer(torch.float32)
    expected = Layer(torch.float32)
    inputs = actual.inputs(6)
    inputs[:, -actual.widths[1] :] = torch.tensor([30, -30, 1e4, -1e4, 100, -100])[:, None]
    chunk = Chunk(0, 3, inputs)
    assert_close(actual.run(cpu, chunk), expected.run(REFERENCE, chunk))
    assert_caches_match(actual, expected)


def test_a_replay_follows_each_step_s_metadata(cpu):
    eager = Layer(torch.float32)
    replayed = Layer(torch.float32)
    calls = []

    def forward(caches, qkvz, ba, num_tokens):
        calls.append(caches)
        states, metadata = caches["state"]
        own = StateCaches(states, replayed.conv_inputs, replayed.pending_inputs, metadata)
        output = cpu.gated_delta_rule(qkvz, ba, replayed.rule, own, LAYER)
        cpu.apply_pending_inputs(num_tokens, replayed.rule, own, LAYER)
        return [cpu.sigmoid_gate(output, output)]

    for slot, position, has_drafts, count in [(0, 0, False, 4), (1, 6, True, 3), (0, 4, True, 1)]:
        chunk = Chunk(slot, position, eager.inputs(4), has_drafts, snapshots={7: 5})
        expected = eager.run(cpu, chunk)
        eager.commit(cpu, [count], chunk)
        caches = {"state": CacheView(replayed.states, replayed.caches(chunk).metadata)}
        (actual,) = cpu.replay(forward, caches, *eager.qkvz_and_ba(chunk), torch.tensor([count]))
        assert_same_bits(actual, cpu.sigmoid_gate(expected, expected))
        assert_same_bits(replayed.bytes_of(), eager.bytes_of())
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("field", "index", "bad_values"),
    [
        ("request_slots", 1, [-1, NUM_SLOTS]),
        ("block_table", 2, [-1, NUM_PAGES]),
        ("slot_mapping", -1, [-1, NUM_PAGES]),
        ("query_start_loc", 0, [-1, 1]),
        ("query_start_loc", 1, [0, 5]),
        ("query_start_loc", 2, [4, 6]),
    ],
)
def test_a_bad_index_is_refused_before_anything_is_written(cpu, field, index, bad_values):
    layer = Layer(torch.float32)
    batch = [Chunk(0, 4, layer.inputs(2)), Chunk(1, 4, layer.inputs(3), has_drafts=True)]
    before = layer.bytes_of()
    for value in bad_values:
        caches = layer.caches(*batch)
        getattr(caches.metadata, field).view(-1)[index] = value
        with pytest.raises(IndexError):
            cpu.gated_delta_rule(*layer.qkvz_and_ba(*batch), layer.rule, caches, LAYER)
        with pytest.raises(IndexError):
            cpu.apply_pending_inputs(torch.tensor([1, 1]), layer.rule, caches, LAYER)
    assert_same_bits(layer.bytes_of(), before)


def test_pending_inputs_must_fit_their_buffer(cpu):
    layer = Layer(torch.float32)
    drafts = Chunk(2, 4, layer.inputs(3), has_drafts=True)
    with pytest.raises(IndexError, match="pending tokens"):
        layer.run(cpu, drafts._replace(inputs=layer.inputs(MAX_PENDING_TOKENS + 1)))
    for count in (-1, 4):
        with pytest.raises(IndexError, match="tokens to apply"):
            layer.commit(cpu, [count], drafts)
    with pytest.raises(IndexError, match="layer"):
        cpu.apply_pending_inputs(torch.tensor([1]), layer.rule, layer.caches(drafts), NUM_LAYERS)
    layer.pending_inputs = layer.pending_inputs[:2]
    with pytest.raises(IndexError, match="request slot"):
        layer.run(cpu, drafts)


def test_tensors_that_do_not_fit_are_refused(cpu):
    layer = Layer(torch.float32)
    chunk = Chunk(0, 4, layer.inputs(3))
    qkvz, ba = layer.qkvz_and_ba(chunk)
    rule = layer.rule
    caches = layer.caches(chunk)
    misfits = [
        {"qkvz": qkvz[:2]},
        {"ba": ba.half()},
        {"rule": replace(rule, conv_weight=rule.conv_weight[1:])},
        {"rule": replace(rule, dt_bias=rule.dt_bias[1:])},
        {"rule": replace(rule, norm=random_norm(torch.float32, 8))},
        {"caches": caches._replace(states=layer.states.half())},
        {"caches": caches._replace(states=layer.states[:, :3].contiguous())},
        {"caches": caches._replace(conv_inputs=layer.conv_inputs[1:])},
        {"caches": caches._replace(pending_inputs=layer.pending_inputs[..., 1:].contiguous())},
        {"caches": caches._replace(metadata=replace(caches.metadata, has_drafts=None))},
    ]
    arguments = {"qkvz": qkvz, "ba": ba, "rule": rule, "caches": caches, "layer": LAYER}
    cpu.gated_delta_rule(**arguments)
    for misfit in misfits:
        with pytest.raises(ValueError):
            cpu.gated_delta_rule(**arguments | misfit)
