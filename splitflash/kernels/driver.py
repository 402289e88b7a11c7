"""Explains why torch sees no GPU, which is most often a driver older than torch's CUDA."""

import ctypes
import re
from pathlib import Path

import torch

# A driver runs every release of CUDA up to its own major version. These were the first for each.
_FIRST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")


def explain_missing_gpu() -> str:
    """Return the likely cause and the ways out, as sentences."""
    if not torch.version.cuda:
        return "This torch is built without CUDA. Install torch for CUDA, or use --device cpu."
    if problem := outdated_driver():
        return problem
    if _driver_cuda_version() is None:
        return (
            "NVIDIA's driver, libcuda.so.1, is not found. Install it, give a container the GPUs "
            "(`docker run --gpus all`), or use --device cpu."
        )
    return "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."


def outdated_driver() -> str | None:
    """Return the problem and the ways out if the driver is too old. This does not start CUDA."""
    supported = _driver_cuda_version()
    if not torch.version.cuda or supported is None:
        return None
    major, minor = supported
    needed_major = int(torch.version.cuda.partition(".")[0])
    if major >= needed_major:
        return None
    upgrade = "Upgrade the driver"
    if needed_major in _FIRST_DRIVER_FOR_CUDA:
        upgrade += f" to {_FIRST_DRIVER_FOR_CUDA[needed_major]} or later"
    return (
        f"{_driver_name()} is too old: it runs CUDA {major}.{minor}, and this torch is built for "
        f"CUDA {torch.version.cuda}. {upgrade}, install torch for CUDA {major}, or use "
        "--device cpu."
    )


def _driver_cuda_version() -> tuple[int, int] | None:
    """Return the latest CUDA that the driver knows, or None if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()  # 12080 stands for 12.8
    if library.cuDriverGetVersion(ctypes.pointer(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _driver_name() -> str:
    try:
        number = re.search(r"\b\d{3,}(\.\d+)+", _DRIVER_VERSION_FILE.read_text())
    except OSError:  # some containers hide the file
        number = None
    return f"NVIDIA's driver {number[0]}" if number else "NVIDIA's driver"
