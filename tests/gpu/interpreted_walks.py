"""Counts the keys that each program of the real attention kernel walks, in Triton's interpreter.

test_attention_splits.py runs this as `python -m tests.gpu.interpreted_walks BATCHES_JSON`. A batch
is a list of `(query_len, seq_len)`. For each batch, it prints a list of its programs' counts.
"""

import json
import sys
from collections import Counter

import torch

from tests.gpu.interpreter import interpreted_kernels

PAGE_SIZE = 32
HEAD_DIM = 16
GROUP_SIZE = 4


def main(batches):
    interpreted_kernels()
    torch.set_num_threads(1)
    # These import triton, so they wait until its mode is chosen.
    from triton.runtime.interpreter import interpreter_builder

    from splitflash.bench.gpu.ops import scattered_batch
    from splitflash.kernels.interface import AttentionOptions
    from splitflash.kernels.reference import ReferenceKernels
    from splitflash.kernels.triton import Gpu, TritonKernels

    keys_by_program = Counter()
    create_dot = interpreter_builder.create_dot

    def counting_dot(left, right, *args):
        if len(right.data) == HEAD_DIM:  # it is K, as [dim, key]
            keys_by_program[interpreter_builder.grid_idx] += right.data.shape[1]
        return create_dot(left, right, *args)

    interpreter_builder.create_dot = counting_dot
    # One KV head has this share of an H100 when a model has eight.
    kernels = TritonKernels(Gpu(132 // 8, 227 << 10))
    for sequences in batches:
        metadata = scattered_batch(sequences, PAGE_SIZE, "cpu")
        num_pages = 64  # sequences share them, since they only read
        metadata.block_table.remainder_(num_pages)
        cache = torch.randn(num_pages, 1, 1, 2, PAGE_SIZE, HEAD_DIM)
        q = 3 * torch.randn(len(metadata.positions), GROUP_SIZE, HEAD_DIM)
        arguments = (q, cache, 0, metadata, AttentionOptions(sinks=torch.randn(GROUP_SIZE) + 8))
        keys_by_program.clear()
        actual = kernels.attention(*arguments)
        expected = ReferenceKernels().attention(*arguments)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        print(list(keys_by_program.values()))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
