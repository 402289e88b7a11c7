"""This measures how many chunks the router streams on one core, to 256 clients.

A fake worker sends the tokens at a fixed rate, so that chunks are not merged into fewer writes.
Run it from the project's root: python -m benchmarks.router
"""

import asyncio
import json
import multiprocessing
import os
import random
import signal
import time

import zmq

from splitflash import messages
from splitflash.messages import JobOutput, PrefillStats, Submit, WorkerStatus
from splitflash.wire import Keys, listen

NUM_CLIENTS = 256
NUM_STEPS = 400
STEPS_PER_S = 42
CHUNK_START = b"data: {"


def run_fake_worker(pipe, keys):
    """Send the endpoint through the pipe, wait for every client's job, and then answer them all."""
    socket = zmq.Context().socket(zmq.ROUTER)
    pipe.send(listen(socket, "127.0.0.1", None, keys))
    job_ids = []
    while len(job_ids) < NUM_CLIENTS:
        router, frame = socket.recv_multipart()
        for message in messages.decode(frame):
            if isinstance(message, Submit):
                job_ids.append(message.job.id)
        socket.send_multipart([router, messages.encode([WorkerStatus()])])

    started_at = time.monotonic()
    for step in range(NUM_STEPS):
        time.sleep(max(0, started_at + step / STEPS_PER_S - time.monotonic()))
        token_ids = random.sample(range(300, 20_000), 1 + step % 2)
        outputs = [fake_output(job_id, step, token_ids) for job_id in job_ids]
        socket.send_multipart([router, messages.encode(outputs)])
    signal.pause()


def fake_output(job_id, step, token_ids):
    if step == 0:
        return JobOutput(job_id, token_ids, prefill_stats=PrefillStats("local", 0, 0, 0))
    finish_reason = "length" if step == NUM_STEPS - 1 else None
    return JobOutput(job_id, token_ids, finish_reason, num_draft_tokens=2)


def run_clients(port, pipe):
    """Report through the pipe when the first chunk comes, and at the end how many came."""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    is_streaming = False

    async def count_chunks():
        nonlocal is_streaming
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        response = await reader.readuntil(CHUNK_START)
        if not is_streaming:
            is_streaming = True
            pipe.send("streaming")
        response += await reader.read()
        return response.count(CHUNK_START)

    async def count_all_chunks():
        return sum(await asyncio.gather(*(count_chunks() for _ in range(NUM_CLIENTS))))

    pipe.send(asyncio.run(count_all_chunks()))


def main():
    # The child processes import this module, and have no use for torch.
    from splitflash.assembly.deployment import resolve
    from splitflash.assembly.models import find_models
    from splitflash.assembly.served_model import served_model
    from splitflash.config.load import load_config
    from splitflash.router.dispatch.connection import WorkerAddress
    from splitflash.router.server import HttpServer

    router_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores)
    keys = Keys.generate()
    spawn = multiprocessing.get_context("spawn")
    pipe, child_pipe = spawn.Pipe()
    spawn.Process(target=run_fake_worker, args=(child_pipe, keys), daemon=True).start()
    endpoint = pipe.recv()

    config = load_config(flags={"port": 0, "prefill.replicas": 0})
    models = find_models(config)
    os.sched_setaffinity(0, [router_core])
    with HttpServer(config, keys, on_gone=print) as http:
        model = served_model(config, models, resolve(config, models))
        http.add_worker(WorkerAddress("decode-0", role="decode", pid=0, endpoint=endpoint))
        http.open(model, scaler=None)
        port = int(http.url.rpartition(":")[2])
        clients = spawn.Process(target=run_clients, args=(port, child_pipe))
        clients.start()
        os.sched_setaffinity(clients.pid, other_cores)

        pipe.recv()
        started_at = time.monotonic()
        cpu_s_at_start = time.process_time()
        num_chunks = pipe.recv()
        elapsed_s = time.monotonic() - started_at
        cpu_s = time.process_time() - cpu_s_at_start

    assert num_chunks == NUM_CLIENTS * NUM_STEPS
    print(
        f"{num_chunks / elapsed_s:,.0f} chunks/s to {NUM_CLIENTS} clients, "
        f"using {cpu_s / elapsed_s:.0%} of one core"
    )


if __name__ == "__main__":
    main()
