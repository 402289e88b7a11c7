"""The native back end records a forward pass once, and refuses what a replay would skip."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from splitflash.kernels.cpu import CpuKernels, fields, levels
from splitflash.kernels.interface import (
    AttentionOptions,
    CacheView,
    ReplayError,
    SlotState,
)
from tests.kernels.cases import (
    LAYER,
    NUM_LAYERS,
    assert_same_bits,
    paged_batch,
    random_norm,
    random_rotary,
    random_sequence,
)

pytestmark = pytest.mark.skipif(not levels(), reason="the native kernels are not built")

NUM_TOKENS = 3
QKV_WIDTH = 10 * 32


@pytest.fixture
def cpu():
    """Recording is the same at every instruction-set level, so the best one is enough."""
    return CpuKernels(threads=2)


def random_group(page_size=16):
    """Return a cache group with random contents, and one sequence in scattered pages."""
    _, cache, metadata = paged_batch([random_sequence(torch.float32, NUM_TOKENS, 70)], page_size)
    return CacheView(torch.randn_like(cache), metadata)


def at_seq_len(group, seq_len):
    """Return the same pages and block table, for another step of the sequence."""
    page_size = group.pages.shape[4]
    positions = torch.arange(seq_len - NUM_TOKENS, seq_len)
    pages = group.metadata.block_table[0, positions // page_size]
    metadata = replace(
        group.metadata,
        seq_lens=torch.tensor([seq_len]),
        positions=positions,
        slot_mapping=pages * page_size + positions % page_size,
    )
    return CacheView(group.pages, metadata)


class AlternatingLayers:
    """A forward pass whose attention layers use each of the cache groups in turn."""

    def __init__(self, kernels):
        self.kernels = kernels
        self.rotary = random_rotary(torch.float32, 32)
        self.num_calls = 0

    def __call__(self, caches, qkv):
        self.num_calls += 1
        outputs = []
        for layer in range(NUM_LAYERS):
            for cache, metadata in caches.values():
                q = self.kernels.rope_store(qkv, self.rotary, cache, layer, metadata)
                outputs.append(
                    self.kernels.attention(q, cache, layer, metadata, AttentionOptions())
                )
        return outputs


def assert_replay_equals_a_plain_call(cpu, forward, caches):
    qkv = torch.randn(NUM_TOKENS, QKV_WIDTH)
    copies = {name: view._replace(pages=view.pages.clone()) for name, view in caches.items()}
    outputs = cpu.replay(forward, caches, qkv)
    for actual, expected in zip(outputs, forward(copies, qkv), strict=True):
        assert_same_bits(actual, expected)
    for name in caches:
        assert_same_bits(caches[name].pages, copies[name].pages)


def test_a_replay_takes_new_inputs_and_still_checks_them(cpu):
    caches = {"kv": random_group()}
    weight = torch.randn(50, 8)
    matrix = cpu.pack(weight)
    calls = []

    def forward(caches, token_ids, x):
        calls.append(token_ids)
        return [cpu.concat_columns([cpu.embed(token_ids, matrix), x])]

    for _ in range(3):
        token_ids = torch.randint(50, (NUM_TOKENS,))
        x = torch.randn(NUM_TOKENS, 2)
        (joined,) = cpu.replay(forward, caches, token_ids, x)
        assert_same_bits(joined, torch.cat([weight[token_ids], x], dim=1))
    assert len(calls) == 1
    with pytest.raises(IndexError, match="token"):
        cpu.replay(forward, caches, token_ids + 50, x)
    with pytest.raises(ValueError, match="shape"):
        cpu.replay(forward, caches, token_ids, x[:2])


def test_a_replay_follows_two_groups_with_different_block_tables(cpu):
    groups = {"full": random_group(page_size=16), "window": random_group(page_size=8)}
    forward = AlternatingLayers(cpu)
    seq_lens = (20, 33, 70)
    for seq_len in seq_lens:
        for group in groups.values():  # the engine changes block tables in place
            block_table = group.metadata.block_table
            block_table[0] = torch.randperm(block_table.shape[1])
        caches = {name: at_seq_len(group, seq_len) for name, group in groups.items()}
        assert_replay_equals_a_plain_call(cpu, forward, caches)
    num_recordings = forward.num_calls - len(seq_lens)
    assert num_recordings == 1


def test_groups_that_stop_sharing_their_metadata_are_recorded_again(cpu):
    first = random_group()
    second = CacheView(first.pages.clone(), first.metadata)
    forward = AlternatingLayers(cpu)
    assert_replay_equals_a_plain_call(cpu, forward, {"a": first, "b": second})
    assert_replay_equals_a_plain_call(cpu, forward, {"a": first, "b": at_seq_len(second, 20)})


def test_layers_that_alternate_between_groups_check_each_group_once(cpu, monkeypatch):
    checked_caches = []
    check = fields.Paging.__init__

    def counting_check(paging, cache, metadata):
        checked_caches.append(cache)
        check(paging, cache, metadata)

    monkeypatch.setattr(fields.Paging, "__init__", counting_check)
    caches = {"full": random_group(), "window": random_group()}
    AlternatingLayers(cpu)(caches, torch.randn(NUM_TOKENS, QKV_WIDTH))
    assert len(checked_caches) == len(caches)


@pytest.mark.parametrize(
    "take_view",
    [
        lambda x: x[1:],
        lambda x: x[None][0, 1:2],
        lambda x: x.unflatten(1, (2, 4)).flatten(1),
        lambda x: x.reshape(-1).view(-1, 4),
        lambda x: x.chunk(3)[2],
        lambda x: x.split([1, 2])[1].contiguous().float(),
        lambda x: x.T.transpose(0, 1).view_as(x),
    ],
)
def test_views_follow_each_replays_inputs(cpu, take_view):
    caches = {"kv": random_group()}

    def forward(caches, x):
        return [cpu.concat_columns([take_view(cpu.concat_columns([x]))])]

    for _ in range(2):
        x = torch.randn(NUM_TOKENS, 8)
        (actual,) = cpu.replay(forward, caches, x)
        assert_same_bits(actual, take_view(x))


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        # Arithmetic, also in place
        ("mul", lambda x, ids: x * 2),
        ("add_", lambda x, ids: x.add_(1)),
        ("silu", lambda x, ids: F.silu(x)),
        ("__setitem__", lambda x, ids: x.__setitem__(0, 1.0)),
        # New tensors and copies
        ("zeros", lambda x, ids: torch.zeros(3)),
        ("cat", lambda x, ids: torch.cat([x, x])),
        ("clone", lambda x, ids: x.clone()),
        # Ops that give a view for some arguments, but not for these
        ("contiguous that copies", lambda x, ids: x.T.contiguous()),
        ("reshape that copies", lambda x, ids: x.T.reshape(-1)),
        ("to that copies", lambda x, ids: x.to(torch.float16)),
        ("__getitem__ that copies", lambda x, ids: x[[0, 2]]),
        # Reads on the host
        ("item", lambda x, ids: ids[0].item()),
        ("tolist", lambda x, ids: ids.tolist()),
        ("numpy", lambda x, ids: x.numpy()),
        ("__bool__", lambda x, ids: bool(ids[0])),
        ("__int__", lambda x, ids: int(ids[0])),
        ("__getitem__ with a tensor", lambda x, ids: x[ids]),
        ("__getitem__ with a tensor", lambda x, ids: x[ids[0]]),
        ("__getitem__ with a tensor", lambda x, ids: x[:, : ids[1]]),
    ],
)
def test_a_torch_op_is_refused_by_name(cpu, name, compute):
    def forward(caches, x, ids):
        compute(x, ids)
        return []

    with pytest.raises(ReplayError, match=f"`{name}.*cannot be recorded"):
        cpu.replay(forward, {"kv": random_group()}, torch.randn(3, 8), torch.arange(3))


@pytest.mark.parametrize(
    "op_name",
    [
        "pack",
        "pack_experts",
        "add_norm",
        "apply_temperature",
        "rejection_sample",
        "count_new_tokens",
        "advance_slots",
    ],
)
def test_an_op_that_cannot_be_recorded_is_refused_by_name(cpu, op_name):
    x = torch.randn(3, 8)
    ids = torch.zeros(3, 2, dtype=torch.int64)
    counts = torch.ones(3, dtype=torch.int64)
    scores = torch.randn(3, 2, 8)
    arguments = {
        "pack": (x,),
        "pack_experts": ([x],),
        "add_norm": (x, x, random_norm(torch.float32, 8)),
        "apply_temperature": (scores, torch.ones(3), None),
        "rejection_sample": (ids, scores, ids[:, :1], scores[:, :1], counts, counts, counts > 0),
        "count_new_tokens": (ids, ids[:, :1]),
        "advance_slots": (SlotState(counts.clone(), counts.clone(), torch.arange(3)), counts),
    }

    def forward(caches):
        getattr(cpu, op_name)(*arguments[op_name])
        return []

    caches = {"kv": random_group()}
    with pytest.raises(ReplayError, match=f"`{op_name}` cannot be recorded"):
        cpu.replay(forward, caches)
    assert forward(caches) == []  # outside a recording, the same call works


def test_a_refused_pass_leaves_no_tape_behind(cpu):
    caches = {"kv": random_group()}

    def forward(caches, q):
        cache, metadata = caches["kv"]
        return [cpu.attention(q, cache, LAYER, metadata, AttentionOptions()) * 2]

    for _ in range(2):
        with pytest.raises(ReplayError):
            cpu.replay(forward, caches, torch.randn(NUM_TOKENS, 6, 32))


def test_other_threads_may_use_torch_during_a_recording(cpu):
    x = torch.ones(3, 8)
    norm = random_norm(torch.float32, 8)
    results = []

    def forward(caches):
        with ThreadPoolExecutor(1) as pool:
            results.extend(pool.submit(cpu.add_norm, x, x, norm).result())
        return []

    cpu.replay(forward, {"kv": random_group()})
    assert_same_bits(results[0], 2 * x)
