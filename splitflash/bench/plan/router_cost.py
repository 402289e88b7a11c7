"""Measures the real router over HTTP, on loopback, in front of the worker that is running."""

import secrets
import threading
import time
from functools import partial
from multiprocessing.pool import ThreadPool

from splitflash.bench.load_generator import LoadGenerator, Prompt
from splitflash.bench.plan.profile import RouterCost
from splitflash.client import Client
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.router.server import HttpServer
from splitflash.router.text.served_model import ServedModel
from splitflash.wire import Keys

_NUM_REQUESTS = 4
_NUM_STREAMS = 16  # a busy router wakes up once for the chunks of a whole batch
_STREAM_TOKENS = 24
_ROUTER_THREAD_NAMES = ("router", "intake")


def measure_router(
    config: Config,
    keys: Keys,
    worker: WorkerAddress,
    model: ServedModel,
    prompt: Prompt,
    max_tokens: int,
) -> RouterCost:
    """Send a prompt of usual length, first for one token at a time, and then in many streams."""
    api_key = secrets.token_hex()  # nobody else is to use this short-lived server
    settings = {
        "host": "127.0.0.1",
        "port": 0,
        "api_key": api_key,
        "prefill.replicas": 0,
        "router.max_queue": _NUM_STREAMS,
    }
    with HttpServer(override(config, settings), keys, on_gone=lambda _: None) as http:
        if not http.add_worker(worker):
            raise SetupError(f"{worker.name} was lost during the measurement")
        http.open(model, None)
        generator = LoadGenerator(Client(http.url, api_key), None, {"ignore_eos": True})

        _send(generator, prompt, 1, max_tokens=1)  # a route's first request is slow
        request_s = min(_send(generator, prompt, 1, max_tokens=1)[0] for _ in range(_NUM_REQUESTS))
        # What the streams take beyond their first chunks is the cost of the later chunks.
        firsts_s, _ = _send(generator, prompt, _NUM_STREAMS, max_tokens=1)
        streams_s, num_chunks = _send(
            generator, prompt, _NUM_STREAMS, max_tokens=min(max_tokens, _STREAM_TOKENS)
        )
    chunk_s = max(0.0, streams_s - firsts_s) / max(1, num_chunks - _NUM_STREAMS)
    return RouterCost(request_s=request_s, chunk_s=chunk_s)


def _send(
    generator: LoadGenerator, prompt: Prompt, num_streams: int, *, max_tokens: int
) -> tuple[float, int]:
    """Return the router's processor time for so many streams at once, and their chunks."""
    started_at = _router_cpu_s()
    with ThreadPool(num_streams) as pool:
        results = pool.map(partial(generator.send, max_tokens=max_tokens), [prompt] * num_streams)
    for result in results:
        if result.error:
            raise SetupError(f"a request through the router failed: {result.error}")
    return _router_cpu_s() - started_at, sum(len(result.chunk_times) for result in results)


def _router_cpu_s() -> float:
    """Return the time of the router's threads. The clients' threads are in this process too."""
    return sum(
        time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
        if thread.ident and thread.name.startswith(_ROUTER_THREAD_NAMES)
    )
