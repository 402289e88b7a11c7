"""Settings come from a file and from flags, and a bad one gets a message that helps."""

from pathlib import Path

import pytest

from splitflash.config.load import (
    load_config,
    override,
    parse_assignment,
    parse_topology,
    setting_paths,
)
from splitflash.errors import SetupError

YAML_TEXT = (
    "model: a/b\n\nspeculative:\n  model: none  # café\nkv_cache: {page_size: 64}\nrouter:\n"
)


def load_text(tmp_path, text, flags=None, encoding="utf-8"):
    file = tmp_path / "config.yaml"
    file.write_bytes(text.encode(encoding))
    return load_config(file, flags)


def test_flags_beat_the_file_and_a_role_beats_the_shared_setting(tmp_path):
    flags = {"model": "c/d", "decode.kv_cache.max_tokens": 100, "kv_cache.max_tokens": 7}
    config = load_text(tmp_path, YAML_TEXT, flags)
    assert config.model == "c/d"
    prefill_cache = config.role("prefill").kv_cache
    decode_cache = config.role("decode").kv_cache
    assert prefill_cache.page_size == decode_cache.page_size == 64
    assert prefill_cache.max_tokens == 7
    assert decode_cache.max_tokens == 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, encoding):
    saved = load_text(tmp_path, YAML_TEXT.replace("\n", "\r\n"), encoding=encoding)
    assert saved == load_text(tmp_path, YAML_TEXT)


@pytest.mark.parametrize("text", ["0123", "1.10", "12:30", "0x1f", "1_000", "2025-01-31", "42"])
def test_a_name_that_looks_like_a_number_stays_as_typed(tmp_path, text):
    assert load_text(tmp_path, f"api_key: {text}").api_key == text
    assert load_config(flags=parse_assignment(f"revision={text}")).revision == text


def test_numbers_are_decimal(tmp_path):
    config = load_text(tmp_path, "port: 0100\nmax_model_len: 8_192\ntransfer: {timeout_s: 2.50}")
    assert config.port == 100
    assert config.max_model_len == 8192
    assert config.transfer.timeout_s == 2.5


def test_no_break_spaces_are_spaces(tmp_path):
    assert load_text(tmp_path, YAML_TEXT.replace(" ", "\xa0")) == load_text(tmp_path, YAML_TEXT)


@pytest.mark.parametrize("word", ["off", "'off'", "none", '"none"', "None"])
def test_off_and_none_mean_the_same_quoted_or_not(word):
    flags = parse_assignment(f"transfer.draft_kv={word}")
    config = load_config(flags=flags | parse_assignment(f"speculative.model={word}"))
    assert config.transfer.draft_kv == "off"
    assert config.speculative.model == "none"


def test_a_role_can_be_pinned_by_a_nodes_address(tmp_path):
    resources = {"node:192.0.2.11": 0.01}
    config = load_text(tmp_path, "decode:\n  resources: {'node:192.0.2.11': 0.01}")
    assert config.decode.resources == resources
    assert override(config, {"port": 1}).decode.resources == resources


@pytest.mark.parametrize("word", ["off", "none", "None", "null"])
def test_none_is_neither_a_folder_nor_an_admin_key(tmp_path, word):
    config = load_text(tmp_path, f"admin_key: {word}\nkv_cache: {{disk_path: {word}}}")
    assert (config.admin_key, config.kv_cache.disk_path) == (None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: x\nkv_cache:\n  page_sise: 16", "line 3: unknown.*mean kv_cache.page_size"),
        ("page_size: 16", "line 1: unknown.*mean .*page_size"),
        ("sheduler: {max_running: 2}", "mean scheduler"),
        ("kv_cache: 16", "kv_cache is a section"),
        ("\nkv_cache: {page_size: 8}", "line 2: kv_cache.page_size: .*16"),
        ("scheduler: {max_running: yes}", "should be a number"),
        ("scheduler: {overlap: maybe}", "'auto', or should be a valid boolean"),
        ("dtype: int8", "dtype: should be 'auto'"),
        ("port: 1\nport: 2", "line 2: port is already set on line 1"),
        ("kv_cache:\n\tpage_size: 16", "line 2: .*not tabs"),
        ("- model", "expected `key: value`"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(SetupError, match=f"config.yaml.*{message}"):
        load_text(tmp_path, text)


def test_resources_from_the_file_and_from_flags_are_merged(tmp_path):
    config = load_text(tmp_path, "decode: {resources: {fast: 1}}", {"decode.resources.big": 0.5})
    assert config.decode.resources == {"fast": 1, "big": 0.5}


@pytest.mark.parametrize("text", ["20000-20100", "[20000, 20100]"])
def test_a_port_range_is_text_or_a_list(tmp_path, text):
    config = load_text(tmp_path, f"cluster:\n  port_range: {text}")
    assert config.cluster.port_range == (20000, 20100)


@pytest.mark.parametrize(
    "port_range", ["20100-20000", "20000", "0-10", "1-65536", "a-b", [1, 2, 3]]
)
def test_a_bad_port_range_is_refused(port_range):
    with pytest.raises(SetupError, match="should be a range of ports"):
        load_config(flags={"cluster.port_range": port_range})


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        ("http://localhost:3000/", ["http://localhost:3000"]),
        (
            ["HTTPS://App.Example:443", "http://[::1]:443"],
            ["https://app.example", "http://[::1]:443"],
        ),
        (['["*", "tauri://localhost"]', "http://a:80"], ["*", "tauri://localhost", "http://a"]),
        (None, []),
    ],
)
def test_origins_are_spelled_as_a_browser_sends_them(given, origins):
    assert load_config(flags={"allowed_origins": given}).allowed_origins == origins


@pytest.mark.parametrize(
    "origin",
    ["", "localhost:3000", "http://a/chat", "https://*.example", "http://a,http://b", "[http://a]"],
)
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(SetupError, match=r"allowed_origins: .* should be"):
        load_config(flags={"allowed_origins": [origin]})


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    # A path of three parts is a role's override of a shared setting.
    paths = [path for path in setting_paths() if path.count(".") < 2]
    assert [path for path in paths if f"`{path}`" not in manual] == []


def test_a_topology_sets_the_roles():
    assert load_config(flags=parse_topology("aggregated")).roles == ("decode",)
    assert load_config(flags=parse_topology("1P1D")).roles == ("prefill", "decode")
    with pytest.raises(SetupError, match="--topology"):
        parse_topology("both")
