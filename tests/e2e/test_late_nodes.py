"""A router that starts before its GPU nodes waits for them. Their GPUs are only declared."""

import pytest
import torch

from tests.support.ray_start import LOOPBACK_ENV, ray_head, ray_node
from tests.support.server import Server, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers' refusal shows their device")
def test_auto_takes_the_gpus_of_a_node_that_joins_later(tiny):
    with ray_head() as address:
        settings = tiny.settings | {
            "device": "auto",
            "cluster.ray_address": address,
            "cluster.placement_timeout_s": 300,
            "prefill.replicas": 0,
            "decode.tensor_parallel": 2,
            "decode.resources": {"decode": 1},
        }
        server = Server(settings, env=LOOPBACK_ENV)
        try:
            eventually(lambda: "Waiting for nodes" in server.log, 120)
            with ray_node(f"--address={address}", "--num-gpus=2", '--resources={"decode": 1}'):
                assert server.process.wait(180) == 2
            assert "the device is cuda, but torch sees no GPU" in server.log
        finally:
            server.__exit__()
