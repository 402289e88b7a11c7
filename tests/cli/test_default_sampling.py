"""The server's own sampling defaults beat those of the checkpoint's generation_config.json."""

import json
import shutil

import pytest

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.config.load import load_config
from splitflash.errors import SetupError


def test_the_settings_beat_or_replace_the_checkpoints_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny.model, tmp_path / "model")
    published = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(published))

    def defaults(**keywords):
        config = load_config(flags={"model": str(folder), **keywords})
        models = find_models(config)
        model = served_model(config, models, resolve(config, models))
        sampling = model.default_sampling
        return sampling["temperature"], sampling["top_k"], model.default_max_tokens

    assert defaults(generation_config="auto") == (0.6, 20, 9)
    assert defaults(override_generation_config={"temperature": 0}) == (0, 20, 9)
    assert defaults(generation_config="vllm") == (1, 0, None)
    with pytest.raises(SetupError, match="default_sampling: top_p"):
        defaults(override_generation_config={"top_p": 2})
