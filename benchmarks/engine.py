"""The engine in one process, where two settings can take turns step by step.

Run from the project's root: python -m benchmarks.engine [paging] [adaptive] [penalty] [growth]
"""

import shutil
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import mean, median

import torch
from safetensors.torch import load_file, save_file

from splitflash.bench.prompts import read_prompts
from splitflash.drafters.describe import BUNDLED_DFLASH
from splitflash.messages import Constraints
from tests.support.rig import Rig, random_prompt


def engine(**settings):
    own = {key.replace("__", "."): value for key, value in settings.items()}
    return Rig({"prefill.replicas": 0} | own, checked=False, threads=2)


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def chats(rig, count):
    tokenizer, texts = rig.models.tokenizer, read_prompts() * 3
    turns = ([{"role": "user", "content": text}] for text in texts[:count])
    rendered = (
        tokenizer.chat_template.render(turn, {}, add_generation_prompt=True) for turn in turns
    )
    return [tokenizer.encode(text, add_special_tokens=False) for text in rendered]


def take_turns(rigs, running, seconds):
    """Finish each rig's results, and add to its seconds. All three are by the rig's name."""
    while running:  # whichever is behind goes next, so that all see the same spells
        name = min(running, key=lambda name: sum(len(r.tokens) for r in running[name]))
        seconds[name] += timed(rigs[name].tick)
        if all(result.finish_reason for result in running[name]):
            del running[name]


def paging():
    rigs = [engine(speculative__kv_layout=layout) for layout in ("paired", "dense")]
    for rig in rigs:
        result = rig.submit(random_prompt(2000), 2000)
        rig.until(lambda result=result: result.tokens)
    steps = [[timed(rig.tick) for rig in rigs] for _ in range(150)]
    print(f"a step over paged draft KV takes {median(a / b for a, b in steps):.3f} of a dense one")


def random_drafter(folder):
    shutil.copy(BUNDLED_DFLASH.folder / "config.json", folder)
    tensors = load_file(BUNDLED_DFLASH.folder / "model.safetensors")
    noise = {name: torch.randn_like(x) * x.std() + x.mean() for name, x in tensors.items()}
    save_file(noise, Path(folder, "model.safetensors"))
    return folder


def adaptive():
    with tempfile.TemporaryDirectory() as folder:
        drafters = {name: name for name in ("none", "dflash", "eagle3")}
        drafters["random"] = random_drafter(folder)
        rigs = {
            name: engine(speculative__model=drafter, speculative__adaptive=True)
            for name, drafter in drafters.items()
        }
    for streams, prompts, tokens in ((1, 6, 128), (4, 12, 128), (16, 32, 128), (64, 64, 64)):
        seconds, texts = dict.fromkeys(rigs, 0.0), chats(rigs["none"], prompts)
        for first in range(0, prompts, streams):
            batch = texts[first : first + streams]
            running = {
                name: [
                    rig.submit(p, tokens, cache_salt=f"{streams} {i}") for i, p in enumerate(batch)
                ]
                for name, rig in rigs.items()
            }
            take_turns(rigs, running, seconds)
        ratios = (f"{name} {seconds['none'] / seconds[name]:.3f}" for name in list(rigs)[1:])
        print(f"{streams} streams, against no speculation: {', '.join(ratios)}")


def penalty():
    """Compare 16 streams that have a repetition penalty with 16 that have none.

    A penalty changes the text, and with it how many drafts are accepted. So that is printed too.
    """
    constraints = {"plain": None, "penalized": Constraints(repetition_penalty=1.1)}
    for drafter, settings in (("default", {}), ("none", {"speculative__model": "none"})):
        rigs = {name: engine(speculative__adaptive=True, **settings) for name in constraints}
        texts = chats(rigs["plain"], 32)
        seconds = dict.fromkeys(rigs, 0.0)
        for batch in (texts[:16], texts[16:]):
            running = {
                name: [rig.submit(prompt, 128, constraints=constraints[name]) for prompt in batch]
                for name, rig in rigs.items()
            }
            take_turns(rigs, running, seconds)
        tokens_per_step = {
            name: mean(count for result in rig.results.values() for count in result.trace)
            for name, rig in rigs.items()
        }
        print(
            f"drafter {drafter}: penalized streams run at "
            f"{seconds['plain'] / seconds['penalized']:.3f} of plain ones, with "
            f"{tokens_per_step['penalized']:.2f} tokens a step for {tokens_per_step['plain']:.2f}"
        )


def growth():
    rig = engine(speculative__model="none")
    for length in (800, 8000):
        result = rig.submit(random_prompt(length), 32)
        prefill = timed(lambda result=result: rig.until(lambda: result.tokens))
        pages = rig.decode.status().pages_in_use
        step = median(timed(rig.tick) for _ in range(30))
        rig.finish(result)
        print(f"context {length}: prefill {prefill:.2f} s, step {step * 1e3:.1f} ms, {pages} pages")
    rig = engine(speculative__model="none", scheduler__max_running=1)
    queued = 0
    for length in (100, 1000, 10000):
        tracemalloc.start()
        for seed in range(queued, length):
            rig.submit(random_prompt(30, seed), 200)
        rig.tick()
        each = tracemalloc.get_traced_memory()[0] / (length - queued)
        tracemalloc.stop()
        queued, step = length, median(timed(rig.tick) for _ in range(40))
        print(f"queue {length}: step {step * 1e3:.1f} ms, {each:.0f} bytes for each request")


if __name__ == "__main__":
    for part in (paging, adaptive, penalty, growth):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
