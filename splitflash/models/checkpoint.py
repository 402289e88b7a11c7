"""A checkpoint's files, in a folder or on the Hugging Face hub. Only those needed are fetched."""

import json
import logging
from dataclasses import dataclass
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
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MTP = "mtp.safetensors"  # ModelOpt may leave it out of the index
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SLOW_TOKENIZER = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as typed
    folder: Path
    commit: str | None = None  # on the hub
    on_hub: frozenset[str] = frozenset()  # files to be had there. Listed once, so none is probed.

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        folder = Path(name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise SetupError(f"{name} is not a checkpoint: the folder has no config.json")
            return cls(name, folder.resolve())
        try:
            listing = model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S).siblings or []
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
            return cls(name, folder, folder.name, frozenset(file.rfilename for file in listing))
        except Exception as error:  # the hub's client passes on those of its HTTP library
            reason = _reason(error, revision)
            offline = isinstance(error, OfflineModeIsEnabled)
        try:
            config = hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        except (OSError, ValueError):
            raise SetupError(f"cannot find the model {name}: {reason}") from None
        if not offline:
            log.warning("Using what is cached of %s: %s", name, reason)
        return cls(name, Path(config).parent, commit=Path(config).parent.name)

    def on_this_host(self) -> Self:
        """The same files for a worker, whose host may not be the one that found them."""
        if self.folder.is_dir():
            return self
        if self.commit is None:
            raise SetupError(f"{self.folder} must exist on every host that runs a worker")
        return self.find(self.name, self.commit)

    def file(self, name: str) -> Path | None:
        """The path of a file, fetched if need be. None if the checkpoint has no such file."""
        if (path := self.folder / name).is_file():
            return path
        if name not in self.on_hub:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise SetupError(f"cannot download {name} of {self.name}: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path}: expected a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        shards = [] if self._has(_WHOLE) else sorted(set(self._index().values()))
        return [self._needed(name) for name in [*(shards or [_WHOLE]), *filter(self._has, [_MTP])]]

    def surely_lacks(self, tensor: str) -> bool:
        """By its index alone, so that no weights are fetched."""
        listed = {} if self._has(_WHOLE) or self._has(_MTP) else self._index()
        return bool(listed) and tensor not in listed

    def tokenizer_folder(self) -> Path:
        if not self.file("tokenizer.json") and not list(
            filter(None, map(self.file, _SLOW_TOKENIZER))
        ):
            self._needed("tokenizer.json")
        for name in _TOKENIZER_SETTINGS:
            self.file(name)
        return self.folder

    def _has(self, name: str) -> bool:
        return name in self.on_hub or (self.folder / name).is_file()

    def _index(self) -> dict[str, str]:
        return dict(self.json(_INDEX).get("weight_map", {}))

    def _needed(self, name: str) -> Path:
        if path := self.file(name):
            return path
        unlisted = self.commit and not self.on_hub
        hint = " in the local cache. Start once online, without HF_HUB_OFFLINE." if unlisted else ""
        raise SetupError(f"{self.name} lacks {name}{hint}")


def _reason(error: Exception, revision: str | None) -> str:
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
