"""Whatever prevents a start gets one clear message and exit status 2, and a signal ends a start."""

import re
import shutil
import signal
import socket
import sys

import pytest

from splitflash import cli
from tests.support.checkpoints import edited_copy
from tests.support.server import Server, eventually, flags, gone, refusal


@pytest.fixture
def early_refusal(monkeypatch, capsys):
    """Give a function that runs `serve` in this process, and returns its one error message.

    That saves seconds of imports, but suits only a refusal that comes before Ray starts.
    """
    monkeypatch.setattr(cli, "configure_logging", lambda: None)  # it would outlast the test
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["splitflash", "serve", "--port=0", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        assert exit_info.value.code == 2
        (message,) = re.findall(r"^error: (.*)", capsys.readouterr().err, re.MULTILINE)
        return message

    return run


def test_a_missing_model_is_refused():
    message = refusal("serve", "--port=0", "--model=nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert "cannot find the model nobody/nothing" in message


def test_a_drafter_made_for_another_model_is_refused(early_refusal, tiny):
    assert "made for another model" in early_refusal(f"--draft={tiny.draft}")


def test_a_busy_port_is_refused(early_refusal):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"{port}: address already in use" in early_refusal(f"--port={port}")


def test_a_mistyped_setting_gets_a_suggestion(early_refusal):
    message = early_refusal("--set", "speculative.adaptve=false")
    assert "Did you mean speculative.adaptive?" in message


def test_a_ray_cluster_that_is_not_there_is_refused(early_refusal, tiny):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        message = early_refusal(f"--ray-address={address}", *flags(tiny.settings))
    assert "cannot join the Ray cluster" in message


def test_a_ray_without_a_patched_name_is_refused(early_refusal, tiny, monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    assert "has no ray._private.node.Node.start_api_server" in early_refusal(*flags(tiny.settings))


def test_settings_that_clash_are_refused_before_weights_load(early_refusal, tiny, tmp_path):
    shutil.copy(f"{tiny.model}/config.json", tmp_path)
    settings = tiny.settings | {"model": str(tmp_path), "transfer.draft_kv": "full"}
    dense = '--speculative-config={"decoding_type": "DFlash", "attention_backend": "VANILLA"}'
    assert "Set transfer.draft_kv=off" in early_refusal(dense, *flags(settings))


def test_workers_with_different_drafters_are_refused(tiny, tmp_path):
    other_drafter = edited_copy(tiny.draft, tmp_path, rms_norm_eps=0.01)
    settings = tiny.settings | {"prefill.speculative.model": other_drafter}
    assert "disagree on the draft's config" in refusal("serve", "--port=0", *flags(settings))


def test_an_unknown_ucx_transport_is_named(tiny):
    message = refusal("serve", "--port=0", *flags(tiny.settings), env={"UCX_TLS": "pigeon"})
    assert "UCX_TLS=pigeon" in message


def test_a_cluster_that_is_too_small_is_refused(tiny):
    settings = tiny.settings | {"decode.resources": {"big_memory": 1}}
    message = refusal("serve", "--port=0", *flags(settings))
    assert "no room for 1 decode worker. Each needs 0.1 CPU, 1 big_memory" in message


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_a_signal_while_ray_starts_leaves_no_process(tiny, stop_signal):
    server = Server(tiny.settings)
    try:
        eventually(lambda: len(server.family()) > 3, 120)
        processes = server.family()
        assert server.stop(stop_signal) == 0
        eventually(lambda: all(map(gone, processes)))
        assert "Traceback" not in server.log
    finally:
        server.__exit__()
