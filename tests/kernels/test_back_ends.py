"""Every back end has every op, and the Triton back end says which of them are plain torch."""

import inspect
import logging

import pytest
import torch

from splitflash.assembly.worker import WorkerBuilder
from splitflash.config.load import load_config
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.interface import Kernels, MoEGate
from splitflash.kernels.reference import ReferenceKernels
from tests.kernels.cases import REFERENCE, assert_same_bits

OP_NAMES = {
    name for name, _ in inspect.getmembers(Kernels, inspect.isfunction) if not name.startswith("_")
}


@pytest.fixture
def triton():
    """Give the package of the Triton back end. These tests launch no kernel."""
    pytest.importorskip("triton")
    import splitflash.kernels.triton

    return splitflash.kernels.triton


def start(triton):
    return triton.TritonKernels(triton.Gpu(multiprocessors=4, shared_bytes=227 << 10))


def assert_implements_every_op(back_end):
    assert "attention" in OP_NAMES
    for name in OP_NAMES:
        actual = inspect.signature(getattr(back_end, name))
        assert actual == inspect.signature(getattr(Kernels, name)), name


@pytest.mark.parametrize("back_end", [ReferenceKernels, CpuKernels])
def test_a_back_end_has_every_op_with_the_interfaces_signature(back_end):
    assert_implements_every_op(back_end)


def test_every_triton_op_is_either_its_own_or_listed_as_plain_torch(triton):
    assert_implements_every_op(triton.TritonKernels)
    modules = {name: getattr(triton.TritonKernels, name).__module__ for name in OP_NAMES}
    inherited = {name for name in OP_NAMES if not modules[name].startswith(triton.__name__)}
    in_plain_torch = {name for name in OP_NAMES if modules[name] == triton.torch_ops.__name__}
    assert not inherited
    assert in_plain_torch == set(triton.torch_ops.TORCH_OPS)


def test_the_triton_back_end_logs_its_plain_torch_ops_at_start_up(triton, caplog):
    with caplog.at_level(logging.INFO, logger=triton.__name__):
        start(triton)
    (message,) = [message for message in caplog.messages if "plain torch" in message]
    _, _, listed = message.partition("plain torch: ")
    assert listed.split(", ") == list(triton.torch_ops.TORCH_OPS)


@pytest.mark.parametrize(
    ("capability", "settings", "expected"),
    [(89, {}, True), (86, {}, False), (90, {"kernels.fp8_activations": False}, False)],
)
def test_fp8_arithmetic_needs_sm89_and_its_setting(
    triton, monkeypatch, capability, settings, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(triton.Gpu, "current", lambda: triton.Gpu(4, 99 << 10, capability))
    builder = WorkerBuilder("decode-0", "decode", load_config(flags={"model": "m"} | settings))
    assert builder.choose_kernels("cuda", "bfloat16").fp8_activations == expected


def test_routing_in_groups_warns_once_that_it_is_plain_torch(triton, caplog):
    kernels = start(triton)
    logits = torch.randn(3, 12)
    gate = MoEGate(
        top_k=2, normalized=True, bias=torch.zeros(12), num_groups=3, num_groups_chosen=2
    )
    caplog.clear()
    for _ in range(2):
        assert_same_bits(kernels.route(logits, gate).ids, REFERENCE.route(logits, gate).ids)
    (message,) = caplog.messages
    assert "`route` runs in plain torch" in message
