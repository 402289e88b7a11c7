"""How many chunks the router streams on one core, with a stand-in worker and 256 clients.

The worker is paced, so that chunks are not merged into fewer writes.
Run from the project's root: python -m benchmarks.router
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

CLIENTS, STEPS, STEPS_PER_S = 256, 400, 42


def stand_in(ready, keys):
    socket, jobs = zmq.Context().socket(zmq.ROUTER), []
    ready.send(listen(socket, "127.0.0.1", None, keys))
    while len(jobs) < CLIENTS:
        router, frame = socket.recv_multipart()
        jobs += [m.job.id for m in messages.decode(frame) if isinstance(m, Submit)]
        socket.send_multipart([router, messages.encode([WorkerStatus()])])
    started = time.monotonic()
    for step in range(STEPS):
        time.sleep(max(0, started + step / STEPS_PER_S - time.monotonic()))
        tokens = random.sample(range(300, 20_000), 1 + step % 2)
        reason = "length" if step == STEPS - 1 else None
        prefill_stats = None if step else PrefillStats("local", 0, 0, 0)
        outputs = [
            JobOutput(id, tokens, reason, prefill_stats, num_draft_tokens=2 * bool(step))
            for id in jobs
        ]
        socket.send_multipart([router, messages.encode(outputs)])
    signal.pause()


def clients(port, report):
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    starts = []

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        first = await reader.readuntil(b"data: {")
        if not starts:
            starts.append(report.send("streaming"))
        return (first + await reader.read()).count(b"data: {")

    async def everyone():
        return await asyncio.gather(*(client() for _ in range(CLIENTS)))

    report.send(sum(asyncio.run(everyone())))


def main():
    router_core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    spawn.Process(target=stand_in, args=(theirs, keys := Keys.generate()), daemon=True).start()
    endpoint = ours.recv()

    from splitflash.assembly.deployment import resolve
    from splitflash.assembly.models import find_models
    from splitflash.cluster.serve import served_model
    from splitflash.config.load import load_config
    from splitflash.router.dispatch.link import WorkerAddress
    from splitflash.router.server import HttpServer

    config = load_config(flags={"port": 0, "prefill.replicas": 0})
    models = find_models(config)
    os.sched_setaffinity(0, [router_core])
    with HttpServer(config, keys, on_gone=print) as http:
        model = served_model(config, models, resolve(config, models))
        http.add_worker(WorkerAddress("decode-0", "decode", 0, endpoint))
        http.open(model, None)
        load = spawn.Process(target=clients, args=(int(http.url.rpartition(":")[2]), theirs))
        load.start()
        os.sched_setaffinity(load.pid, others)
        ours.recv()
        wall, cpu = time.monotonic(), time.process_time()
        chunks = ours.recv()
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    assert chunks == CLIENTS * STEPS
    print(f"{chunks / wall:,.0f} chunks/s to {CLIENTS} clients, using {cpu / wall:.0%} of one core")


if __name__ == "__main__":
    main()
