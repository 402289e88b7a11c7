from dataclasses import replace

import pytest
import torch

from splitflash.kernels.base import Rotary
from tests.kernels.cases import (
    LAYER,
    REFERENCE,
    assert_close,
    assert_same_bits,
    lay_out,
    random,
    random_norm,
    sequence,
)


def rotary_for(dtype, head_dim, normed):
    angles = torch.rand(100, head_dim // 2) * 7
    norms = [random_norm(dtype, head_dim) if normed else None for _ in "qk"]
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)


@pytest.mark.parametrize(
    ("head_dim", "rotated"), [(8, 8), (22, 22), (64, 64), (256, 256), (44, 22)]
)
@pytest.mark.parametrize("heads", [0, 6])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_store_matches_the_reference(cpu, dtype, head_dim, rotated, heads, normed):
    sequences = [sequence(dtype, *shape, head_dim=head_dim) for shape in ((40, 90), (1, 1))]
    _, cache, batch = lay_out(sequences, page_size=24)
    cache, rotary = random(dtype, *cache.shape), rotary_for(dtype, head_dim, normed)
    rotary = replace(rotary, table=rotary.table[:, :rotated].contiguous())
    expected_cache = cache.clone()
    width = (heads + 4) * head_dim
    qkv = random(dtype, 41, width + 9)[:, 5 : 5 + width]
    q = cpu.rope_store(qkv, rotary, cache, LAYER, batch)
    assert_close(q, REFERENCE.rope_store(qkv, rotary, expected_cache, LAYER, batch))
    assert_close(cache, expected_cache)
    assert_same_bits(cache[:, :, :, 1], expected_cache[:, :, :, 1])


def test_a_token_is_rotated_alike_in_any_batch(cpu, dtype):
    qkv, rotary = random(dtype, 40, 10 * 32), rotary_for(dtype, 32, normed=True)
    results = []
    for tokens in (40, 1):
        _, cache, batch = lay_out([sequence(dtype, tokens, 50)], placement="arena")
        q = cpu.rope_store(qkv[-tokens:], rotary, cache, LAYER, batch)
        results.append(
            torch.cat([q[-1].flatten(), cache[49 // 16, :, LAYER, :, 49 % 16].flatten()])
        )
    assert_same_bits(*results)


def test_no_tokens(cpu, dtype):
    _, cache, batch = lay_out([sequence(dtype, 0, 5)])
    q = cpu.rope_store(random(dtype, 0, 320), rotary_for(dtype, 32, False), cache, LAYER, batch)
    assert q.shape == (0, 6, 32)
