"""Has a new decode worker answer a short prompt, before an update lets it serve anyone.

A checkpoint may load and pass the test read, and still compute nothing but NaN.
"""

import math
import time

import zmq

from splitflash.errors import SetupError
from splitflash.messages import Hello, Job, JobOutput, Submit, decode, encode
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.wire import Keys, dial

_NUM_ANSWER_TOKENS = 4  # The tokens after the first take a decode step, and so the drafter.


def check_first_answer(
    worker: WorkerAddress, prompt_token_id: int, keys: Keys, timeout_s: float
) -> None:
    """Raise SetupError unless the worker's logprobs are numbers. The router must connect later."""
    max_tokens = min(_NUM_ANSWER_TOKENS, worker.profile.max_tokens - 1)
    job = Job("first-answer", [prompt_token_id], max_tokens, logprobs=0)
    for output in _run_job(worker, job, keys, timeout_s):
        if output.error:
            raise SetupError(f"{worker.name} fails on a test prompt: {output.error}")
        if not all(math.isfinite(logprob.value) for logprob in output.logprobs):
            raise SetupError(
                f"{worker.name} computes NaN or infinity for a test prompt. Either the weights are "
                "damaged, or they overflow in this dtype."
            )


def _run_job(worker: WorkerAddress, job: Job, keys: Keys, timeout_s: float) -> list[JobOutput]:
    deadline = time.monotonic() + timeout_s
    outputs: list[JobOutput] = []
    context = zmq.Context()
    try:
        # A worker sends tokens only to the peer of this name, which the router then takes over.
        socket = dial(context.socket(zmq.DEALER), "router", worker.endpoint, keys)
        socket.send(encode([Hello(), Submit(job)]))
        while not outputs or not outputs[-1].finish_reason:
            time_left_s = deadline - time.monotonic()
            if time_left_s <= 0 or not socket.poll(math.ceil(1000 * time_left_s)):
                raise SetupError(
                    f"{worker.name} has not answered a test prompt in {timeout_s:g} s. "
                    "The server's log may have the cause."
                )
            outputs += [each for each in decode(socket.recv()) if isinstance(each, JobOutput)]
    finally:
        context.destroy(linger=0)
    return outputs
