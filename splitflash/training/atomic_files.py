"""These functions write a file atomically, so that an interrupt leaves the old file as it was."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file, with the permissions that the user's umask gives a new file."""
    partial_path = path.with_suffix(".partial")
    # safetensors lets only the owner read its files, so the usual mode is noted and put back.
    partial_path.touch()
    usual_mode = partial_path.stat().st_mode
    save_file(tensors, partial_path, metadata={"format": "pt"})
    partial_path.chmod(usual_mode)
    partial_path.replace(path)


def save_json(content: dict[str, Any], path: Path) -> None:
    """Write an indented JSON file with sorted keys."""
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    partial_path.replace(path)
