"""Measures what a server's worst neighbours cost a bystander, and how fair prefill is.

The neighbours of tests/support/neighbours.py meet a 1P1D server with a tiny model, so that a pause
is their work and not the model's. They run in a process of their own. The rows `fair_1P1D` and
`fair_aggregated` use the default model, with default settings.
Run it from the project's root: python -m benchmarks.neighbours [ROW ...]
"""

import argparse
import contextlib
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from splitflash.config.schema import DEFAULT_MODEL
from tests.support import neighbours
from tests.support.neighbours import NEIGHBOURS, Target, random_token_ids
from tests.support.server import COMMAND, Server, eventually

MAX_MODEL_LEN = 32_768  # so that one answer of the bystander outlasts most neighbours
MAX_OPEN_FILES = 1024
PATIENCE_S = 35  # a little over router.client_timeout_s
SETTLE_S = 3  # for the router to give its memory back
MAX_DETAIL_CHARS = 150

TOPOLOGY_OF_ROW = {"fair_1P1D": "1P1D", "fair_aggregated": "aggregated"}
LONG_PROMPT_LEN = 4000
SHORT_PROMPT_LEN = 32
SHORT_PROMPT_DELAY_S = 0.05  # by then, the long prompt's first chunk is being computed
NUM_ROUNDS = 3


class Bystander:
    """Streams answers for as long as it is entered, and keeps the longest pause inside one."""

    def __init__(self, server, token_id):
        self.longest_pause_s = 0.0
        self._server = server
        self._token_id = token_id  # a whole word, so that no chunk is held back
        self._is_streaming = threading.Event()
        self._should_stop = False
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self):
        self._streaming = self._thread.submit(self._stream_answers)
        eventually(lambda: self._is_streaming.is_set() or self._streaming.done(), 300)
        return self

    def __exit__(self, *_):
        self._should_stop = True
        self._thread.shutdown()

    def __str__(self):
        if error := self._streaming.exception():
            return f"failed ({str(error)[:MAX_DETAIL_CHARS]})"
        return f"{self.longest_pause_s:.3f} s"

    def _stream_answers(self):
        while not self._should_stop:
            stream = self._server.stream("a", MAX_MODEL_LEN - 1, logit_bias={self._token_id: 100})
            with contextlib.closing(stream):
                self._time_chunks(stream)

    def _time_chunks(self, stream):
        next(stream)
        last_chunk_at = time.perf_counter()
        self._is_streaming.set()
        for chunk in stream:
            assert "error" not in chunk, chunk["error"]
            now = time.perf_counter()
            self.longest_pause_s = max(self.longest_pause_s, now - last_chunk_at)
            last_chunk_at = now
            if self._should_stop:
                return


def memory_mb(pid, field):
    """Return `VmRSS`, which is what a process has resident, or its peak `VmHWM`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def reset_peak_memory(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def measure_neighbour(server, other_process, name, target, word_token_id):
    router_pid = server.process.pid
    names_before = {worker["name"] for worker in server.workers()}
    with Bystander(server, word_token_id) as bystander:
        before_mb = memory_mb(router_pid, "VmRSS")
        reset_peak_memory(router_pid)
        started_at = time.perf_counter()
        outcomes = other_process.submit(NEIGHBOURS[name], target).result()
        elapsed_s = time.perf_counter() - started_at
        time.sleep(SETTLE_S)
    peak_mb = memory_mb(router_pid, "VmHWM")
    after_mb = memory_mb(router_pid, "VmRSS")
    replaced = names_before - {worker["name"] for worker in server.workers()}

    print(
        f"{name:19} pause {bystander}, router {before_mb:.0f} / {peak_mb:.0f} / {after_mb:.0f} MB, "
        f"replaced: {', '.join(sorted(replaced)) or 'none'}, took {elapsed_s:.1f} s"
    )
    for (status, detail), count in Counter(outcomes).most_common(3):
        print(f"{'':19} {count} × {status or 'no reply:'} {detail[:MAX_DETAIL_CHARS]}", flush=True)
    server.settle(prefill=1, decode=1)


def measure_neighbours(names):
    # The neighbours' process imports this module, and has no use for torch.
    import transformers

    from tests.support import checkpoints

    transformers.logging.disable_progress_bar()
    # The tokenizer is a real one, since the cost of a mask grows with the vocabulary.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL)
    (word_token_id,) = tokenizer.encode(" the")
    lone_byte_token_id = neighbours.find_lone_byte_token_id(tokenizer)
    spawn = multiprocessing.get_context("spawn")
    command = ["prlimit", f"--nofile={MAX_OPEN_FILES}", *COMMAND]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as other_process,
    ):
        other_process.submit(int).result()  # it does its imports now, and not beside a bystander
        shape = {"vocab_size": len(tokenizer), "max_position_embeddings": MAX_MODEL_LEN}
        checkpoints.save_target(folder, **shape)
        tokenizer.save_pretrained(folder)
        settings = {
            "model": folder,
            "kv_cache.max_tokens": 2 * MAX_MODEL_LEN,
            "prefill.threads": 1,
            "decode.threads": 1,
        }
        with Server(settings, command=command, prints_log=False) as server:
            port = server.http.base_url.port
            target = Target(port, MAX_MODEL_LEN, lone_byte_token_id, PATIENCE_S)
            print("The bystander's longest pause, and the router's memory before / at peak / after")
            for name in names:
                measure_neighbour(server, other_process, name, target, word_token_id)


def time_first_token(server, prompt_len):
    """Return the seconds to the first token of a prompt that is in no cache."""
    prompt = random_token_ids(prompt_len)
    started_at = time.perf_counter()
    stream = server.stream(prompt, 2, ignore_eos=True)
    next(stream)
    first_token_s = time.perf_counter() - started_at
    list(stream)
    return first_token_s


def measure_fairness(topology):
    shares = []
    losses = []
    with (
        Server({}, f"--topology={topology}", prints_log=False) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        time_first_token(server, LONG_PROMPT_LEN // 4)  # a warm-up
        for _ in range(NUM_ROUNDS):
            alone_s = time_first_token(server, LONG_PROMPT_LEN)
            long = pool.submit(time_first_token, server, LONG_PROMPT_LEN)
            time.sleep(SHORT_PROMPT_DELAY_S)
            short_s = time_first_token(server, SHORT_PROMPT_LEN)
            long_s = long.result()
            shares.append(short_s / long_s)
            losses.append(long_s / alone_s - 1)
            print(f"{topology}: alone {alone_s:.2f} s, then long {long_s:.2f}, short {short_s:.2f}")
    print(
        f"{topology}, medians: the short prompt takes {statistics.median(shares):.1%} of the long "
        f"one's time, which loses {statistics.median(losses):+.1%}",
        flush=True,
    )


def main():
    all_rows = [*NEIGHBOURS, *TOPOLOGY_OF_ROW]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(all_rows)}")
    rows = parser.parse_args().rows or all_rows
    if unknown := set(rows) - set(all_rows):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")

    if names := [row for row in rows if row in NEIGHBOURS]:
        measure_neighbours(names)
    for row in rows:
        if row in TOPOLOGY_OF_ROW:
            measure_fairness(TOPOLOGY_OF_ROW[row])


if __name__ == "__main__":
    main()
