"""The ops that only drafters use, and the replay of a recorded pass."""

from dataclasses import replace

import pytest
import torch

from splitflash.kernels.base import CacheView, Shortlist
from tests.kernels.cases import REFERENCE, assert_close, assert_same_bits, lay_out, random, sequence


def test_join(cpu, dtype):
    parts = [random(dtype, 40, width) for width in (3, 64, 1)]
    assert_same_bits(cpu.join(parts), REFERENCE.join(parts))


@pytest.mark.parametrize("width", [1, 70, 128])
def test_keep_and_recall_match_the_reference(cpu, dtype, width):
    shapes = [(3, 35, 0), (1, 17, 16), (20, 20, 0), (1, 9, 7)]
    _, cache, batch = lay_out([sequence(dtype, *shape) for shape in shapes])
    cache = random(dtype, len(cache), 2, cache.shape[4], 64)
    ours, states = cache.clone(), random(dtype, 25, width)
    assert_same_bits(
        cpu.load_hidden_states(width, ours, batch),
        REFERENCE.load_hidden_states(width, cache, batch),
    )
    assert_same_bits(
        cpu.store_hidden_states(states, ours, batch),
        REFERENCE.store_hidden_states(states, cache, batch),
    )
    # What follows a state in its last part is padding, which may hold anything.
    assert_same_bits(*(x.transpose(1, 2).flatten(2)[..., :width].clone() for x in (ours, cache)))
    after = replace(batch, positions=batch.positions + 1)
    assert_same_bits(cpu.load_hidden_states(width, ours, after), states[batch.query_start_loc[:-1]])


def test_keep_refuses_what_does_not_fit(cpu):
    _, cache, batch = lay_out([sequence(torch.float32, 3, 35)])
    cache = torch.zeros(len(cache), 2, cache.shape[4], 64)
    with pytest.raises(IndexError, match="width"):
        cpu.load_hidden_states(129, cache, batch)
    for field in ("block_table", "slot_mapping", "request_slots", "positions"):
        with pytest.raises(IndexError):
            cpu.store_hidden_states(
                torch.ones(3, 8), cache, replace(batch, **{field: getattr(batch, field) + 99})
            )


def test_short_logits_match_the_reference(cpu, dtype):
    head, ids = random(dtype, 300, 40, scale=0.1), torch.randperm(250)[:30].view(3, 10) + 50
    ids[0, ::2] = 0
    x, slots = random(dtype, 6, 40), torch.tensor([2, 0])
    ours, theirs = (Shortlist(k.pack(head[:50]), ids, head[ids], 300) for k in (cpu, REFERENCE))
    expected = REFERENCE.shortlist_logits(x, theirs, slots)
    assert_close(cpu.shortlist_logits(x, ours, slots).to(dtype), expected)
    with pytest.raises(IndexError, match="slot"):
        cpu.shortlist_logits(x, ours, slots + 1)
    with pytest.raises(IndexError, match="token"):
        cpu.shortlist_logits(x, replace(ours, ids=ids + 300), slots)


@pytest.mark.parametrize("vocab_size", [1, 97, 49152])
def test_peak_probability_matches_the_reference(cpu, vocab_size):
    scores = torch.randn(4, vocab_size) * torch.tensor([[0], [1], [5], [100]])
    assert_close(cpu.peak_probability(scores), REFERENCE.peak_probability(scores))


def test_a_replay_takes_new_inputs_and_still_checks_them(cpu):
    _, cache, batch = lay_out([sequence(torch.float32, 3, 35)])
    weight, calls = torch.randn(50, 8), []
    matrix = cpu.pack(weight)

    def forward(caches, tokens, x):
        calls.append(tokens)
        return [cpu.join([cpu.embed(tokens, matrix), x])]

    for _ in range(3):
        tokens, x = torch.randint(50, (3,)), torch.randn(3, 2)
        (joined,) = cpu.replay(forward, {"kv": CacheView(cache, batch)}, tokens, x)
        assert_same_bits(joined, torch.cat([weight[tokens], x], dim=1))
    assert len(calls) == 1
    with pytest.raises(IndexError, match="token"):
        cpu.replay(forward, {"kv": CacheView(cache, batch)}, tokens + 50, x)
    with pytest.raises(ValueError, match="shape"):
        cpu.replay(forward, {"kv": CacheView(cache, batch)}, tokens, x[:2])
