"""Which key opens /update and /scale, on servers with either key, both or none."""

from unittest import mock

import httpx
import pytest
from typer.testing import CliRunner

from splitflash.cli import app
from splitflash.client import Client, RefusedError
from splitflash.config.load import load_config
from splitflash.errors import SetupError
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


@pytest.mark.parametrize(
    ("server", "key"),
    [
        ({"admin_key": "admin\n"}, "admin"),
        ({"admin_key": "admin"}, "admin\r\n"),
        ({"admin_key": "ключ-à"}, "ключ-à"),
    ],
    indirect=["server"],
)
def test_a_key_works_with_a_line_break_at_its_end_and_in_any_alphabet(server, key):
    assert Client(server.url, None, key).json("/update") == {}


@pytest.mark.parametrize("name", BOTH)
def test_a_blank_key_is_refused(name):
    with pytest.raises(SetupError, match="cannot be blank"):
        HttpServer(load_config(flags={"port": 0, name: " \n"}), Keys.generate(), on_gone=print)


@pytest.mark.parametrize(
    "line",
    ["admin_key: [secret]", "api-key: [secret, b]", "admin_key: *secret", "api_key: !secret"],
)
def test_no_error_about_a_config_file_quotes_a_key(tmp_path, line):
    file = tmp_path / "config.yaml"
    file.write_text(f"port: 1\n{line}\n")
    with pytest.raises(SetupError, match="line 2") as refusal:
        load_config(file)
    assert "secret" not in str(refusal.value).removeprefix(str(file))


@pytest.mark.parametrize("server", [BOTH], indirect=True)
def test_no_error_of_the_client_quotes_a_key(server):
    with pytest.raises(SetupError, match=r"^a key cannot have a line break in it$"):
        Client(server.url, None, "sec\nret").json("/update")


@pytest.mark.parametrize("server", [BOTH], indirect=True)
def test_update_finds_its_server_and_its_key_in_the_config_file(server, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(f"port: {httpx.URL(server.url).port}\r\nadmin-key: admin\r\n", "utf-16")
    # A client that ignored the file's port must fail here, and call no other server.
    with mock.patch("splitflash.cli.update.Client", wraps=Client) as client:
        client.side_effect = lambda url, *_: mock.DEFAULT if url == server.url else pytest.fail(url)
        result = CliRunner().invoke(app, ["update", f"--config={file}", "--no-wait"])
    assert result.exit_code == 0, result.exception
    server._state.updater.begin.assert_called_once()


@pytest.mark.parametrize("server", [{"api_key": "api"}], indirect=True)
def test_update_hears_that_updates_are_off_with_the_api_key_from_the_environment(server):
    keys = {"SPLITFLASH_API_KEY": "api", "SPLITFLASH_ADMIN_KEY": ""}
    result = CliRunner().invoke(app, ["update", f"--url={server.url}"], env=keys)
    assert "Updates are off" in str(result.exception)
