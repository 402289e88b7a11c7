"""A checkpoint's files, in a folder or on the Hugging Face hub. Only those needed are fetched."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from splitflash.errors import SetupError
from splitflash.textfile import read_text

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SLOW_TOKENIZER = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as typed
    folder: Path
    commit: str | None = None  # on the hub

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        folder = Path(name).expanduser()
        if folder.is_dir():
            if not (folder / "config.json").is_file():
                raise SetupError(f"{name} is not a checkpoint: the folder has no config.json")
            return cls(name, folder.resolve())
        try:
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        except (OSError, HFValidationError, HfHubHTTPError, EntryNotFoundError) as error:
            raise SetupError(f"cannot find the model {name}: {_reason(error, revision)}") from None
        return cls(name, folder, commit=folder.name)

    def on_this_host(self) -> Self:
        """The same files for a worker, whose host may not be the one that found them."""
        if self.folder.is_dir():
            return self
        if self.commit is None:
            raise SetupError(f"{self.folder} must exist on every host that runs a worker")
        return self.find(self.name, self.commit)

    def file(self, name: str) -> Path | None:
        """The path of a file, fetched if need be. None if the checkpoint has no such file."""
        path = self.folder / name
        if path.is_file():
            return path
        if self.commit is None:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except EntryNotFoundError:
            return None
        except (OSError, HfHubHTTPError) as error:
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
        if whole := self.file("model.safetensors"):
            return [whole]
        shards = sorted(
            set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        )
        if not shards:
            raise SetupError(f"{self.name} has no model.safetensors, and no index of shards")
        paths = {shard: self.file(shard) for shard in shards}
        if missing := [shard for shard, path in paths.items() if path is None]:
            raise SetupError(f"{self.name} lacks {missing[0]}, which its index names")
        return [path for path in paths.values() if path]

    def tokenizer_folder(self) -> Path:
        vocabulary = () if self.file("tokenizer.json") else _SLOW_TOKENIZER
        if vocabulary and not [name for name in vocabulary if self.file(name)]:
            raise SetupError(f"{self.name} has no tokenizer: tokenizer.json is missing")
        for name in _TOKENIZER_SETTINGS:
            self.file(name)
        return self.folder


def _reason(error: Exception, revision: str | None) -> str:
    match error:
        case HFValidationError():
            return "there is no such folder, and it is not a hub id"
        case GatedRepoError():
            return "it is gated. Accept its terms on the hub, and set HF_TOKEN."
        case RevisionNotFoundError():
            return f"it has no revision {revision}"
        case LocalEntryNotFoundError():
            return "it is no folder, is not in the local cache, and the hub did not supply it"
        case _:
            return "it is no folder, and the hub has no such model (a private one needs HF_TOKEN)"
