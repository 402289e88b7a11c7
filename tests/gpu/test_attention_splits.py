"""Triton's attention divides its work by the contexts' lengths, and prefetches K and V."""

import itertools
import json
import os
import re

import pytest
import torch

pytest.importorskip("triton")

from splitflash.bench.gpu.ops import scattered_batch
from splitflash.bench.gpu.sizes import FAMILY_SHAPES
from splitflash.kernels.interface import AttentionOptions
from splitflash.kernels.triton import TritonKernels
from tests.gpu.compiler import GPUS, CompileOnLaunch, spilled_bytes
from tests.gpu.test_interpreted import run_python

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it does not compile"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

LONG = 32 << 10


def keys_walked(sequences):
    """Return how many keys each program walks. The result is also compared with the reference."""
    process = run_python("-m", "tests.gpu.interpreted_walks", json.dumps([sequences]))
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("batch_size", "query_len", "short_len"),
    [
        (16, 16, 200),
        pytest.param(16, 1, 2000, marks=pytest.mark.slow),
        pytest.param(64, 16, 500, marks=pytest.mark.slow),
        pytest.param(256, 1, 200, marks=pytest.mark.slow),
    ],
)
def test_no_program_walks_more_than_an_eighth_of_one_long_context(batch_size, query_len, short_len):
    sequences = [(query_len, short_len)] * (batch_size - 1)
    sequences.insert(batch_size // 2, (query_len, LONG))
    walks = keys_walked(sequences)
    assert max(walks) <= LONG // 8
    # Nothing is walked twice, but for the rounding to tiles of 64 keys.
    assert 0 <= sum(walks) - sum(seq_len for _, seq_len in sequences) < 64 * batch_size


@pytest.mark.slow
def test_a_long_context_is_split_beside_a_prompt():
    assert max(keys_walked([(1, LONG), (1, 70), (300, 300)])) <= LONG // 8


@pytest.mark.slow
def test_a_large_batch_of_equal_contexts_is_not_split():
    assert keys_walked([(1, 128)] * 70) == [128] * 70


@pytest.mark.slow
def test_the_results_have_room_when_every_context_is_rounded_up():
    """Of 32 shares, each of these is worth just over one and a half."""
    assert keys_walked([(1, 128)] * 21) == [64] * 42


def compile_attention(capability, dtype, query_len, *, num_heads, num_kv_heads, head_dim, sinks):
    """Return the variants that one call launches, by name."""
    metadata = scattered_batch([(query_len, 4096)], page_size=32, device="meta")
    with torch.device("meta"):
        q = torch.empty(query_len, num_heads, head_dim, dtype=dtype)
        cache = torch.empty(128, num_kv_heads, 2, 2, 32, head_dim, dtype=dtype)
        options = AttentionOptions(sinks=torch.empty(num_heads) if sinks else None)
    with CompileOnLaunch(capability) as compiler:
        TritonKernels(GPUS[capability]).attention(q, cache, 0, metadata, options)
    return {variant.name: variant for variant in compiler.launched}


def prefetches_k_and_v(variant):
    """Tell whether the loop over keys always leaves the copies of a later tile in flight.

    A wait names how many of the latest groups of copies may go on. Each turn of the loop starts
    three: its pages, K and V. The one wait that leaves none going comes after the loop.
    """
    code = variant.asm["ttgir"]
    loop = code[code.index("scf.for") :]
    in_loop = [int(count) for count in re.findall(r"async_wait .*\{num = (\d+)", loop)[:-1]]
    num_buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f", code)
    has_spare_buffers = len(num_buffers) == 2 and min(map(int, num_buffers)) >= 2
    return has_spare_buffers and min(in_loop, default=0) >= 2


def assert_fit_without_spills(variants, capability):
    for name, variant in variants.items():
        assert spilled_bytes(variant) == 0, name
        assert variant.metadata.shared <= GPUS[capability].shared_bytes, name


def tilings():
    dtypes = (torch.bfloat16, torch.float32)
    for case in itertools.product(GPUS, dtypes, (64, 128, 256, 512), (1, 8, 1024)):
        is_quick = case == (90, torch.bfloat16, 128, 1024)
        yield pytest.param(*case, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("capability", "dtype", "head_dim", "query_len"), list(tilings()), ids=str)
def test_every_tiling_fits_without_spills_and_prefetches(capability, dtype, head_dim, query_len):
    heads = {"num_heads": 32, "num_kv_heads": 8, "head_dim": head_dim, "sinks": head_dim == 64}
    variants = compile_attention(capability, dtype, query_len, **heads)
    assert_fit_without_spills(variants, capability)
    has_room = (dtype, head_dim) != (torch.float32, 512)
    assert prefetches_k_and_v(variants["paged_attention"]) == has_room


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("model", FAMILY_SHAPES)
def test_the_published_sizes_fit_without_spills_and_prefetch(model, capability):
    specs = {layer.mixer for layer in FAMILY_SHAPES[model].architecture.layers}
    for spec, query_len in itertools.product(specs, (1, 4, 16, 2048)):
        variants = compile_attention(
            capability,
            torch.bfloat16,
            query_len,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            sinks=spec.sinks_name is not None,
        )
        assert_fit_without_spills(variants, capability)
        assert prefetches_k_and_v(variants["paged_attention"])
