"""A server changes its drafter, weights and settings under traffic, and survives a bad update."""

import functools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import oracles
from tests.support.checkpoints import edited_copy, save_target
from tests.support.server import COMMAND, Server, eventually, gone, ids, refusal, streamed_ids
from tests.support.tiers import on_disk
from tests.support.updates import (
    ADMIN_KEY,
    NUM_ANSWER_TOKENS,
    PROMPTS,
    steady_traffic,
    with_a_wrong_shape,
    with_nan,
)

API_KEY = "sesame"
SETTINGS = {"prefill.threads": 1, "decode.threads": 1, "speculative.adaptive": False}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Give a model with the tokenizer and the shapes of `tiny`, but other weights."""
    folder = tmp_path_factory.mktemp("other")
    greedy = functools.cache(functools.partial(oracles.greedy, save_target(folder, seed=1)))
    return SimpleNamespace(model=str(folder), ref=lambda prompt, num: greedy(tuple(prompt), num))


class AdminServer(Server):
    """Has both keys, and sends both with each request."""

    def __init__(self, settings, *arguments):
        keys = {"SPLITFLASH_ADMIN_KEY": ADMIN_KEY, "SPLITFLASH_API_KEY": API_KEY}
        super().__init__(SETTINGS | settings, *arguments, env=keys)

    def __enter__(self):
        super().__enter__()
        self.http.headers.update({"Authorization": f"Bearer {API_KEY}", "X-Api-Key": ADMIN_KEY})
        return self

    def arguments(self, command, *flags):
        return [command, f"--url={self.url}", f"--admin-key={ADMIN_KEY}", *flags]

    def run_update(self, *flags, cwd=None):
        """Run `splitflash update`, which must succeed, and return what it prints."""
        command = [*COMMAND, *self.arguments("update", *flags)]
        return subprocess.check_output(command, text=True, cwd=cwd)

    def begin_update(self, settings, **options):
        response = self.http.post("/update", json={"settings": settings} | options)
        assert response.status_code == 200, response.text

    def wait_for_update(self):
        """Return the body of `GET /update`, once the update has ended."""
        eventually(lambda: not self.step(), 600)
        return self.http.get("/update").json()

    def update(self, settings, **options):
        self.begin_update(settings, **options)
        return self.wait_for_update()

    def generations(self):
        return [worker["generation"] for worker in self.workers()]

    def pids(self):
        return [worker["pid"] for worker in self.workers()]

    def drafter(self):
        return self.http.get("/status").json()["drafter"]

    def step(self):
        return self.http.get("/update").json()["step"] or ""


def room_for(num_workers):
    """Return settings under which this host's Ray has room for just so many workers."""
    num_cpus = len(os.sched_getaffinity(0))
    claim = {"CPU": 100 * num_cpus // num_workers / 100}
    return {"prefill.resources": claim, "decode.resources": claim}


def test_the_drafter_the_weights_and_a_broken_checkpoint_lose_no_request(tiny, other, tmp_path):
    assert all(tiny.ref(each, 8) != other.ref(each, 8) for each in PROMPTS)
    settings = on_disk(tmp_path / "tier") | {"speculative.model": "none"}
    with AdminServer(tiny.settings | settings) as server:
        assert server.drafter() is None
        first_workers = [psutil.Process(pid) for pid in server.pids()]

        with steady_traffic(server) as traffic:
            drafter = Path(tiny.draft)
            printed = server.run_update(f"--draft={drafter.name}", cwd=drafter.parent)
        assert "the same weights as before" in printed
        assert traffic.count_by_model(tiny=tiny)["tiny"] > 2 * len(PROMPTS)
        assert set(traffic.health_statuses) == {200}
        assert server.drafter() == {"method": "dflash", "model": tiny.draft}
        assert server.generate(PROMPTS[0], 20)["meta_info"]["spec_verify_ct"] > 0
        assert server.generations() == [1, 1]
        eventually(lambda: all(map(gone, first_workers)))

        pids = server.pids()
        with steady_traffic(server) as traffic:
            broken = with_a_wrong_shape(other.model, tmp_path / "broken")
            message = refusal(*server.arguments("update", broken))
        assert "model.norm.weight" in message
        assert message.endswith("The old deployment is serving.")
        assert traffic.count_by_model(tiny=tiny)["tiny"] > 2 * len(PROMPTS)
        assert set(traffic.health_statuses) == {200}
        assert server.pids() == pids

        with steady_traffic(server) as traffic:
            assert "new weights" in server.run_update(other.model)
        # The prompts repeat, so another model's page, from memory or disk, would change an answer.
        counts = traffic.count_by_model(tiny=tiny, other=other)
        assert min(counts.values()) >= len(PROMPTS), counts
        assert traffic.answers[-1].token_ids == other.ref(PROMPTS[-1], NUM_ANSWER_TOKENS)
        assert {answer.route for answer in traffic.answers} == {"disaggregated"}
        assert set(traffic.health_statuses) == {200}
        server.assert_clean()

        # What the flags have left out is as it was.
        (card,) = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["root"]) == (tiny.model, other.model)
        assert server.drafter()["model"] == tiny.draft
        assert server.workers()[0]["pages_total"] == 2048 // 16

        for pid in server.pids():
            assert not {API_KEY, ADMIN_KEY} & set(psutil.Process(pid).environ().values())
        for text in (server.log, server.http.get("/status").text, server.http.get("/update").text):
            assert API_KEY not in text
            assert ADMIN_KEY not in text


@pytest.mark.slow
def test_what_cannot_change_or_cannot_run_is_refused_and_changes_no_worker(tiny, other, tmp_path):
    with AdminServer(tiny.settings) as server:
        pids = server.pids()

        def refused(*flags):
            return refusal(*server.arguments("update", *flags))

        assert "cannot change port, router.policy" in refused(
            "--port=1", "--set=router.policy=round_robin"
        )
        assert "splitflash scale" in refused("--topology=1P2D")
        assert "cannot find the model" in refused(str(tmp_path / "nowhere"))
        assert "eos_token_id" in refused(edited_copy(other.model, tmp_path / "eos", eos_token_id=9))

        cut = Path(edited_copy(other.model, tmp_path / "cut"), "model.safetensors")
        os.truncate(cut, cut.stat().st_size // 2)
        assert re.search("cannot read .*No worker was changed", refused(str(cut.parent)))
        assert "NaN" in refused(with_nan(other.model, tmp_path / "nan"))

        assert "--admin-key" in refusal("update", f"--url={server.url}", "--admin-key=wrong")
        assert "--admin-key" in refusal("scale", "1P2D", f"--url={server.url}", "--api-key=sesame")
        assert subprocess.call([*COMMAND, *server.arguments("scale", "1P1D")]) == 0
        assert server.pids() == pids
        assert ids(server.generate(PROMPTS[0], 9, ignore_eos=True)) == tiny.ref(PROMPTS[0], 9)


@pytest.mark.slow
def test_a_long_answer_outlasts_the_drain_timeout_on_its_own_weights(tiny, other):
    settings = {
        "cluster.drain_timeout_s": 0.1,
        "cluster.stall_timeout_s": 300,
        "scheduler.max_running": 1,
    }
    with AdminServer(tiny.settings | settings, "--topology=aggregated") as server:
        (old_worker,) = map(psutil.Process, server.pids())
        # The list runs a prompt at a time. Frozen, its worker cannot finish before the update.
        prompts = PROMPTS * 2
        stream = server.stream(prompts, 400, ignore_eos=True, n=2)
        chunks = [next(stream)]
        old_worker.suspend()

        server.begin_update({"model": other.model})
        eventually(lambda: server.step().startswith("Draining"), 120)
        assert server.http.post("/update", json={}).status_code == 409
        assert server.http.post("/scale", json={"decode": 2}).status_code == 409
        eventually(lambda: [each["generation"] for each in server.ready()] == [1])
        assert ids(server.generate(PROMPTS[0], 200, ignore_eos=True)) == other.ref(PROMPTS[0], 200)
        old_worker.resume()

        chunks += stream
        for index in range(2 * len(prompts)):
            of_choice = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
            assert streamed_ids(of_choice) == tiny.ref(prompts[index // 2], 400)
        assert server.wait_for_update()["state"] == "succeeded"
        assert server.metrics()["splitflash:failovers_total"] == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_without_spare_room_workers_change_one_at_a_time_and_roll_back(tiny, other):
    with AdminServer(tiny.settings | room_for(3), "--topology=1P2D") as server:
        # A decode worker comes first, and passes. Only then does a prefill worker fail to start.
        server.begin_update({"model": other.model})
        with steady_traffic(server) as traffic:
            eventually(lambda: server.step().startswith("Starting 1 prefill"), 200)
            serving = set(server.pids())

            def find_starting_worker():
                actors = [each for each in server.family() if "WorkerActor" in title(each)]
                return next((each for each in actors if each.pid not in serving), None)

            eventually(find_starting_worker, 60).kill()
            progress = server.wait_for_update()
        assert progress["state"] == "failed"
        assert re.search("died as it started.*old deployment is serving", progress["error"], re.S)
        assert min(traffic.count_by_model(tiny=tiny, other=other).values()) > 0
        assert set(traffic.health_statuses) == {200}
        assert server.generations() == [0, 0, 0]
        assert traffic.answers[-1].token_ids == tiny.ref(PROMPTS[-1], NUM_ANSWER_TOKENS)

        with steady_traffic(server) as traffic:
            changes = {"model": other.model, "kv_cache.page_size": 32, "max_model_len": 256}
            assert server.update(changes)["state"] == "succeeded"
        assert min(traffic.count_by_model(tiny=tiny, other=other).values()) > 0
        assert set(traffic.health_statuses) == {200}
        assert server.generations() == [2, 2, 2]
        assert traffic.answers[-1].route == "disaggregated"
        assert server.post(PROMPTS[0], max_tokens=300).status_code == 400
        server.assert_clean()


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


@pytest.mark.slow
def test_the_only_decode_worker_borrows_the_room_of_the_only_prefill_worker(tiny, other):
    with AdminServer(tiny.settings | room_for(2)) as server:
        with steady_traffic(server) as traffic:
            assert server.update({"model": other.model})["state"] == "succeeded"
        assert min(traffic.count_by_model(tiny=tiny, other=other).values()) > 0
        assert set(traffic.health_statuses) == {200}
        assert {answer.route for answer in traffic.answers} == {"local", "disaggregated"}
        assert server.generations() == [1, 1]
        server.assert_clean()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_lone_worker_without_room_changes_only_if_requests_may_wait(tiny, other, tmp_path):
    with AdminServer(tiny.settings | room_for(1), "--topology=aggregated") as server:
        assert "--allow-pause" in refusal(*server.arguments("update", other.model))
        broken = with_a_wrong_shape(other.model, tmp_path)
        with steady_traffic(server) as traffic:
            progress = server.update({"model": broken}, allow_pause=True)
            assert progress["error"].endswith("The old deployment is serving.")
            server.run_update(other.model, "--allow-pause")
        assert min(traffic.count_by_model(tiny=tiny, other=other).values()) > 0
        assert set(traffic.health_statuses) == {200, 503}


@pytest.mark.slow
def test_a_request_without_max_tokens_waits_out_a_pause_that_lowers_the_length(tiny):
    settings = room_for(1) | {"decode.scheduler.max_running": 4}
    with AdminServer(tiny.settings | settings, "--topology=aggregated") as server:
        changes = {"max_model_len": 64, "scheduler.max_running": 8, "speculative.model": "ngram"}
        server.begin_update(changes, allow_pause=True)
        eventually(lambda: server.step().startswith("Starting"), 60)
        reply = server.generate(PROMPTS[0], None, ignore_eos=True)
        assert ids(reply) == tiny.ref(PROMPTS[0], 64 - len(PROMPTS[0]))
        summary = server.wait_for_update()["summary"]
        assert "the drafter ngram" in summary
        assert "stayed: decode.scheduler.max_running" in summary


@pytest.mark.slow
def test_files_replaced_in_place_serve_only_after_an_update(tiny, other, tmp_path):
    settings = {"model": edited_copy(tiny.model, tmp_path)}
    with AdminServer(tiny.settings | settings, "--topology=aggregated") as server:
        with steady_traffic(server) as traffic:
            shutil.copy(Path(other.model, "model.safetensors"), tmp_path)
            assert "other weights" in refusal(*server.arguments("scale", "--decode=2"))
        assert traffic.count_by_model(tiny=tiny)["tiny"] > 0

        with steady_traffic(server) as traffic:
            assert "new weights" in server.run_update()
        assert min(traffic.count_by_model(tiny=tiny, other=other).values()) > 0
        assert server.generations() == [1, 1]


@pytest.mark.slow
def test_an_update_outlives_its_client_and_an_old_worker_but_not_sigterm(tiny, other):
    with AdminServer(tiny.settings, "--topology=aggregated") as server:
        command = [*COMMAND, *server.arguments("update", "--draft=none")]
        with steady_traffic(server) as traffic, subprocess.Popen(command) as client:
            eventually(lambda: server.step().startswith("Starting"), 60)
            client.kill()
            os.kill(server.pids()[0], signal.SIGKILL)
            assert server.wait_for_update()["state"] == "succeeded"
        assert traffic.count_by_model(tiny=tiny)["tiny"] > 0
        assert server.generations() == [1]

        server.begin_update({"model": other.model})
        eventually(lambda: server.step().startswith("Starting"), 60)
        processes = server.family()
        stream = server.stream(PROMPTS[0], 500, ignore_eos=True)
        chunks = [next(stream)]
        server.process.terminate()
        assert streamed_ids([*chunks, *stream]) == tiny.ref(PROMPTS[0], 500)
        assert server.process.wait(60) == 0
        eventually(lambda: all(map(gone, processes)), 15)
        assert "Traceback" not in server.log
