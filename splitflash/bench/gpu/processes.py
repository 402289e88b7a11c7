"""Runs the ends of a check in processes of their own. Each sees one GPU, as a worker does."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup
from splitflash.errors import SetupError

Work = Callable[[CheckSetup], Any]


def run_in_processes(setup: CheckSetup, works: Sequence[Work]) -> list[Any]:
    """Return each work's result, or fail with the first error. GPUs are handed out in turn."""
    context = multiprocessing.get_context("spawn")
    gpu_ids = _visible_gpu_ids() or [""]
    connections = []
    processes = []
    try:
        for index, work in enumerate(works):
            ours, theirs = context.Pipe()
            arguments = (setup.open_setups, work, gpu_ids[index % len(gpu_ids)], theirs)
            process = context.Process(target=_run_work, args=arguments)
            process.start()
            theirs.close()
            processes.append(process)
            connections.append(ours)
        results: dict[object, Any] = {}
        while pending := [each for each in connections if each not in results]:
            for connection in wait(pending):
                results[connection] = _receive_result(connection)
        return [results[connection] for connection in connections]
    finally:
        # An end whose peer has failed would wait for it, and NCCL may hang as it shuts down.
        for process in processes:
            process.kill()
            process.join()


def _visible_gpu_ids() -> list[str]:
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return listed.split(",")
    return [str(index) for index in range(torch.cuda.device_count())]


def _receive_result(connection: Any) -> Any:
    try:
        result = connection.recv()
    except EOFError:
        raise CheckError("one of its processes has died") from None
    if isinstance(result, CheckError):
        raise result
    return result


def _run_work(
    open_setups: Callable[[], Sequence[CheckSetup]],
    work: Work,
    gpu_id: str,
    connection: Connection,
) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id  # CUDA reads this when it is first used
    try:
        connection.send(work(open_setups()[0]))
    except (CheckError, SetupError) as error:
        connection.send(CheckError(str(error)))
    except Exception:
        connection.send(CheckError(traceback.format_exc()))
    connection.poll(None)  # the other ends may still need this one
