"""deploy/router.sh keeps a router running while Ray is up. Stand-ins play the router and Ray."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.server import eventually, gone

SCRIPT = Path(__file__).parents[1] / "deploy/router.sh"

# On SIGTERM it drains for a moment, and records each further signal.
ROUTER = """#!/usr/bin/env bash
[ "$2" != --bad ] || { echo "error: no such option"; exit 2; }
trap 'echo TERM >>~/events; draining=1' TERM
echo $$ >>~/routers
echo "$SPLITFLASH_API_KEY $SPLITFLASH_ADMIN_KEY $2" >~/received
echo "INFO Serving a-model at http://0.0.0.0:8000/v1"
until [ "${draining:-}" ]; do sleep 0.05; done
sleep 0.5
echo drained >>~/events
"""


class Head:
    """A home folder, with the stand-ins on its PATH. Its `pgrep` finds only its own raylet."""

    def __init__(self, home):
        self.home = home
        self.raylet = subprocess.Popen(["sleep", "120"])
        pgrep = f"#!/bin/sh\nkill -0 {self.raylet.pid} 2>/dev/null && echo {self.raylet.pid}\n"
        for name, text in {"splitflash": ROUTER, "pgrep": pgrep}.items():
            (home / name).write_text(text)
            (home / name).chmod(0o755)

    def run(self, *arguments):
        env = {"HOME": str(self.home), "PATH": f"{self.home}:{os.environ['PATH']}"}
        return subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True)

    def words(self, name):
        return (self.home / name).read_text().split()

    def supervisor(self):
        return psutil.Process(int(*self.words(".splitflash.pid")))

    def stop_ray(self):
        self.raylet.kill()
        self.raylet.wait()


@pytest.fixture
def head(tmp_path):
    head = Head(tmp_path)
    yield head
    head.run("stop")
    head.stop_ray()


def test_stop_signals_the_router_once_and_waits_for_its_drain(head):
    assert head.run("start").returncode == 0
    assert "already running" in head.run("start").stderr
    assert head.run("stop").returncode == 0
    assert head.words("events") == ["TERM", "drained"]
    assert len(head.words("routers")) == 1


def test_a_router_that_dies_is_restarted_until_ray_stops(head):
    assert head.run("start").returncode == 0
    supervisor = head.supervisor()
    psutil.Process(int(*head.words("routers"))).kill()
    eventually(lambda: len(head.words("routers")) == 2, 30)

    head.stop_ray()
    eventually(lambda: gone(supervisor), 30)
    assert head.words("events") == ["TERM", "drained"]
    assert "Ray is not running" in head.run("start").stderr


def test_a_router_that_cannot_start_fails_the_command_and_is_not_retried(head):
    result = head.run("start", "--bad")
    assert result.returncode == 1
    assert "error: no such option" in result.stdout
    # Neither a supervisor nor the log's old lines are in the way of the next start.
    assert head.run("start").returncode == 0


def test_a_users_key_is_kept_and_the_missing_one_is_made(head):
    (head.home / ".splitflash.env").write_text("SPLITFLASH_API_KEY=mine")
    assert head.run("start", "--flag").returncode == 0
    api_key, admin_key, flag = head.words("received")
    assert (api_key, len(admin_key), flag) == ("mine", 64, "--flag")


def test_stop_leaves_a_process_alone_that_has_an_old_supervisors_pid(head):
    (head.home / ".splitflash.pid").write_text(str(head.raylet.pid))
    assert head.run("stop").returncode == 0
    with pytest.raises(subprocess.TimeoutExpired):
        head.raylet.wait(0.2)
