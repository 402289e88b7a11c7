"""An update keeps the settings that it leaves out, and refuses by name what cannot change."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from splitflash.assembly import next_models
from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model, worker_profile
from splitflash.cli.update import with_absolute_paths
from splitflash.config.changes import apply_changes, overruling_paths
from splitflash.config.load import given_settings, load_config
from splitflash.errors import SetupError
from tests.support.checkpoints import VOCAB, edited_copy

RUNNING = {
    "model": "org/model",
    "revision": "v1",
    "api_key": "sesame",
    "port": 9000,
    "chat_template_kwargs.enable_thinking": False,
    "speculative.model": "org/drafter",
    "speculative.revision": "v2",
    "speculative.method": "eagle3",
    "speculative.num_speculative_tokens": 3,
    "decode.speculative.model": "org/drafter",
    "decode.replicas": 2,
}
DRAFTER = ["speculative.model", "speculative.revision", "speculative.method"]


def after(changes, in_effect=None):
    return given_settings(apply_changes(load_config(flags=RUNNING), changes, in_effect or {}))


@pytest.mark.parametrize(
    ("changes", "dropped"),
    [
        ({}, []),
        (RUNNING, []),
        ({"scheduler.max_running": 4, "max_model_len": None}, []),
        ({"model": "org/model"}, []),
        ({"model": "org/other"}, ["revision"]),
        ({"speculative.revision": "v3"}, []),
        ({"speculative.model": "dflash"}, [*DRAFTER, "decode.speculative.model"]),
        ({"speculative.method": "ngram"}, [*DRAFTER, "decode.speculative.model"]),
    ],
)
def test_what_is_left_out_stays_unless_it_describes_a_replaced_checkpoint(changes, dropped):
    kept = {path: value for path, value in RUNNING.items() if path not in dropped}
    assert after(changes) == kept | changes


def test_a_roles_resources_are_replaced_as_a_whole():
    running = load_config(flags={"prefill.resources.a100": 1, "decode.resources.a100": 1})
    config = apply_changes(running, {"decode.resources.h100": 1}, {})
    assert (config.prefill.resources, config.decode.resources) == ({"a100": 1}, {"h100": 1})


@pytest.mark.parametrize(
    ("changes", "paths"),
    [
        ({"scheduler.max_running": 128}, ["decode.scheduler.max_running"]),
        ({"scheduler.max_running": 64}, []),
        ({"scheduler.max_running": 128, "decode.scheduler.max_running": 64}, []),
    ],
)
def test_a_kept_setting_of_a_role_is_named_if_it_hides_a_change(changes, paths):
    config = apply_changes(load_config(flags={"decode.scheduler.max_running": 64}), changes, {})
    assert overruling_paths(config, changes) == paths


def test_vllms_names_work_too():
    assert after({"--max-num-seqs": "4"})["scheduler.max_running"] == 4


def test_one_refusal_names_every_fixed_setting_and_no_value():
    changes = {
        "api_key": "secret",
        "port": 1,
        "router.policy": "round_robin",
        "chat_template_kwargs.enable_thinking": True,
        "prefill.replicas": 0,
    }
    with pytest.raises(SetupError) as refusal:
        after(changes)
    assert str(refusal.value).splitlines() == [
        "an update cannot change api_key, chat_template_kwargs, port, router.policy. "
        "That takes a restart.",
        "an update cannot change prefill.replicas. Use `splitflash scale`.",
    ]


def test_a_fixed_setting_may_repeat_the_value_in_effect():
    in_effect = {"device": "cpu", "decode.replicas": 5}
    assert after(in_effect | {"host": "127.0.0.1"}, in_effect) == RUNNING


def test_only_paths_that_exist_here_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    Path("chat.jinja").touch()
    paths = {
        "model": "here",
        "decode.speculative.model": "here",
        "chat_template": "chat.jinja",
        "kv_cache.disk_path": "to-be-made",
    }
    assert with_absolute_paths(paths) == {key: str(tmp_path / each) for key, each in paths.items()}
    others = {
        "model": "org/model",
        "speculative.model": "dflash",
        "revision": "here",
        "chat_template": "{{ messages }}" * 100,
        "kv_cache.disk_path": "~/cache",
    }
    assert with_absolute_paths(others) == others


def find_next(tiny, folder):
    running = find_models(load_config(flags={"model": tiny.model}))
    changes = {"model": str(folder)}
    return next_models.find_next_models(load_config(flags=changes), running, changes)


def swap_two_tokens(folder):
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))


def replace_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


@pytest.mark.parametrize(
    ("config", "edit", "name"),
    [
        ({}, swap_two_tokens, "tokenizer"),
        ({}, replace_template, "chat template"),
        ({"vocab_size": VOCAB + 4}, None, "vocab_size"),
        ({"eos_token_id": 9}, None, "eos_token_id"),
    ],
)
def test_a_model_that_reads_text_otherwise_is_refused_by_name(tiny, tmp_path, config, edit, name):
    edited_copy(tiny.model, tmp_path, **config)
    if edit:
        edit(tmp_path)
    with pytest.raises(SetupError, match=f"differs from the running model in its {name}"):
        find_next(tiny, tmp_path)


def test_a_tokenizer_that_makes_its_library_panic_is_refused(tiny, tmp_path):
    path = Path(edited_copy(tiny.model, tmp_path), "tokenizer.json")
    normalizer = {"type": "Precompiled", "precompiled_charsmap": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": normalizer}))
    with pytest.raises(SetupError, match="cannot load the tokenizer"):
        find_next(tiny, tmp_path)


@pytest.mark.parametrize(
    ("changes", "revisions"),
    [
        ({}, ("model-commit", "drafter-commit")),
        ({"speculative.model": "org/next"}, ("model-commit", None)),
        ({"model": "org/model"}, (None, "drafter-commit")),
    ],
)
def test_a_checkpoint_that_is_not_named_stays_at_its_commit(tiny, monkeypatch, changes, revisions):
    def on_the_hub(spec, commit):
        return replace(spec, checkpoint=replace(spec.checkpoint, commit=commit))

    local = find_models(load_config(flags=tiny.settings))
    drafters = {role: on_the_hub(each, "drafter-commit") for role, each in local.drafters.items()}
    running = replace(local, target=on_the_hub(local.target, "model-commit"), drafters=drafters)
    looked_up = []
    monkeypatch.setattr(next_models, "find_models", lambda each: looked_up.append(each) or local)
    next_models.find_next_models(load_config(flags=changes), running, changes)
    (config,) = looked_up
    assert (config.revision, config.role("decode").speculative.revision) == revisions


def test_the_weights_are_the_same_under_another_drafter_but_not_at_another_precision(
    tiny, tmp_path
):
    def weights(changes, fingerprint="a"):
        config = load_config(flags=tiny.settings | changes)
        deployment = resolve(config, find_models(config))
        return worker_profile(config, deployment, "decode", 0, fingerprint).weights

    copy = edited_copy(tiny.model, tmp_path / "copy")
    harmless = {"model": copy, "speculative.model": "none", "kv_cache.page_size": 32}
    assert weights({}) == weights(harmless)
    others = [
        weights({}, fingerprint="b"),
        weights({"dtype": "bfloat16"}),
        weights({"quantization": "int8"}),
        weights({"model": edited_copy(tiny.model, tmp_path / "eps", rms_norm_eps=0.1)}),
    ]
    assert weights({}) not in others


def test_lookups_alone_are_a_drafter_without_a_model(tiny):
    config = load_config(flags=tiny.settings | {"speculative.model": "ngram"})
    models = find_models(config)
    assert served_model(config, models, resolve(config, models)).drafter == ("ngram", None)
