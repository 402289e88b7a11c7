"""Runs the GPU check without a GPU: in Triton's interpreter, on a fake accelerator and tiny sizes.

`make gpu-check ARGS=--rehearse` runs this module.
"""

import sys
from dataclasses import replace

import torch

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.command import parse_arguments, run_as_asked
from splitflash.bench.gpu.random_model import DeltaNetShape, ModelShape
from splitflash.bench.gpu.sizes import TARGET_SHAPES, SpeedSizes, StepSizes
from tests.gpu.interpreter import interpreted_kernels
from tests.support.fake_accelerator import FakeAccelerator, forbid_host_waits

TINY_MODEL = ModelShape(
    vocab_size=70,
    hidden_size=32,
    intermediate_size=48,
    num_heads=4,
    num_kv_heads=2,
    head_dim=16,
    num_layers=1,
    num_draft_layers=1,
    draft_block_size=3,
)
TINY_HYBRID = replace(
    TINY_MODEL,
    delta_net=DeltaNetShape(num_key_heads=1, num_value_heads=2, key_dim=16, value_dim=16),
)
TINY_FAMILIES = {
    name: replace(
        shape,
        vocab_size=70,
        hidden_size=32,
        intermediate_size=48,
        num_heads=4,
        num_kv_heads=2,
        head_dim=16,
        num_global_kv_heads=1,
        num_experts=shape.num_experts and 4,
        top_k=2,
        expert_size=32,
        latent_size=48,
        delta_net=shape.delta_net and TINY_HYBRID.delta_net,
    )
    for name, shape in TARGET_SHAPES.items()
    if name not in ("Muse Glimmer", "Gemma-4-31B")  # their relatives with experts have every part
}
TINY_STEP_SIZES = StepSizes(
    num_layers=1,
    num_draft_layers=1,
    prompt_len=4,
    num_outputs=5,
    sliding_window=4,
    sliding_prompt_len=24,
    warms_up=False,
    max_padded_tokens=16,
    served_max_running=2,
    served_num_requests=2,
    served_max_tokens=4,
    long_prompt_len=150,
    num_short_prompts=2,
    num_prompts_together=4,
)
TINY_SPEED_SIZES = SpeedSizes(
    num_bandwidth_values=1 << 16,
    batch_sizes=(1,),
    num_steps=2,
    prompt_len=4,
    attention_num_layers=1,
    attention_seq_len=40,
    attention_batch_size=2,
    long_seq_len=150,
    short_seq_len=10,
    num_short_seqs=2,
    penalized_batch_size=1,
    prefill_len=20,
    transfer_len=256,
    num_replays=1,
    num_rounds=1,
)


def rehearsal_setup(kernels, dtype=torch.float32):
    return CheckSetup(
        kernels=kernels,
        open_device=FakeAccelerator,
        device="cpu",
        dtype=dtype,
        shape=TINY_MODEL,
        hybrid_shape=TINY_HYBRID,
        family_shapes=TINY_FAMILIES,
        step_sizes=TINY_STEP_SIZES,
        speed_sizes=TINY_SPEED_SIZES,
        forbid_host_waits=forbid_host_waits,
        open_setups=rehearsal_setups,
    )


def rehearsal_setups():
    kernels = interpreted_kernels()
    torch.set_num_threads(1)  # the tensors are tiny
    # The interpreter cannot multiply bfloat16.
    return [rehearsal_setup(kernels, dtype) for dtype in (torch.float32, torch.float16)]


def main():
    arguments = parse_arguments()
    print("A rehearsal in Triton's interpreter. Its times say nothing about a GPU.", flush=True)
    return run_as_asked(arguments, rehearsal_setups, is_rehearsal=True)


if __name__ == "__main__":
    sys.exit(main())
