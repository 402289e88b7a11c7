"""Finds a checkpoint in a folder or on the Hugging Face hub, and fetches only the files needed."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from splitflash.errors import SetupError
from splitflash.textfile import read_text

log = logging.getLogger(__name__)

_HUB_TIMEOUT_S = 15
# The weights are in the first of these files that exists, or in the shards that its index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX_SUFFIX = ".index.json"
_MTP_FILE = "mtp.safetensors"  # ModelOpt may leave it out of the index
_TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SLOW_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


@dataclass(frozen=True)
class Checkpoint:
    """Gives the files of a model or a drafter. One on the hub is pinned to a commit."""

    name: str  # as the user typed it
    folder: Path
    commit: str | None = None  # a local folder has none
    # The hub's files are listed once, so that no request probes for a file that is not there.
    hub_files: frozenset[str] = frozenset()
    # Text does not pass through these modules, such as a vision tower. Their tensors are left out.
    unused_modules: tuple[str, ...] = ()

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """Look for a folder, then on the hub, and then in the hub's local cache."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise SetupError(f"{name} is not a checkpoint: the folder has no config.json")
            return cls(name, folder.resolve())

        # In the hub's cache, a snapshot's folder is named for its commit.
        try:
            siblings = model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S).siblings or []
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
            hub_files = frozenset(sibling.rfilename for sibling in siblings)
            return cls(name, folder, commit=folder.name, hub_files=hub_files)
        except Exception as error:  # the hub's client passes on those of its HTTP library
            reason = _explain_hub_error(error, revision)
            is_offline = isinstance(error, OfflineModeIsEnabled)

        try:
            config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        except (OSError, ValueError):
            raise SetupError(f"cannot find the model {name}: {reason}") from None
        if not is_offline:
            log.warning("Using what is cached of %s: %s", name, reason)
        folder = Path(config).parent
        return cls(name, folder, commit=folder.name)

    def on_this_host(self) -> Self:
        """Return the same checkpoint for a worker, whose host may not be the one that found it."""
        if self.folder.is_dir():
            return self
        if self.commit is None:
            raise SetupError(f"{self.folder} must exist on every host that runs a worker")
        return replace(self.find(self.name, self.commit), unused_modules=self.unused_modules)

    def has_file(self, name: str) -> bool:
        """Tell whether there is such a file, without fetching it."""
        return name in self.hub_files or (self.folder / name).is_file()

    def file(self, name: str) -> Path | None:
        """Return a file's path, after fetching it if need be, or None if there is no such file."""
        path = self.folder / name
        if path.is_file():
            return path
        if name not in self.hub_files:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise SetupError(f"cannot download {name} of {self.name}: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """Return a JSON file's object, or an empty one if there is no such file."""
        path = self.file(name)
        if path is None:
            return {}
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path}: expected a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Fetch the files that hold any weight that is used, and return their paths."""
        shards = {shard for tensor, shard in self._weight_map().items() if self.uses(tensor)}
        names = sorted(shards) or [self._weight_file_name()]
        if self.has_file(_MTP_FILE):
            names.append(_MTP_FILE)
        return [self._required_file(name) for name in names]

    def uses(self, tensor_name: str) -> bool:
        return not any(tensor_name.startswith(f"{module}.") for module in self.unused_modules)

    def index_rules_out(self, tensor_name: str) -> bool:
        """Tell whether the index alone shows that a tensor is missing. No weights are fetched."""
        if self.has_file(_MTP_FILE):
            return False
        weight_map = self._weight_map()
        return bool(weight_map) and tensor_name not in weight_map

    def tokenizer_folder(self) -> Path:
        """Fetch the tokenizer's files, and return the folder that holds them."""
        if self.file("tokenizer.json") is None:
            slow_tokenizer_paths = [self.file(name) for name in _SLOW_TOKENIZER_FILES]
            if not any(slow_tokenizer_paths):
                raise self._missing_file_error("tokenizer.json")
        for name in _TOKENIZER_CONFIG_FILES:
            self.file(name)
        return self.folder

    def unsupported(self, key: str, value: object) -> SetupError:
        """Return the error that refuses a value in this checkpoint's config."""
        return SetupError(f"{self.name} sets {key} to {value!r}, which is not supported")

    def _weight_file_name(self) -> str:
        """Return the name that the weights' file has, or would have if it were not in shards."""
        for name in _WEIGHT_FILES:
            if self.has_file(name) or self.has_file(name + _INDEX_SUFFIX):
                return name
        return self._auto_gptq_file_name() or _WEIGHT_FILES[0]

    def _auto_gptq_file_name(self) -> str | None:
        """Return the weights' file of AutoGPTQ, which names it for the scheme, if there is one."""
        config = self.json("quantize_config.json")
        default_stem = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
        stem = config.get("model_file_base_name") or default_stem
        for name in (f"{stem}.safetensors", f"{stem}.bin"):
            if self.has_file(name) or self.has_file(name + _INDEX_SUFFIX):
                return name
        return None

    def _weight_map(self) -> dict[str, str]:
        """Return each tensor's file by the index. It is empty if all weights are in one file."""
        name = self._weight_file_name()
        if self.has_file(name):
            return {}
        return dict(self.json(name + _INDEX_SUFFIX).get("weight_map", {}))

    def _required_file(self, name: str) -> Path:
        path = self.file(name)
        if path is None:
            raise self._missing_file_error(name)
        return path

    def _missing_file_error(self, name: str) -> SetupError:
        message = f"{self.name} lacks {name}"
        if self.commit and not self.hub_files:  # it was found only in the cache
            message += " in the local cache. Start once online, without HF_HUB_OFFLINE."
        return SetupError(message)


def _explain_hub_error(error: Exception, revision: str | None) -> str:
    match error:
        case HFValidationError():
            return "there is no such folder, and it is not a hub id"
        case GatedRepoError():
            return "it is gated. Accept its terms on the hub, and set HF_TOKEN."
        case RevisionNotFoundError():
            return f"it has no revision {revision}"
        case RepositoryNotFoundError():
            return "it is no folder, and the hub has no such model (a private one needs HF_TOKEN)"
        case OfflineModeIsEnabled():
            return f"HF_HUB_OFFLINE is set, and its revision {revision or 'main'} is not cached"
        case _:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            return f"it is no folder, and the hub did not supply it ({cause})"
