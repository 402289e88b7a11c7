"""Provides the server that the tests of the HTTP API share."""

import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tiny):
    """Serve the tiny model as 1P1D, with a fixed number of draft tokens.

    The prefill worker's pool is smaller than the model's longest sequence, so it bounds prompts.
    """
    settings = {
        "speculative.adaptive": False,
        "served_model_name": "tiny",
        "prefill.kv_cache.max_tokens": 512,
        "scheduler.prefill_chunk": 48,
    }
    with Server(tiny.settings | settings) as server:
        yield server
