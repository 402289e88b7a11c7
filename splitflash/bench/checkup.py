"""Tries each thing that serving needs. A finding that is not `ok` ends with its fix."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Literal

from splitflash.config.schema import Config
from splitflash.errors import SetupError

Finding = tuple[Literal["ok", "warn", "fail"], str]

_PROBE = {"target": (257, 92160)}  # pages, and 32-bit words in each: SmolLM2's, at 16 tokens
_SLOW_GIB_PER_S = 1.0


def check_up(config: Config) -> Iterator[tuple[str, Finding]]:
    """Each check imports for itself, so that a broken package fails only its own."""
    yield "CPU", _attempt(_cpu, "Reinstall torch and splitflash.")
    yield "GPU", _attempt(lambda: _gpu(config), "Reinstall torch.")
    yield "Model", _attempt(lambda: _model(config), "Reinstall transformers.")
    yield "NIXL", (nixl := _attempt(_nixl, "Run `pip install nixl`, or use --topology aggregated."))
    with ExitStack() as stack:
        yield "Ray", (ray := _attempt(lambda: _ray(config, stack), "Reinstall ray."))
        if "fail" not in (nixl[0], ray[0]):
            yield "Rate", _attempt(_rate, "Use --topology aggregated.")


def _attempt(check: Callable[[], Finding], fix: str) -> Finding:
    try:
        return check()
    except SetupError as error:  # these carry their own fix
        return "fail", str(error)
    except Exception as error:
        return "fail", f"{type(error).__name__}: {error}. {fix}"


def _cpu() -> Finding:
    import torch

    from splitflash.kernels.select import select_kernels

    kernels = select_kernels("auto", "cpu", torch.bfloat16, threads=1)
    if level := getattr(kernels, "level", None):
        return "ok", f"native kernels, for {level}"
    return "warn", "no native kernels, so serving is slow. Install g++, and reinstall splitflash."


def _gpu(config: Config) -> Finding:
    import torch

    if count := torch.cuda.device_count():
        return "ok", f"{count} × {torch.cuda.get_device_name()}"
    if config.device == "cuda" or shutil.which("nvidia-smi"):
        fix = (
            "Check the driver with nvidia-smi." if torch.version.cuda else "Install torch for CUDA."
        )
        return "fail" if config.device == "cuda" else "warn", f"torch sees none. {fix}"
    return "ok", "none, so serving uses the CPU"


def _model(config: Config) -> Finding:
    from splitflash.assembly.deployment import resolve
    from splitflash.assembly.models import find_models

    models = find_models(config)
    resolve(config, models)
    chat = "" if models.tokenizer.can_chat else ", without a chat template"
    drafter = models.drafters["decode"].checkpoint.name if "decode" in models.drafters else "none"
    return "ok", f"{config.model}{chat}. Drafter: {drafter}"


def _nixl() -> Finding:
    from splitflash.transfer.nixl_agent import available_backends

    backends = available_backends()
    if "UCX" not in backends:
        return "fail", f"UCX is not among the back ends {backends}. Reinstall nixl."
    return "ok", f"back ends: {', '.join(backends)}"


def _ray(config: Config, stack: ExitStack) -> Finding:
    import ray

    from splitflash.cluster.ray_instance import ray_instance

    stack.enter_context(ray_instance(config.cluster.ray_address))
    resources = ray.cluster_resources()
    place = config.cluster.ray_address or "loopback"
    size = f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
    return "ok", f"{ray.__version__} on {place}, with {size}"


def _rate() -> Finding:
    from splitflash.bench.transfer import measure_transfers

    ((run,),) = measure_transfers([(16, _PROBE)], [2048])
    rate = f"{run['gib_per_s']:.1f} GiB/s between two workers' host memory"
    if run["gib_per_s"] < _SLOW_GIB_PER_S:
        return (
            "warn",
            f"{rate}, as over TCP. Unset UCX_TLS, or name an RDMA card in UCX_NET_DEVICES.",
        )
    return "ok", f"{rate}, {run['ratio']:.0%} of a copy's"
