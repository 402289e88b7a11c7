"""A checkpoint is found in a folder, on the hub or in its cache, and little of it is fetched."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from splitflash.config.schema import DEFAULT_MODEL
from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models import checkpoint
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.weights import Weights
from tests.support.checkpoints import save_target


def mock_hub(hub, monkeypatch):
    """Serve the folder `hub` as every repository, and return the folder that caches its files."""
    cache = hub.parent / "commit"
    cache.mkdir()

    def download(repo, name, revision):
        (cache / name).write_bytes((hub / name).read_bytes())
        return str(cache / name)

    def list_files(repo, revision, timeout):
        siblings = [SimpleNamespace(rfilename=path.name) for path in hub.iterdir()]
        return SimpleNamespace(siblings=siblings)

    monkeypatch.setattr(checkpoint, "hf_hub_download", download)
    monkeypatch.setattr(checkpoint, "model_info", list_files)
    return cache


def open_weights(name):
    return Weights(Checkpoint.find(str(name)), ReferenceKernels(), torch.float32, "cpu")


def test_only_the_needed_files_are_fetched(tmp_path, monkeypatch):
    hub = tmp_path / "hub"
    save_target(hub, shard_size="100KB")
    needed_names = {path.name for path in hub.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "vocab.json", "README.md"):
        (hub / name).write_text("large")
    cache = mock_hub(hub, monkeypatch)
    found = describe_model(Checkpoint.find("some/model")).checkpoint
    found.weight_files()
    found.tokenizer_folder()
    assert {path.name for path in cache.iterdir()} == needed_names

    # A worker may have no route to the hub, so it must ask for nothing that was fetched already.
    monkeypatch.setattr(checkpoint, "hf_hub_download", None)
    assert len(found.on_this_host().weight_files()) > 1


@pytest.mark.parametrize("is_sharded", [False, True])
def test_pytorch_model_bin_is_fetched_if_there_are_no_safetensors(
    tmp_path, monkeypatch, is_sharded
):
    hub = tmp_path / "hub"
    hub.mkdir()
    (hub / "config.json").write_text("{}")
    tensors = {"a": torch.randn(3), "b": torch.randn(3)}
    if is_sharded:
        for name, tensor in tensors.items():
            torch.save({name: tensor}, hub / f"{name}.bin")
        index = {"weight_map": {name: f"{name}.bin" for name in tensors}}
        (hub / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    else:
        torch.save(tensors, hub / "pytorch_model.bin")
    needed_names = {path.name for path in hub.iterdir()}
    (hub / "training_args.bin").write_text("large")
    cache = mock_hub(hub, monkeypatch)

    weights = open_weights("some/drafter")
    for name, tensor in tensors.items():
        assert torch.equal(weights.tensor(name, 3), tensor)
    assert {path.name for path in cache.iterdir()} == needed_names


class MakesFolder:
    """Makes a folder if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_pytorch_model_bin_runs(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    torch.save({"a": MakesFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="objects other than tensors"):
        open_weights(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "num_bytes"),
    [
        ({"a": torch.ones(3)}, 0),
        ({"a": torch.ones(3)}, 200),
        ({"module": {"a": torch.ones(3)}}, None),
        (torch.ones(3), None),
    ],
)
def test_a_pytorch_model_bin_that_is_no_whole_state_dict_is_refused(tmp_path, content, num_bytes):
    (tmp_path / "config.json").write_text("{}")
    path = tmp_path / "pytorch_model.bin"
    torch.save(content, path)
    path.write_bytes(path.read_bytes()[:num_bytes])
    with pytest.raises(SetupError, match=r"cannot read .*pytorch_model\.bin: \w"):
        open_weights(tmp_path)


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
