"""What `--quantization` costs in accuracy and in loading time, and what it saves in bytes.

Run from the project's root: python -m benchmarks.quantized MODEL TEXT_FILE [NUM_CHUNKS]

The text is scored as `llama-perplexity --kl-divergence` scores it, so that the figures compare:
in chunks of 512 tokens, of which only the second half counts.
"""

import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from splitflash.bench.workload import Workload
from splitflash.kernels.quantized import WeightFormat
from splitflash.kernels.select import select_kernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model

CHUNK_TOKENS = 512
SCORED = slice(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)


def score(spec, chunks, dtype, quantization):
    """Return the logprobs of the scored positions, the seconds to load, and the weights' bytes."""
    kernels = select_kernels("cpu", "cpu", dtype, threads=2)
    started = time.perf_counter()
    workload = Workload(spec, kernels, dtype, quantization, CHUNK_TOKENS, page_size=32)
    seconds = time.perf_counter() - started
    logprobs = torch.cat([workload.logits(chunk)[SCORED].log_softmax(dim=1) for chunk in chunks])
    products = [op for op in workload.ops(1, 0) if op.name not in ("rope_store", "attention")]
    return logprobs, seconds, sum(op.num_bytes for op in products[:-1])  # the last is their sum


@torch.inference_mode()
def main(model, text_file, num_chunks=16):
    spec = describe_model(Checkpoint.find(model, None))
    token_ids = AutoTokenizer.from_pretrained(model).encode(Path(text_file).read_text())
    chunks = torch.tensor(token_ids[: int(num_chunks) * CHUNK_TOKENS]).view(-1, CHUNK_TOKENS)
    # The checkpoint's bfloat16 weights with float32 activations are the truth, as for the peer.
    truth, _, _ = score(spec, chunks, torch.float32, None)
    for quantization in (None, WeightFormat.INT8, WeightFormat.INT4):
        logprobs, seconds, num_bytes = score(spec, chunks, torch.bfloat16, quantization)
        divergences = (truth.exp() * (truth - logprobs)).sum(dim=1)
        error = divergences.std() / len(divergences) ** 0.5
        print(
            f"{quantization.name.lower() if quantization else 'bfloat16'}: mean KL divergence "
            f"{divergences.mean():.5f} ± {error:.5f}, {num_bytes / 1e6:.1f} MB, "
            f"loaded in {seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
