"""Times the native kernels at the shapes of SmolLM2-135M. Takes the number of threads."""

import sys
import timeit
from functools import partial

import torch

from splitflash.kernels.base import Batch, Norm, Rotary
from splitflash.kernels.cpu import CpuKernels

HIDDEN, MLP, LAYERS, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 576, 1536, 30, 9, 3, 64, 49152
PAGE_SIZE, MAX_LENGTH = 16, 4096


def random(*shape):
    return (torch.randn(shape) * 0.02).bfloat16()


def best_ms(run, budget_s=1.5):
    repeats = max(4, int(budget_s / timeit.timeit(run, number=1)))
    return 1e3 * min(timeit.repeat(run, number=1, repeat=repeats))


class Model:
    def __init__(self, kernels):
        self.kernels = kernels
        self.layers = [
            (
                kernels.pack(random((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN)),
                kernels.pack(random(HIDDEN, HEADS * HEAD_DIM)),
                kernels.pack(random(2 * MLP, HIDDEN), gated=True),
                kernels.pack(random(HIDDEN, MLP)),
            )
            for _ in range(LAYERS)
        ]
        self.head = kernels.pack(random(VOCAB, HIDDEN))
        self.norm = Norm(torch.ones(HIDDEN).bfloat16(), 1e-5)
        self.rotary = Rotary(torch.rand(MAX_LENGTH, HEAD_DIM), None, None)
        self.cache = random(MAX_LENGTH // PAGE_SIZE, KV_HEADS, LAYERS, 2, PAGE_SIZE, HEAD_DIM)
        self.table = torch.randperm(len(self.cache))[None]

    def batch(self, rows, length):
        positions, zero = torch.arange(length - rows, length), torch.tensor([0])
        stored = self.table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        starts, lengths = torch.tensor([0, rows]), torch.tensor([length])
        return Batch(starts, lengths, zero, zero, self.table, positions, stored, rows)

    def step(self, batch, head_rows):
        k, norm, cache = self.kernels, self.norm, self.cache
        x = k.embed(batch.positions, self.head)
        for layer, (qkv, out, gate_up, down) in enumerate(self.layers):
            q = k.rope_store(k.linear(x, qkv, norm), self.rotary, cache, layer, batch)
            x = k.linear(k.attention(q, cache, layer, batch, True, None), out, residual=x)
            x = k.linear(k.linear(x, gate_up, norm), down, residual=x)
        return k.logits(k.norm(x[-head_rows:], norm), self.head)

    def attend(self, q, batch):
        for layer in range(LAYERS):
            self.kernels.attention(q, self.cache, layer, batch, True, None)


def measure_steps(model):
    for rows in (1, 2, 3, 4, 8, 16, 64, 128, 512):
        step = partial(model.step, model.batch(rows, max(rows, 128)), 1 if rows == 512 else rows)
        print(f"step of {rows} rows: {best_ms(step):.2f} ms")


def measure_attention(model):
    for rows, length in ((1, 1024), (4, 1024), (1, 4096), (8, 4096), (512, 4096)):
        attend = partial(model.attend, random(rows, HEADS, HEAD_DIM), model.batch(rows, length))
        print(f"attention of {rows} rows over {length} keys: {best_ms(attend):.2f} ms")


def measure_sampling(kernels):
    scores, seed = 3 * torch.randn(1, VOCAB), torch.tensor([1 << 60])
    for noisy in (False, True):
        draw = partial(kernels.draw, scores, seed, seed, torch.tensor([noisy]))
        print(f"draw, {noisy=}: {1e3 * best_ms(draw, 0.2):.0f} us")

    def truncate(top_k, top_p):
        kernels.truncate(scores.clone(), top_k, top_p)

    for top_k, top_p in ((50, 1.0), (0, 0.9), (50, 0.9)):
        run = partial(truncate, torch.tensor([top_k]), torch.tensor([top_p]))
        print(f"copy and truncate, {top_k=}, {top_p=}: {1e3 * best_ms(run, 0.2):.0f} us")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kernels = CpuKernels(int(sys.argv[1]) if sys.argv[1:] else 2)
    print(f"level {kernels.level}")
    model = Model(kernels)
    measure_steps(model)
    measure_attention(model)
    measure_sampling(kernels)
