"""Runs the checks on this machine's GPU. The exit status is 1 if any fails, and 2 if none ran."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

import splitflash
from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.checks import parse_arguments, run_checks
from splitflash.bench.gpu.sizes import QWEN3_8B
from splitflash.engine.runner.device import CudaDevice
from splitflash.errors import SetupError


def main() -> int:
    arguments = parse_arguments()
    try:
        if not arguments.rehearse and not torch.cuda.is_available():
            raise SetupError(
                "torch sees no GPU. Without one, run `make gpu-check ARGS=--rehearse`."
            )
        if not find_spec("triton"):
            raise SetupError("triton is not installed")
        if arguments.rehearse:
            return _rehearse()
        setup = _gpu_setup()
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return run_checks([setup], arguments.only)


def _gpu_setup() -> CheckSetup:
    os.environ["TRITON_INTERPRET"] = "0"  # triton reads this as it is imported
    from splitflash.kernels.triton import TritonKernels

    return CheckSetup(
        kernels=TritonKernels(),
        open_device=CudaDevice,
        device="cuda",
        dtype=torch.bfloat16,
        shape=QWEN3_8B,
    )


def _rehearse() -> int:
    """Run the rehearsal, which is part of the tests and so exists only in a clone."""
    root = Path(splitflash.__file__).parents[1]
    if not (root / "tests" / "gpu" / "rehearse.py").exists():
        raise SetupError(
            "the rehearsal is not part of an install. In a clone of the repository, run "
            "`make gpu-check ARGS=--rehearse`."
        )
    return subprocess.call([sys.executable, "-m", "tests.gpu.rehearse", *sys.argv[1:]], cwd=root)


if __name__ == "__main__":
    sys.exit(main())
