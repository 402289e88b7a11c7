"""`rope_store` on the native back end. The GPU check's `stores` case covers Triton's."""

from dataclasses import replace

import pytest
import torch

from splitflash.kernels.interface import Rotary
from tests.kernels.cases import (
    LAYER,
    REFERENCE,
    assert_close,
    assert_same_bits,
    paged_batch,
    random,
    random_norm,
    random_rotary,
    random_sequence,
)

NUM_KV_HEADS = 2


@pytest.mark.parametrize(
    ("head_dim", "rotary_dim"), [(8, 8), (22, 22), (64, 64), (256, 256), (44, 22), (22, 0)]
)
@pytest.mark.parametrize("num_heads", [0, 6])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_store_matches_the_reference(cpu, dtype, head_dim, rotary_dim, num_heads, normed):
    prefill_chunk = random_sequence(dtype, 40, 90, head_dim=head_dim)
    first_token = random_sequence(dtype, 1, 1, head_dim=head_dim)
    _, cache, metadata = paged_batch([prefill_chunk, first_token], page_size=24)
    cache = random(dtype, *cache.shape)
    expected_cache = cache.clone()
    rotary = random_rotary(dtype, head_dim, rotary_dim=rotary_dim, normed=normed)
    width = (num_heads + 2 * NUM_KV_HEADS) * head_dim
    qkv = random(dtype, 41, width + 9)[:, 5 : 5 + width]  # a slice of a wider tensor

    q = cpu.rope_store(qkv, rotary, cache, LAYER, metadata)

    assert_close(q, REFERENCE.rope_store(qkv, rotary, expected_cache, LAYER, metadata))
    assert_close(cache, expected_cache)
    assert_same_bits(cache[:, :, :, 1], expected_cache[:, :, :, 1])  # V is only copied


@pytest.mark.parametrize(
    "table",
    [torch.empty(100, 0), torch.cat([torch.ones(100, 16), torch.zeros(100, 16)], dim=1)],
    ids=["no columns", "identity"],
)
def test_a_layer_without_rope_keeps_q_and_k_as_they_are(cpu, dtype, table):
    qkv = random(dtype, 5, 6 + 2 * NUM_KV_HEADS, 32)
    expected_q, expected_k, _ = qkv.split([6, NUM_KV_HEADS, NUM_KV_HEADS], dim=1)
    rotary = Rotary(table, q_norm=None, k_norm=None)
    for kernels in (cpu, REFERENCE):
        _, cache, metadata = paged_batch([random_sequence(dtype, 5, 12)])
        q = kernels.rope_store(qkv.flatten(1), rotary, cache, LAYER, metadata)
        stored_k = cache[0, :, LAYER, 0, 7:12].transpose(0, 1)
        assert torch.equal(q, expected_q)
        assert torch.equal(stored_k, expected_k)


def test_centred_q_and_k_norms_match_the_reference(cpu, dtype):
    _, cache, metadata = paged_batch([random_sequence(dtype, 5, 12, head_dim=44)])
    cache = random(dtype, *cache.shape)
    expected_cache = cache.clone()
    plain = random_rotary(dtype, 44, rotary_dim=10, normed=True)
    norms = [replace(norm, is_centred=True) for norm in (plain.q_norm, plain.k_norm)]
    rotary = Rotary(plain.cos_sin, *norms)
    qkv = random(dtype, 5, 10 * 44)
    q = cpu.rope_store(qkv, rotary, cache, LAYER, metadata)
    assert_close(q, REFERENCE.rope_store(qkv, rotary, expected_cache, LAYER, metadata))
    assert_close(cache, expected_cache)


def test_rope_store_is_batch_invariant(cpu, dtype):
    qkv = random(dtype, 40, 10 * 32)
    rotary = random_rotary(dtype, 32, normed=True)

    def last_q_and_kv(num_tokens):
        sequence = random_sequence(dtype, num_tokens, seq_len=50)
        _, cache, metadata = paged_batch([sequence], page_size=16, placement="consecutive")
        q = cpu.rope_store(qkv[-num_tokens:], rotary, cache, LAYER, metadata)
        kv = cache[49 // 16, :, LAYER, :, 49 % 16]
        return torch.cat([q[-1].flatten(), kv.flatten()])

    assert_same_bits(last_q_and_kv(num_tokens=40), last_q_and_kv(num_tokens=1))


def test_no_tokens_give_no_queries(cpu, dtype):
    _, cache, metadata = paged_batch([random_sequence(dtype, 0, 5)])
    q = cpu.rope_store(random(dtype, 0, 320), random_rotary(dtype, 32), cache, LAYER, metadata)
    assert q.shape == (0, 6, 32)


def test_values_may_be_normed(cpu, dtype):
    _, cache, metadata = paged_batch([random_sequence(dtype, 5, 20, head_dim=22)])
    cache = random(dtype, *cache.shape)
    expected_cache = cache.clone()
    rotary = replace(random_rotary(dtype, 22), v_norm=random_norm(dtype, 22))
    qkv = random(dtype, 5, 3 * NUM_KV_HEADS * 22, scale=3)
    cpu.rope_store(qkv, rotary, cache, LAYER, metadata)
    REFERENCE.rope_store(qkv, rotary, expected_cache, LAYER, metadata)
    assert_close(cache, expected_cache)


def test_the_norm_across_heads_matches_the_reference(cpu, dtype):
    qkv = random(dtype, 19, 66 + 22 + 22) * torch.linspace(1, 4, 110).to(dtype)
    norms = (random_norm(dtype, 66), random_norm(dtype, 22))
    mean_squares = cpu.qk_mean_squares(qkv, 66, 22)
    assert_close(mean_squares, REFERENCE.qk_mean_squares(qkv, 66, 22))
    normed = cpu.norm_qk(qkv, mean_squares, *norms)
    assert_close(normed, REFERENCE.norm_qk(qkv, mean_squares, *norms))
    with pytest.raises(IndexError, match="width of K"):
        cpu.qk_mean_squares(qkv, 66, 45)
