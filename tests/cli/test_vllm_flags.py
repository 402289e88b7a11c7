"""vLLM's command lines and config files give the right settings, or a refusal with its reason."""

import logging
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from splitflash.cli import app
from splitflash.cli.options import Flags
from splitflash.config.load import load_config
from splitflash.config.schema import Config
from splitflash.config.vllm_flags import RULES, SHORT_NAMES, Refused, Sets
from splitflash.errors import SetupError

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/from-vllm.md").read_text()


class Loaded(BaseException):
    """Stops a command once it has its config."""


@pytest.fixture
def config_of(monkeypatch):
    """Give a function that runs a command line up to the point where it has loaded its config."""
    load = Flags.load

    def load_and_stop(*arguments, **keywords):
        raise Loaded(load(*arguments, **keywords))

    def run(line) -> Config:
        with pytest.raises(Loaded) as loaded:
            app(shlex.split(line), standalone_mode=False)
        return loaded.value.args[0]

    monkeypatch.setattr(Flags, "load", load_and_stop)
    monkeypatch.delenv("SPLITFLASH_API_KEY", raising=False)
    return run


BOTH_ON_FOUR_RANKS = {"prefill.tensor_parallel": 4, "decode.tensor_parallel": 4}
MTP = {"speculative.method": "mtp", "speculative.num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [
        ("a/b", {"model": "a/b"}),
        ("--enforce-eager a/b --port 1", {"model": "a/b", "port": 1, "kernels.graphs": False}),
        ("--model a/b --served_model_name x_y", {"model": "a/b", "served_model_name": "x_y"}),
        ("-tp 4", BOTH_ON_FOUR_RANKS),
        ("--tensor_parallel_size=4", BOTH_ON_FOUR_RANKS),
        (
            "--set prefill.tensor_parallel=2 -tp 4",
            BOTH_ON_FOUR_RANKS | {"prefill.tensor_parallel": 2},
        ),
        ("-dp 3 --topology aggregated", {"decode.replicas": 3, "prefill.replicas": 0}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-model-len=25.6k", {"max_model_len": 25_600}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--dtype half", {"dtype": "float16"}),
        ("--gpu-memory-utilization 0.85", {"kv_cache.gpu_memory_fraction": 0.85}),
        ("--max-num-seqs 7 --max-num-seqs 9", {"scheduler.max_running": 9}),
        ("--max-num-batched-tokens 8K", {"scheduler.max_batch_tokens": 8192}),
        ("--long-prefill-token-threshold 0", {}),
        ("--block-size 64", {"kv_cache.page_size": 64}),
        ("--no-enable-prefix-caching", {"kv_cache.prefix_reuse": False}),
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", {"kv_cache.host_gib": 1.5}),
        ("--async-scheduling", {"scheduler.overlap": True}),
        ("--enable-auto-tool-choice --tool-call-parser openai", {"router.tool_format": "harmony"}),
        ("--tool-call-parser glm45 --reasoning-parser glm45", {"router.tool_format": "glm"}),
        ("--enable-reasoning --reasoning-parser deepseek_r1", {}),
        ("--generation-config vllm", {"default_sampling.from_checkpoint": False}),
        ("""--override-generation-config '{"top_k": 5}'""", {"default_sampling.top_k": 5}),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("""-sc '{"method": "mtp", "num_speculative_tokens": 2}'""", MTP),
        ("--speculative-config.method mtp --speculative-config.num_speculative_tokens=2", MTP),
        ("--spec-method mtp --spec-tokens 2", MTP),
        (
            """--allowed-origins '["http://a/"]' --allowed-origins http://b""",
            {"allowed_origins": ["http://a", "http://b"]},
        ),
        ("--api-key --seed", {"api_key": "--seed"}),
        ("-O3 -ep -cc.pass_config.x true --cudagraph-capture-sizes 1 2 -pp 1 --no-enable-lora", {}),
    ],
)
def test_flags_become_settings(config_of, arguments, settings):
    assert config_of(f"serve {arguments}").model_dump() == load_config(flags=settings).model_dump()


@pytest.mark.parametrize(
    "command",
    ["run-batch -iin -o out", "doctor", "bench acceptance", "bench transfer", "bench kernels"],
)
def test_every_command_with_a_model_takes_them(config_of, command):
    config = config_of(f"{command} a/b --max-num-seqs 3")
    assert (config.model, config.scheduler.max_running) == ("a/b", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--kv-cache-dtype fp8 -pp 2",
            "^--kv-cache-dtype: fp8 is not .*one of: auto.\n-pp: 2 is not",
        ),
        ("--quantization fp8", "should be int8 or int4"),
        ("--kv-offloading-backend lmcache", "kv_cache.disk_path"),
        ("--no-enable-auto-tool-choice", "always parsed"),
        ("--reasoning-parser granite", "granite is not supported"),
        ("--tool-call-parser pythonic", "pythonic's format"),
        ("--enable-lora --lora-modules a=b c=d", "Merge the adapter"),
        ("--max-num-seqs 0", "^--max-num-seqs: scheduler.max_running: should be greater"),
        ("--max-model-len 32kb", "max_model_len: should be a valid integer"),
        ("--max-model-len 1", "max_model_len: should be greater than or equal to 2"),
        ("--default-chat-template-kwargs {a:1}", "kwargs: not JSON"),
        ("--override-generation-config.seed 1", "keys of default_sampling are .*top_p"),
        ("--max-num-seqs --port 1", "--max-num-seqs needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("--max-num-seq 4", "Did you mean --max-num-seqs"),
        ("--gpu-memory-util 0.5", "Did you mean --gpu-memory-utilization"),
        ("--ubatch-size 4", "unknown flag --ubatch-size. .*from-vllm.md"),
        ("a/b --model c/d", "the model is given twice"),
        ("a/b --served-model-name x y", "--served-model-name is followed by one word too many"),
        ("--model a/b --api-key x secret", "^(?!.*secret)--api-key is followed by one word too"),
        ("-dp 4 --topology 2P2D", "Remove --data-parallel-size"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_the_reason(config_of, arguments, message):
    with pytest.raises(SetupError, match=message):
        config_of(f"serve {arguments}")


@pytest.mark.parametrize("arguments", ["-i a_b.jsonl", "-ia_b.jsonl", "--input_file=a_b.jsonl"])
def test_a_commands_own_flag_keeps_its_value(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    line = f"run-batch {arguments} -o out --url 127.0.0.1:9"
    with pytest.raises(SetupError, match=r"cannot read a_b\.jsonl"):
        app(line.split(), standalone_mode=False)


def test_the_log_names_a_flag_that_changes_nothing(config_of, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)
    with caplog.at_level(logging.INFO, "splitflash"):
        config_of("serve --swap-space 16")
    assert "--swap-space changes nothing here. A preempted request is recomputed." in caplog.text


def test_vllms_config_file_works_and_flags_beat_it(config_of, tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "model: a/b\nmax-model-len: 8K\ntensor-parallel-size: 4\nno-enable-prefix-caching: true\n"
        "max_num_seqs: 2\nstream-interval: 20\ndefault-chat-template-kwargs: {a: 1, b: 1}\n"
        "speculative-config: {method: mtp, num_speculative_tokens: 2}\nserved-model-name: [e]\n"
    )
    config = config_of(f"serve c/d --config {file} --max-num-seqs 5 --set chat_template_kwargs.b=2")
    expected = {
        "model": "c/d",
        "served_model_name": "e",
        "max_model_len": 8192,
        "kv_cache.prefix_reuse": False,
        "scheduler.max_running": 5,
        "chat_template_kwargs": {"a": 1, "b": 2},
    }
    assert config == load_config(flags=expected | BOTH_ON_FOUR_RANKS | MTP)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nkv-cache-dtype: fp8", "line 2: kv-cache-dtype: fp8 is not supported"),
        ("block-size: 8", "line 1: block-size: kv_cache.page_size: .*16"),
        ("block-size: 16\nkv_cache: {page_size: 32}", "line 2: kv_cache.page_size is already set"),
        ("enforce-eager: maybe", "line 1: enforce-eager: should be true or false"),
        ("max-num-seq: 1", "Did you mean max_num_seqs"),
    ],
)
def test_a_bad_key_of_vllms_gets_its_line(tmp_path, text, message):
    file = tmp_path / "vllm.yaml"
    file.write_text(text)
    with pytest.raises(SetupError, match=message):
        load_config(file)


@pytest.mark.parametrize(
    "command",
    [
        "",
        "serve",
        "chat",
        "run-batch",
        "status",
        "scale",
        "doctor",
        "train-draft",
        "bench",
        "bench serve",
        "bench kernels",
    ],
)
def test_h_shows_help_everywhere(command):
    result = CliRunner().invoke(app, [*command.split(), "-h"])
    assert (result.exit_code, "Usage:" in result.output) == (0, True)


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(app, ["--version"]).output == f"splitflash {project['version']}\n"


def test_the_manual_has_every_rule():
    rows = [line for line in MANUAL.splitlines() if line.startswith("| `--")]
    for rule in RULES:
        for usage in rule.flags:
            name = usage.split()[0]
            row = next(row for row in rows if f"`{name}`" in row.split("|")[1])
            if not isinstance(rule, Sets):
                assert rule.reason in row
            if isinstance(rule, Refused):
                assert all(f"`{value}`" in row for value in set(rule.unless) - {"true", "false"})
    for short_name, name in SHORT_NAMES.items():
        assert f"`{name}` (`{short_name}`)" in MANUAL


def test_the_manuals_tool_parsers_give_its_formats(config_of):
    table = MANUAL.partition("### Tool call parsers")[2].partition("\n## ")[0]
    _, *rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", table, re.MULTILINE)
    assert rows
    for parsers, tool_format in rows:
        for parser in parsers.split("`, `"):
            assert config_of(f"serve --tool-call-parser {parser}").router.tool_format == tool_format
