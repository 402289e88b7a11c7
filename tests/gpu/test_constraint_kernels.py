"""The Triton kernels for constraints and logprobs keep all their values in registers."""

import os

import pytest
import torch

pytest.importorskip("triton")

from splitflash.bench.gpu.constraint_ops import constrained_logits, defined_logprobs
from splitflash.kernels.triton import TritonKernels
from tests.gpu.compiler import GPUS, CompileOnLaunch, spilled_bytes

pytestmark = [
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it does not compile"),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

# These are GPT-2's, which no vector's width divides, Qwen3's and Gemma 4's.
VOCAB_SIZES = [50_257, 151_936, 262_144]
CASES = [
    pytest.param(gpu, size, marks=() if (gpu, size) == (90, 151_936) else pytest.mark.slow)
    for gpu in GPUS
    for size in VOCAB_SIZES
]


@pytest.mark.parametrize(("capability", "vocab_size"), CASES)
def test_neither_kernel_spills(capability, vocab_size, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = TritonKernels(GPUS[capability])
    with torch.device("meta"), CompileOnLaunch(capability) as compiler:
        list(constrained_logits(kernels, vocab_size))
        list(defined_logprobs(kernels, vocab_size))
    spills = sorted((variant.name, spilled_bytes(variant)) for variant in compiler.take_variants())
    assert spills == [("constrain_logits", 0), ("logprobs_of_rows", 0)]
