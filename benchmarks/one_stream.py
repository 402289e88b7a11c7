"""Compares one stream over HTTP with transformers' `generate`, and measures the idle server.

Run it from the project's root: python -m benchmarks.one_stream
"""

import time
from collections import defaultdict
from statistics import median

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.generation import BaseStreamer

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.server import Server, user

NUM_PROMPTS = 4
NUM_TOKENS = 128
IDLE_S = 20


class TimingStreamer(BaseStreamer):
    """Records when `generate` emits the prompt, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def transformers_tokens_per_s(model, tokenizer, text):
    """Return the decode rate, which leaves out the first token."""
    inputs = tokenizer.apply_chat_template(
        user(text), add_generation_prompt=True, return_tensors="pt"
    )
    streamer = TimingStreamer()
    model.generate(
        **inputs, min_new_tokens=NUM_TOKENS, max_new_tokens=NUM_TOKENS, streamer=streamer
    )
    token_times = streamer.times[1:]
    return (NUM_TOKENS - 1) / (token_times[-1] - token_times[0])


def splitflash_tokens_per_s(server, text, temperature):
    """Return the decode rate, which leaves out the first token."""
    chunks = server.stream(user(text), NUM_TOKENS, ignore_eos=True, temperature=temperature)
    chunk_times = [time.perf_counter() for _ in chunks]
    return (NUM_TOKENS - 1) / (chunk_times[-1] - chunk_times[0])


def cpu_seconds(server):
    times = [process.cpu_times() for process in server.family()]
    return sum(each.user + each.system for each in times)


def main():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL)
    baselines = {
        f"transformers, {dtype}": AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    }
    rates = defaultdict(list)
    with Server() as server:
        # All take turns at each prompt, so that a slow minute of the machine costs them alike.
        for text in read_prompts()[:NUM_PROMPTS]:
            for name, model in baselines.items():
                rates[name].append(transformers_tokens_per_s(model, tokenizer, text))
            for temperature in (0, 1):
                rate = splitflash_tokens_per_s(server, text, temperature)
                rates[f"splitflash, temperature {temperature}"].append(rate)

        cpu_s_before = cpu_seconds(server)
        time.sleep(IDLE_S)
        idle_cores = (cpu_seconds(server) - cpu_s_before) / IDLE_S
        resident_bytes = sum(process.memory_info().rss for process in server.family())

    best_baseline = max(median(rates[name]) for name in baselines)
    for name, its_rates in rates.items():
        rate = median(its_rates)
        print(f"{name:32} {rate:6.1f} tokens/s  {rate / best_baseline:.2f}x")
    print(f"idle: {idle_cores:.1%} of a core, {resident_bytes / 2**30:.2f} GiB resident")


if __name__ == "__main__":
    main()
