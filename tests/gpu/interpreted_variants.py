"""Compares the logits of the interpreted Triton kernels with transformers', for tiny checkpoints.

test_interpreted.py runs this as `python -m tests.gpu.interpreted_variants FOLDER`.
"""

import sys
from pathlib import Path

import torch

from tests.gpu.interpreter import interpreted_kernels

SETTINGS = {"prefill.replicas": 0, "kv_cache.max_tokens": 512, "scheduler.prefill_chunk": 24}


def main(folder):
    kernels = interpreted_kernels()
    torch.set_num_threads(1)
    # These import transformers, which may import triton. So they wait until its mode is chosen.
    from tests.support import model_variants, oracles
    from tests.support.rig import Rig, random_prompt
    from tests.support.spies import logits_of

    prompt = random_prompt(model_variants.WINDOW + 3)  # its second chunk is past the window's edge
    for variant in model_variants.VARIANTS:
        print(variant, flush=True)  # so that a failure's output names it
        oracle = model_variants.save(folder / variant, variant)
        rig = Rig(SETTINGS | {"model": str(folder / variant)}, kernels=kernels)
        oracles.assert_logits_close(logits_of(rig, prompt), oracles.logits(oracle, prompt))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
