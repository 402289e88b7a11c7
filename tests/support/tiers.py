"""Helps tests to fill a disk tier, to look at its files and to damage them."""

from splitflash.engine.tiers.folder import SUBFOLDER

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
