"""Tries each thing that serving needs, for `splitflash doctor`.

Each check imports what it needs by itself, so that a broken package fails only its own check.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple

from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.transfer.ucx import tcp_remedy, ucx_advice

_SLOW_GIB_PER_S = 1.0


class Finding(NamedTuple):
    """Holds the result of one check. Unless the grade is `ok`, the detail ends with a remedy."""

    grade: Literal["ok", "warn", "fail"]
    detail: str


def run_checks(config: Config) -> Iterator[tuple[str, Finding]]:
    """Yield each check's subject and finding as soon as it has run."""
    yield "CPU", _run_check(_check_cpu, remedy="Reinstall torch and splitflash.")
    yield "GPU", _run_check(partial(_check_gpu, config), remedy="Reinstall torch.")
    yield "Model", _run_check(partial(_check_model, config), remedy="Reinstall transformers.")
    nixl = _run_check(_check_nixl, remedy="Run `pip install nixl`, or use --topology aggregated.")
    yield "NIXL", nixl
    with ExitStack() as stack:
        ray = _run_check(partial(_check_ray, config, stack), remedy="Reinstall ray.")
        yield "Ray", ray
        if nixl.grade != "fail" and ray.grade != "fail":
            remedy = "Use --topology aggregated."
            yield "Rate", _run_check(_check_transfer_rate, remedy)
            if _would_serve_on_gpus(config):
                yield "VRAM", _run_check(_check_gpu_transfer_rate, remedy)


def _run_check(check: Callable[[], Finding], remedy: str) -> Finding:
    """Run a check, and turn any exception into a failed finding."""
    try:
        return check()
    except SetupError as error:  # its message already has a remedy
        return Finding("fail", str(error))
    except Exception as error:
        return Finding("fail", f"{type(error).__name__}: {error}. {remedy}")


def _check_cpu() -> Finding:
    import torch

    from splitflash.kernels.select import select_kernels

    kernels = select_kernels("auto", "cpu", torch.bfloat16, threads=1)
    if level := getattr(kernels, "level", None):
        return Finding("ok", f"native kernels, for {level}")
    return Finding(
        "warn", "no native kernels, so serving is slow. Install g++, and reinstall splitflash."
    )


def _check_gpu(config: Config) -> Finding:
    import torch

    from splitflash.kernels.driver import explain_missing_gpu

    # NVML counts the cards even if CUDA cannot start. Ray does so too, and `auto` then takes them.
    num_gpus = torch.cuda.device_count()
    if torch.cuda.is_available():
        return Finding("ok", f"{num_gpus} × {torch.cuda.get_device_name()}")
    problem = f"torch can use none. {explain_missing_gpu()}"
    is_embedded = config.cluster.ray_address is None
    if config.device == "cuda" or (config.device == "auto" and is_embedded and num_gpus):
        return Finding("fail", problem)
    if num_gpus or shutil.which("nvidia-smi"):
        return Finding("warn", problem)
    return Finding("ok", "none, so serving uses the CPU")


def _check_model(config: Config) -> Finding:
    from splitflash.assembly.deployment import resolve
    from splitflash.assembly.models import find_models

    models = find_models(config)
    resolve(config, models)  # this raises what `serve` would refuse
    detail = config.model
    if not models.tokenizer.can_chat:
        detail += ", without a chat template"
    drafter = models.drafters.get("decode")
    drafter_name = drafter.checkpoint.name if drafter else "none"
    return Finding("ok", f"{detail}. Drafter: {drafter_name}")


def _check_nixl() -> Finding:
    from splitflash.transfer.nixl_agent import available_backends

    backends = available_backends()
    if "UCX" not in backends:
        return Finding("fail", f"UCX is not among the back ends {backends}. Reinstall nixl.")
    return Finding("ok", f"back ends: {', '.join(backends)}")


def _check_ray(config: Config, stack: ExitStack) -> Finding:
    """Connect to Ray, which stays up until `stack` closes, because the next check needs it."""
    import ray

    from splitflash.cluster.ray_instance import ray_instance

    stack.enter_context(ray_instance(config.cluster.ray_address))
    resources = ray.cluster_resources()
    address = config.cluster.ray_address or "loopback"
    size = f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
    return Finding("ok", f"{ray.__version__} on {address}, with {size}")


def _check_transfer_rate() -> Finding:
    from splitflash.bench.transfer import measure_rate

    run = measure_rate("cpu")
    rate = f"{run['gib_per_s']:.1f} GiB/s between two workers' host memory"
    if run["gib_per_s"] < _SLOW_GIB_PER_S:
        cause = "over TCP" if run["over_tcp"] else "which is slow"
        remedy = ucx_advice(
            otherwise="If the machine is idle, name an RDMA card in UCX_NET_DEVICES."
        )
        return Finding("warn", f"{rate}, {cause}. {remedy}")
    return Finding("ok", f"{rate}, {run['ratio']:.0%} of a copy's")


def _would_serve_on_gpus(config: Config) -> bool:
    import ray

    return config.device != "cpu" and bool(ray.cluster_resources().get("GPU"))


def _check_gpu_transfer_rate() -> Finding:
    import ray

    from splitflash.bench.transfer import measure_rate

    if ray.available_resources().get("GPU", 0) < 1:
        return Finding("warn", "not measured, since no GPU is free. A server logs its own rate.")
    run = measure_rate("cuda")
    rate = f"{run['gib_per_s']:.1f} GiB/s between two workers' GPU memory"
    if run["over_tcp"]:
        return Finding("warn", f"{rate}, over TCP. {tcp_remedy()}")
    if run["staged"]:
        remedy = ucx_advice(otherwise="Install a NIXL whose UCX supports this CUDA.")
        return Finding("warn", f"{rate}, staged through host memory. {remedy}")
    return Finding("ok", rate)
