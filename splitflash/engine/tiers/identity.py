"""Sums up all that shapes a page's bits, besides its tokens and its request's `cache_salt`."""

import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

import torch

from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization.parse import find_raw_config

_PACKAGE = Path(__file__).parents[2]


def pool_identities(runner: ModelRunner) -> dict[str, bytes]:
    """Return a hash for each pool of this rank. Equal hashes and tokens mean equal pages.

    Nothing here depends on the role or on the pools' sizes, so prefill and decode share entries.
    """
    spec = runner.spec
    models = runner.loaded_models
    facts: list[object] = [
        describe_arithmetic(runner),
        models.tp_group.rank,
        spec.dtype,
        spec.quantization,
        models.target_fingerprint,
        spec.model.architecture,
        _configs(spec.model.checkpoint),
    ]
    if drafter := spec.drafter:
        facts += [
            drafter.methods[0],
            models.draft_fingerprint,
            drafter.architecture,
            drafter.context_maths,
            _configs(drafter.checkpoint),
        ]
    return {
        pool.name: hashlib.sha256(repr([facts, pool.groups, pool.page_size]).encode()).digest()
        for pool in spec.cache.pools
    }


def describe_arithmetic(runner: ModelRunner) -> str:
    """Say what makes two workers with one model round differently: code, processor and sharding."""
    kernels = runner.kernels
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    if runner.spec.device == "cuda":
        processor = torch.cuda.get_device_name()
    facts = {
        "splitflash": _installed_version("splitflash"),
        "code": _CODE_FINGERPRINT,
        "torch": torch.__version__,
        "triton": _installed_version("triton") if kernels.name == "triton" else None,
        "processor": processor,
        "kernels": getattr(kernels, "level", kernels.name),
        "int8_activations": kernels.int8_activations,
        "fp8_activations": getattr(kernels, "fp8_activations", False),
        "tensor_parallel": runner.spec.world_size,
    }
    return ", ".join(f"{name}={value}" for name, value in facts.items() if value)


def _configs(checkpoint: Checkpoint) -> list[object]:
    """Return the config files whole, since a family may read keys that no `Architecture` shows."""
    checkpoint = checkpoint.on_this_host()
    return [checkpoint.json("config.json"), find_raw_config(checkpoint)]


@functools.cache
def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # it runs from a copy of its sources
        return "unknown"


def _fingerprint_code(package: Path) -> str:
    """Hash the sources and the native kernels, which may change while the version stays."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".so") and path.is_file():
            digest.update(bytes(path.relative_to(package)))
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


# This is taken at import. By the time the weights have loaded, the files may be a newer release's.
_CODE_FINGERPRINT = _fingerprint_code(_PACKAGE)
