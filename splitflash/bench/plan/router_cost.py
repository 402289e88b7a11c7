"""Measures the real router over HTTP, on loopback, in front of the worker that is running."""

import secrets
import time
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
        streams_s, num_chunks = _send(
            generator, prompt, _NUM_STREAMS, max_tokens=min(max_tokens, _STREAM_TOKENS)
        )
    chunks_s = max(0.0, streams_s - _NUM_STREAMS * request_s)
    return RouterCost(request_s=request_s, chunk_s=chunks_s / num_chunks)


def _send(
    generator: LoadGenerator, prompt: Prompt, num_streams: int, *, max_tokens: int
) -> tuple[float, int]:
    """Return the router's processor time for so many streams at once, and their number of chunks.

    The router is in this process, so its time is all that the clients' threads have not used.
    """

    def stream(_: int) -> tuple[float, int]:
        started_at = time.thread_time()
        result = generator.send(prompt, max_tokens=max_tokens)
        if result.error:
            raise SetupError(f"a request through the router failed: {result.error}")
        return time.thread_time() - started_at, len(result.chunk_times)

    with ThreadPool(num_streams) as pool:
        started_at = time.process_time()
        client_times_s, chunk_counts = zip(*pool.map(stream, range(num_streams)), strict=True)
        process_s = time.process_time() - started_at
    return process_s - sum(client_times_s), sum(chunk_counts)
