"""A real server keeps its files and gives back its memory under a flood of clients."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.server import eventually, raw_completion_request


def test_1100_silent_connections_leave_files_for_probes_requests_and_workers(server):
    own_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    router = psutil.Process(server.process.pid)
    router_limit = router.rlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, own_limit)
        stack.callback(router.rlimit, resource.RLIMIT_NOFILE, router_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(own_limit[0], 2048), own_limit[1]))
        router.rlimit(resource.RLIMIT_NOFILE, (1024, router_limit[1]))
        for _ in range(1100):
            stack.enter_context(server.connect())

        newcomer = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False))
        assert newcomer.get("/health").status_code == 200
        assert newcomer.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert router.num_fds() < 1024 - 100
    assert "Open files are running short" in server.log


@pytest.mark.slow
def test_the_router_gives_back_the_memory_of_120_large_bodies(server):
    request = raw_completion_request({"prompt": "a" * 8_000_000})
    router = psutil.Process(server.process.pid)
    bytes_before = router.memory_info().rss

    def send(_):
        with server.connect() as client:
            client.sendall(request)
            return client.recv(12)

    with ThreadPoolExecutor(120) as pool:
        assert set(pool.map(send, range(120))) == {b"HTTP/1.1 400"}
    assert eventually(lambda: router.memory_info().rss < bytes_before + 100e6)
