"""What stands in the way of a start gets one clear message, and exit status 2."""

import shutil
import signal
import socket

import pytest

from tests.support.checkpoints import edited_copy
from tests.support.server import Server, eventually, flags, gone, refusal


def test_a_missing_model():
    message = refusal("serve", "--port=0", "--model=nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert "cannot find the model nobody/nothing" in message


def test_a_drafter_made_for_another_model(tiny):
    assert "made for another model" in refusal("serve", "--port=0", f"--draft={tiny.draft}")


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"{port}: address already in use" in refusal("serve", f"--port={port}")


def test_a_mistyped_key():
    message = refusal("serve", "--set", "speculative.adaptve=false")
    assert "Did you mean speculative.adaptive?" in message


def test_a_ray_cluster_that_is_not_there(tiny):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"--ray-address=127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot join the Ray cluster" in refusal(
            "serve", "--port=0", address, *flags(tiny.settings)
        )


def test_g2_real_workers_that_disagree(tiny, tmp_path):
    other = edited_copy(tiny.draft, tmp_path, rms_norm_eps=0.01)
    settings = tiny.settings | {"prefill.speculative.model": other}
    assert "disagree on the draft's config" in refusal("serve", "--port=0", *flags(settings))


def test_a_clash_is_refused_before_weights_load(tiny, tmp_path):
    shutil.copy(f"{tiny.model}/config.json", tmp_path)
    settings = tiny.settings | {"model": str(tmp_path), "transfer.draft_kv": "full"}
    dense = '--speculative-config={"decoding_type": "DFlash", "attention_backend": "VANILLA"}'
    assert "Set transfer.draft_kv=off" in refusal("serve", "--port=0", dense, *flags(settings))


def test_g3_a_nonsense_transport(tiny):
    message = refusal("serve", "--port=0", *flags(tiny.settings), env={"UCX_TLS": "pigeon"})
    assert "UCX_TLS=pigeon" in message


def test_a_cluster_that_is_too_small(tiny):
    settings = tiny.settings | {"decode.resources": {"big_memory": 1}}
    message = refusal("serve", "--port=0", *flags(settings))
    assert "no room for 1 decode worker. Each needs 0.1 CPU, 1 big_memory" in message


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_ray_starts(tiny, number):
    server = Server(tiny.settings)
    try:
        eventually(lambda: len(server.family()) > 3, 60)
        family = server.family()
        assert server.stop(number) == 0
        eventually(lambda: all(map(gone, family)))
        assert "Traceback" not in server.log
    finally:
        server.__exit__()
