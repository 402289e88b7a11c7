"""Runs the GPU check without a GPU: in Triton's interpreter, on a fake accelerator and tiny sizes.

`make gpu-check ARGS=--rehearse` runs this module.
"""

import sys
from dataclasses import replace

import torch

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.checks import parse_arguments, run_checks
from splitflash.bench.gpu.random_model import DeltaNetShape, ModelShape
from splitflash.bench.gpu.sizes import FAMILY_SHAPES, SpeedSizes, StepSizes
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
        num_experts=4,
        top_k=2,
        expert_size=32,
        latent_size=48,
    )
    for name, shape in FAMILY_SHAPES.items()
    if shape.num_experts  # the two dense models have no part that the others lack
}
TINY_STEP_SIZES = StepSizes(
    num_layers=1,
    num_draft_layers=1,
    prompt_len=4,
    num_outputs=5,
    sliding_window=4,
    sliding_prompt_len=24,
    warms_up=False,
    served_max_running=2,
    served_num_requests=2,
    served_max_tokens=4,
)
TINY_SPEED_SIZES = SpeedSizes(
    num_bandwidth_values=1 << 16,
    batch_sizes=(1,),
    num_steps=2,
    prompt_len=4,
    attention_num_layers=1,
    attention_seq_len=40,
    attention_batch_size=2,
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
    )


def main():
    arguments = parse_arguments()
    kernels = interpreted_kernels()
    print("A rehearsal in Triton's interpreter. Its times say nothing about a GPU.")
    # The interpreter cannot multiply bfloat16.
    setups = [rehearsal_setup(kernels, dtype) for dtype in (torch.float32, torch.float16)]
    return run_checks(setups, arguments.only)


if __name__ == "__main__":
    sys.exit(main())
