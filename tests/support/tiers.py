"""Helps tests to fill a disk tier, to look at its files and to damage them."""

import itertools
import threading

from splitflash.assembly.models import find_models
from splitflash.assembly.worker import build_local_worker
from splitflash.config.load import load_config
from splitflash.engine.tiers.folder import SUBFOLDER
from splitflash.messages import Job, Submit
from splitflash.worker.base import ROUTER

AGGREGATED = {"prefill.replicas": 0}


def on_disk(folder, gib=1):
    return {"kv_cache.disk_path": str(folder), "kv_cache.disk_gib": gib}


def entries(folder, suffix=".page"):
    """Return the tier's files, the least recently used first."""
    files = (folder / SUBFOLDER).glob(f"*{suffix}")
    return sorted(files, key=lambda file: file.lstat().st_mtime_ns)


def flip_bit(file, offset):
    content = bytearray(file.read_bytes())
    content[offset] ^= 1
    file.write_bytes(content)


def outcome(result):
    """Return a rig's answer, and how many tokens each of its steps yielded."""
    return result.tokens, result.trace


def tier_status(rig, role=None):
    """By default, this is of the worker that computes prompts."""
    return rig.workers[role or next(iter(rig.workers))].status().tiers


def serve(rig, prompt, max_tokens=20, **fields):
    """Answer a prompt, and wait until its pages are saved."""
    result = rig.generate(prompt, max_tokens, **fields)
    rig.assert_clean()
    return result


def write_forever(settings, prompt, salt_prefix):
    """Answer one prompt under ever new salts, on a worker whose tier has its real threads."""
    config = load_config(flags=settings | {"decode.threads": 1})
    _, worker = build_local_worker(config, find_models(config))
    work_done = threading.Semaphore(0)
    worker.engine.on_work_done = work_done.release
    for number in itertools.count():
        worker.receive(ROUTER, Submit(Job("job", prompt, 2, cache_salt=f"{salt_prefix}{number}")))
        while worker.requests:
            worker.poll()
            work_done.acquire(timeout=0.1)
        worker.outbox.clear()
