"""Counts the memory that a loaded model's weights take."""

import dataclasses

import torch

from splitflash.kernels.interface import Rotary


def weight_bytes(rig):
    tensors = _find_tensors(rig.decode.engine.runner.model)
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _find_tensors(value):
    """Yield the tensors that a model holds, except for RoPE's tables, which are not weights."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    if isinstance(value, Rotary):
        children = [value.q_norm, value.k_norm]
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif type(value).__module__.startswith("splitflash.models") and hasattr(value, "__dict__"):
        children = vars(value).values()
    elif isinstance(value, list | tuple):
        children = value
    else:
        children = []
    for child in children:
        yield from _find_tensors(child)
