"""The disk tier outlives real processes that are killed, and real disks that fill up."""

import itertools
import multiprocessing
import random
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.rig import Rig, random_prompt
from tests.support.server import COMMAND, Server, eventually, flags, ids, refusal, trace
from tests.support.tiers import AGGREGATED, entries, on_disk, outcome, serve, write_forever

PROMPT = random_prompt(108)
NUM_KILLS = 50
FIXED_DRAFTS = {"speculative.adaptive": False}


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def generate_and_save(server, prompt):
    reply = server.generate(prompt, 20, ignore_eos=True)
    server.assert_clean()  # a page that is being saved is in use
    return reply


@pytest.mark.slow
def test_a_server_finds_the_prompt_of_one_that_was_killed(hybrid, tmp_path):
    settings = hybrid.settings | FIXED_DRAFTS | on_disk("cache")
    with Server(settings, cwd=tmp_path) as server:
        cold = generate_and_save(server, PROMPT)
        assert server.metrics()["splitflash:tier_written_bytes_total"] > 0
        for process in server.family():
            process.kill()
    assert entries(tmp_path / "cache")

    with Server(settings, cwd=tmp_path) as server:
        warm = generate_and_save(server, PROMPT)
        metrics = server.metrics()
    assert ids(warm) == ids(cold) == hybrid.ref(PROMPT, 20) and trace(warm) == trace(cold)
    assert warm["meta_info"]["route"] == "disaggregated"
    assert (cached_tokens(cold), cached_tokens(warm)) == (0, 96)
    assert metrics["splitflash:tier_hit_tokens_total"] == 96
    assert metrics["splitflash:tier_loaded_bytes_total"] > 0


@pytest.mark.slow
def test_a_server_refuses_a_link_with_one_message(tiny, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    message = refusal("serve", "--port=0", *flags(tiny.settings | on_disk(tmp_path / "link")))
    assert "is a symbolic link" in message


def kill_in_mid_write(process, folder, rng):
    """Freeze the writer at random moments, until it is caught with a half-made file."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(rng.uniform(0, 0.003))
        process.suspend()
        threads = [psutil.Process(thread.id) for thread in process.threads()]
        while any(thread.status() != psutil.STATUS_STOPPED for thread in threads):
            time.sleep(0.0002)
        if entries(folder, ".part"):
            process.kill()
            return
        process.resume()
    raise AssertionError("the writer was never caught in mid-write")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_writers_killed_in_mid_write_change_no_answer_and_leave_nothing(model, tmp_path, request):
    settings = request.getfixturevalue(model).settings | AGGREGATED
    expected = outcome(serve(Rig(settings), PROMPT))
    max_bytes = 4 << 20  # so that later writers die while they evict
    settings |= on_disk(tmp_path, gib=max_bytes / 2**30)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.conftest", "tests.support.tiers"])  # slow to import
    rng = random.Random(0)
    hits = []
    for kill in range(NUM_KILLS):
        writer = context.Process(target=write_forever, args=(settings, PROMPT, f"{kill}-"))
        writer.start()
        try:
            kill_in_mid_write(psutil.Process(writer.pid), tmp_path, rng)
        finally:
            writer.kill()
            writer.join()
        assert writer.exitcode == -signal.SIGKILL and entries(tmp_path, ".part")
        assert sum(file.stat().st_size for file in entries(tmp_path, ".pa*")) <= max_bytes

        rig = Rig(settings, checked=False)
        assert not entries(tmp_path, ".part")
        for number in itertools.count():  # up to the first prompt that is not whole
            result = serve(rig, PROMPT, cache_salt=f"{kill}-{number}")
            assert outcome(result) == expected
            hits.append(result.prefill_stats.cached_tokens)
            if hits[-1] < 96:
                break
        assert rig.decode.status().tiers.damaged_pages == 0
    assert 96 in hits


@pytest.mark.slow
def test_a_really_full_or_read_only_disk_stops_nothing(tiny, tmp_path):
    """The server has a mount namespace of its own, with a disk of 256 KiB."""
    mount = f'mount -t tmpfs -o size=256k,mode=700 tmpfs {tmp_path} && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *COMMAND]
    settings = tiny.settings | AGGREGATED | on_disk(tmp_path) | {"kv_cache.max_tokens": 256}
    with Server(settings, command=command) as server:

        def run_beside_server(script):
            enter = ["nsenter", f"--target={server.process.pid}", "--user", "--mount"]
            return subprocess.run([*enter, "sh", "-c", script], capture_output=True).returncode

        def count_written_bytes(seeds):
            name = "splitflash:tier_written_bytes_total"
            before = server.metrics()[name]
            for prompt in (random_prompt(108, seed) for seed in seeds):
                assert ids(generate_and_save(server, prompt)) == tiny.ref(prompt, 20)
            return server.metrics()[name] - before

        assert count_written_bytes(range(6)) > 2 * 256 << 10  # new pages push old ones out
        assert run_beside_server(f"mount -o remount,ro {tmp_path}") == 0
        assert count_written_bytes([0, 5, 6]) == 0
        assert run_beside_server(f"mount -o remount,rw {tmp_path} && rm -r {tmp_path}/*") == 0
        assert run_beside_server(f"cat /dev/zero > {tmp_path}/filler") == 1
        assert count_written_bytes([0, 5, 7]) == 0
        assert run_beside_server(f"rm {tmp_path}/filler") == 0
        assert count_written_bytes([8]) > 0
        eventually(lambda: "No space left on device" in server.log)
        assert server.log.count("Read-only file system") == 1
        assert server.log.count("No space left on device") == 1
