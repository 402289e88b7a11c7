"""Provides the router that the tests of the HTTP APIs share."""

import pytest

from tests.support.scripted_router import scripted_router


@pytest.fixture(scope="module")
def _running_router(tiny, tmp_path_factory):
    settings = {"allowed_origins": ["https://app.example"]}
    with scripted_router(tiny.model, tmp_path_factory.mktemp("router"), settings) as router:
        yield router


@pytest.fixture
def api(_running_router):
    """Give a `ScriptedRouter` whose model says "Hi."."""
    _running_router.say("Hi.")
    return _running_router
