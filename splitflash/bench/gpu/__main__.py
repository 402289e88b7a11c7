"""Runs the checks in order, and goes on after one fails. The exit status is 1 if any did."""

import argparse
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import torch

from splitflash.bench.gpu import ops, serving, speed
from splitflash.bench.gpu.replayer import Replayer
from splitflash.bench.gpu.stand import QWEN3_8B, TINY, CheckError, SkippedError, Stand
from splitflash.bench.gpu.steps import Steps
from splitflash.engine.runner.device import CudaDevice
from splitflash.errors import SetupError

Check = Callable[[], str | Iterable[str]]
_PARTS = ("kernels", "steps", "speed", "serving")
_COMPARISONS = (
    "graphs_against_eager",
    "fast_paths_against_plain",
    "overlap_on_against_off",
    "as_served",
)


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description="Checks the GPU path.")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, on tiny shapes")
    parser.add_argument("--only", action="append", choices=_PARTS, help="repeatable")
    flags, started = parser.parse_args(), time.monotonic()
    try:
        stands = _stands(flags.rehearse)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    failures = sum(
        not _passes(f"{name}, {str(stand.dtype).removeprefix('torch.')}", check)
        for part in flags.only or _PARTS
        for stand in (stands[:1] if part in ("speed", "serving") else stands)
        for name, check in _checks(part, stand)
    )
    verdict = f"{failures} failed" if failures else "None failed"
    print(f"{verdict} in {time.monotonic() - started:.0f} s.")
    return int(failures > 0)


def _stands(rehearse: bool) -> list[Stand]:
    if not rehearse and not torch.cuda.is_available():
        raise SetupError("torch sees no GPU. Without one, run `make gpu-check ARGS=--rehearse`.")
    if not find_spec("triton"):
        raise SetupError("triton is not installed")
    os.environ["TRITON_INTERPRET"] = str(int(rehearse))  # read as the kernels are imported
    from splitflash.kernels.triton import Gpu, TritonKernels

    if not rehearse:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        return [Stand(TritonKernels(), CudaDevice, "cuda", torch.bfloat16, QWEN3_8B)]
    print("A rehearsal in Triton's interpreter. Its times say nothing about a GPU.")
    np.seterr(all="ignore")  # it also computes the lanes and rows that nothing reads
    kernels = TritonKernels(Gpu(multiprocessors=4, shared_bytes=227 << 10))
    return [Stand(kernels, Replayer, "cpu", kind, TINY) for kind in (torch.float32, torch.float16)]


def _checks(part: str, stand: Stand) -> Iterator[tuple[str, Check]]:
    if part == "kernels":
        for case in ops.CASES:
            yield case.__name__, partial(ops.check_op, stand, case)
    elif part == "steps":
        steps = cache(partial(Steps, stand))
        for name in _COMPARISONS:
            yield name, partial(lambda name: getattr(steps(), name)(), name)
    elif part == "speed":
        yield "step_times", partial(speed.step_times, stand)
        yield "attention_times", partial(speed.attention_times, stand)
    else:
        yield "1P1D", partial(serving.disaggregated_against_aggregated, stand)


def _passes(name: str, check: Check) -> bool:
    name = name.replace("_", " ")
    gc.collect()
    torch.cuda.empty_cache()
    try:
        lines = check()
        for line in [lines] if isinstance(lines, str) else lines:
            print(f"ok    {name}: {line}", flush=True)
    except SkippedError as lack:
        print(f"skip  {name}: {lack}", flush=True)
    except Exception as error:
        reason = error if isinstance(error, CheckError) else traceback.format_exc()
        print(f"FAIL  {name}: {reason}", flush=True)
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
