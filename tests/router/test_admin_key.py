"""Which key opens /update and /scale, on servers with either key, both or none."""

from unittest import mock

import httpx
import pytest

from splitflash.client import Client, RefusedError
from splitflash.config.load import load_config
from splitflash.router.server import HttpServer
from splitflash.wire import Keys

CALLS = [("POST", "/update"), ("GET", "/update"), ("POST", "/scale"), ("GET", "/scale")]
BOTH = {"api_key": "api", "admin_key": "admin"}


@pytest.fixture
def server(request):
    config = load_config(flags={"port": 0} | request.param)
    with HttpServer(config, Keys.generate(), on_gone=print) as server:
        cluster = mock.Mock(**{"progress.return_value": {}, "begin.return_value": {}})
        server._state.scaler = server._state.updater = cluster
        yield server


@pytest.mark.parametrize(
    ("server", "statuses_by_key"),
    [
        ({}, {"none": [403, 403, 200, 200]}),
        ({"api_key": "api"}, {"api": [403, 403, 200, 200], "admin": [401] * 4}),
        ({"admin_key": "admin"}, {"admin": [200] * 4, "admi": [401, 401, 401, 200]}),
        (BOTH, {"admin": [200] * 4, "api": [401, 401, 401, 200], "none": [401] * 4}),
    ],
    indirect=["server"],
)
def test_each_key_opens_only_its_own_routes(server, statuses_by_key):
    for key, expected in statuses_by_key.items():
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
            assert [http.request(*call, json={}).status_code for call in CALLS] == expected


@pytest.mark.parametrize("server", [BOTH], indirect=True)
def test_the_admin_key_is_no_api_key_and_a_refusal_names_the_flag(server):
    with pytest.raises(RefusedError, match="--api-key"):
        Client(server.url, None, "admin").json("/status")
    for client in (Client(server.url, "api"), Client(server.url, None, "wrong")):
        with pytest.raises(RefusedError, match="--admin-key"):
            client.json("/scale", {})


@pytest.mark.parametrize("server", [{"api_key": "api"}, {"admin_key": "admin"}], indirect=True)
def test_a_client_with_both_keys_can_scale_a_server_that_has_one(server):
    assert Client(server.url, "api", "admin").json("/scale", {"decode": 2}) == {}
