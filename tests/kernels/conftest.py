import pytest
import torch

from splitflash.kernels.cpu import CpuKernels, levels


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(params=levels())
def cpu(request):
    """Give the native back end, at each instruction-set level that this processor runs."""
    return CpuKernels(threads=2, level=request.param)


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)
