"""A checkpoint is found in a folder, on the hub or in its cache, and little of it is fetched."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from splitflash.config.schema import DEFAULT_MODEL
from splitflash.errors import SetupError
from splitflash.models import checkpoint
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support.checkpoints import save_target


def test_only_the_needed_files_are_fetched(tmp_path, monkeypatch):
    hub = tmp_path / "hub"
    save_target(hub, shard_size="100KB")
    needed_names = {path.name for path in hub.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "vocab.json", "README.md"):
        (hub / name).write_text("large")
    cache = tmp_path / "commit"
    cache.mkdir()

    def download(repo, name, revision):
        (cache / name).write_bytes((hub / name).read_bytes())
        return str(cache / name)

    def list_files(repo, revision, timeout):
        siblings = [SimpleNamespace(rfilename=path.name) for path in hub.iterdir()]
        return SimpleNamespace(siblings=siblings)

    monkeypatch.setattr(checkpoint, "hf_hub_download", download)
    monkeypatch.setattr(checkpoint, "model_info", list_files)
    found = describe_model(Checkpoint.find("some/model")).checkpoint
    found.weight_files()
    found.tokenizer_folder()
    assert {path.name for path in cache.iterdir()} == needed_names

    # A worker may have no route to the hub, so it must ask for nothing that was fetched already.
    monkeypatch.setattr(checkpoint, "hf_hub_download", None)
    assert len(found.on_this_host().weight_files()) > 1


def test_a_file_that_is_missing_from_the_cache_asks_for_a_start_online(tmp_path):
    with pytest.raises(SetupError, match=r"in the local cache\. Start once online"):
        Checkpoint("some/model", tmp_path, commit="commit").weight_files()


def test_what_was_fetched_is_found_offline():
    found = describe_model(Checkpoint.find(DEFAULT_MODEL)).checkpoint
    expected_paths = [str(path) for path in (*found.weight_files(), found.tokenizer_folder())]
    script = (
        "from splitflash.models.checkpoint import Checkpoint\n"
        f"found = Checkpoint.find({DEFAULT_MODEL!r})\n"
        "print(*found.weight_files(), found.tokenizer_folder(), sep='\\n')"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=offline, text=True)
    assert printed.splitlines() == expected_paths


def test_a_path_that_holds_no_checkpoint_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        Checkpoint.find(str(tmp_path))
    with pytest.raises(SetupError, match="no such folder"):
        Checkpoint.find(str(tmp_path / "missing"))
