"""One stream over HTTP against transformers' `generate`, and what the default server costs idle.

Run from the project's root: python -m benchmarks.one_stream
"""

import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.server import Server, user

TOKENS, PROMPTS, IDLE_S = 128, read_prompts()[:4], 20


class Stamps(BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def theirs(model, tokenizer, text):
    inputs = tokenizer.apply_chat_template(
        user(text), add_generation_prompt=True, return_tensors="pt"
    )
    stamps = Stamps()  # the prompt, and then each token
    model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, streamer=stamps)
    return (TOKENS - 1) / (stamps.times[-1] - stamps.times[1])


def ours(server, text, temperature):
    chunks = server.stream(user(text), TOKENS, ignore_eos=True, temperature=temperature)
    times = [time.perf_counter() for _ in chunks]
    return (TOKENS - 1) / (times[-1] - times[0])


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in server.family())


def main():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    peers = {
        dtype: AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    }
    rates = {}
    with Server() as server:
        for text in PROMPTS:  # in turns, so that a slow minute costs all of them alike
            for dtype, model in peers.items():
                rates.setdefault(f"transformers, {dtype}", []).append(
                    theirs(model, tokenizer, text)
                )
            for temperature in (0, 1):
                name = f"splitflash, temperature {temperature}"
                rates.setdefault(name, []).append(ours(server, text, temperature))
        before = cpu_seconds(server)
        time.sleep(IDLE_S)
        idle = (cpu_seconds(server) - before) / IDLE_S
        resident = sum(process.memory_info().rss for process in server.family())
    best = max(median(runs) for name, runs in rates.items() if name.startswith("transformers"))
    for name, runs in rates.items():
        print(f"{name:32} {median(runs):6.1f} tokens/s  {median(runs) / best:.2f}x")
    print(f"idle: {idle:.1%} of a core, {resident / 2**30:.2f} GiB resident")


if __name__ == "__main__":
    main()
