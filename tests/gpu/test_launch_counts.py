"""Counts what the host launches for a prompt, with the Triton back end on meta tensors."""

from dataclasses import replace
from itertools import repeat

import pytest
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from splitflash.bench.gpu.sizes import QWEN3_8B
from splitflash.engine.plan import DraftLength
from splitflash.engine.request import Request
from splitflash.engine.scheduler import Scheduler
from splitflash.kernels.triton.launching import launch
from splitflash.messages import Job
from tests.gpu.compiler import MetaDevice
from tests.gpu.test_compiling import meta_setup


class CapturingDevice(MetaDevice):
    def capture(self, steps):
        """As on a GPU, a replay runs none of the step's Python."""
        return [repeat(step()).__next__ for step in steps]


class CountKernels(TorchFunctionMode):
    """Counts the launches of our kernels, and runs none."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not launch:
            return func(*args, **kwargs or {})
        self.count += 1
        return None


class CountTorchOps(TorchDispatchMode):
    """Counts torch's ops, but for those that only allocate or take a view."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.name())
        return func(*args, **kwargs or {})


def count_launches(prompt_len, *, has_graphs):
    """Return the launches of one step, in which one prompt runs on Qwen3-8B with DFlash."""
    setup = meta_setup(90, "bfloat16", "Qwen3-8B")
    setup = replace(setup, shape=QWEN3_8B, open_device=CapturingDevice)
    spec = setup.engine_spec(
        num_cache_tokens=4096, max_model_len=2048, max_running=16, max_batch_tokens=2048
    )
    runner = setup.load_weights(spec).build(spec, warm=False)
    scheduler = Scheduler(spec.limits, spec.cache)
    scheduler.add_request(Request(Job("only", [1] * prompt_len, max_tokens=1)))
    plan = scheduler.plan(lambda _: DraftLength(0)).plan
    if has_graphs:
        with CountKernels():
            runner.capture_graphs([], [plan.pass_shape])
    with CountKernels() as kernels, CountTorchOps() as torch_ops:
        runner.run(plan)
    return kernels.count + torch_ops.count


def test_a_short_prompt_takes_dozens_of_launches_and_not_hundreds():
    assert count_launches(128, has_graphs=True) <= 40
    assert count_launches(128, has_graphs=False) > 350
