import pytest
import torch

from splitflash.kernels.cpu import CpuKernels, levels


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=levels())
def cpu(request):
    return CpuKernels(2, request.param)


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)
