"""The tokenizer and the stop tokens come from all of a checkpoint's files."""

import json
import shutil

import pytest
import tokenizers

from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.models.checkpoint import Checkpoint
from splitflash.router.text.tokenizer import Tokenizer
from tests.models.test_checkpoint import mock_hub
from tests.support import vocabularies
from tests.support.checkpoints import EOS


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.model, tmp_path / "model")


def update_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def load_models(name):
    return find_models(load_config(flags={"model": str(name), "speculative.model": "none"}))


def test_the_eos_of_the_tokenizer_and_of_both_configs_all_stop_an_answer(folder):
    update_json(folder / "config.json", eos_token_id=10)
    update_json(folder / "generation_config.json", eos_token_id=[11, 12])
    assert load_models(folder).vocabulary.eos_token_ids == (EOS, 10, 11, 12)


def test_an_eos_that_the_model_cannot_generate_is_left_out(folder):
    update_json(folder / "config.json", vocab_size=259)
    update_json(folder / "tokenizer_config.json", eos_token="<|new|>")
    assert load_models(folder).vocabulary.eos_token_ids == (EOS,)


def test_a_missing_generation_config_is_named_unless_the_hub_has_none(folder, monkeypatch, caplog):
    load_models(folder)
    (folder / "generation_config.json").unlink()
    mock_hub(folder, monkeypatch)
    load_models("some/model")
    assert "generation_config.json" not in caplog.text

    load_models(folder)
    assert "no generation_config.json in its folder" in caplog.text

    cached = Checkpoint("some/model", folder, commit="commit")
    monkeypatch.setattr(Checkpoint, "find", lambda *_: cached)
    load_models("some/model")
    assert "no generation_config.json in the local cache" in caplog.text


def test_the_tokenizer_config_adds_tokens_but_does_not_change_the_rules(tmp_path):
    vocabularies.save_sentencepiece_tokenizer(tmp_path)
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    new_id = library.get_vocab_size()
    update_json(
        tmp_path / "tokenizer_config.json",
        added_tokens_decoder={new_id: {"content": "<turn>", "special": True, "normalized": False}},
        add_bos_token=False,
        add_eos_token=True,
        add_prefix_space=False,
        legacy=False,
        split_special_tokens=True,
    )
    tokenizer = Tokenizer(tmp_path)
    text = "Hello</s>the harbour"
    assert tokenizer.encode(text) == library.encode(text).ids
    assert tokenizer.encode("<turn>", add_special_tokens=False) == [new_id]


def test_a_folder_without_tokenizer_json_is_served_with_a_warning(tmp_path, caplog):
    vocabularies.save_byte_level_tokenizer(tmp_path)
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    library.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert Tokenizer(tmp_path).encode("the café") == library.encode("the café").ids
    assert "has no tokenizer.json" in caplog.text
