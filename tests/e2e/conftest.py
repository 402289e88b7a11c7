import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tiny):
    """1P1D over the tiny model, at fixed K. Prefill's pool is smaller than the longest prompt."""
    settings = {
        "speculative.adaptive": False,
        "served_model_name": "tiny",
        "prefill.kv_cache.max_tokens": 512,
        "scheduler.prefill_chunk": 48,
    }
    with Server(tiny.settings | settings) as server:
        yield server
