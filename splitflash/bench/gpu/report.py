"""The JSON file of a run, which a user can send us. It is rewritten whenever a result changes."""

import getpass
import platform
import re
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from splitflash.bench.gpu.results import CheckResult
from splitflash.errors import SetupError

FORMAT_VERSION = 1
_ROOT = Path(__file__).parents[3]
# A package counts if its name starts with one of these, since CUDA's carry a version in theirs.
_PACKAGES = ("splitflash", "torch", "triton", "numpy", "llguidance", "nixl", "ray", "nvidia-")
_GPU_FIELDS = ("name", "memory.total", "compute_cap", "driver_version")

_FOLDERS = re.compile(r"""(?<![\w.…])/(?:[^\s/"':]+/)+""")
_ADDRESSES = re.compile(
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b"  # IPv4
    r"|(?<![\w:])(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}(?<!\d\d:\d\d:\d\d)(?![\w:])"  # IPv6
    r"|\bGPU-[0-9a-f-]{36}"
)


class _Contents(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    is_rehearsal: bool
    machine: dict[str, Any]
    finished_parts: list[str] = []
    results: list[CheckResult] = []


class Report:
    def __init__(self, path: Path, *, is_rehearsal: bool, resume: bool = False) -> None:
        """With `resume`, it keeps the results that an earlier run has finished."""
        self.path = path
        self._contents = _Contents(is_rehearsal=is_rehearsal, machine=describe_machine())
        if resume and path.exists():
            self._keep_earlier_results()
        try:
            self.save()
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}. Use --json.") from None

    @property
    def machine(self) -> dict[str, Any]:
        return self._contents.machine

    @property
    def results(self) -> list[CheckResult]:
        return self._contents.results

    @property
    def finished_parts(self) -> list[str]:
        return self._contents.finished_parts

    def save(self) -> None:
        """Replace the file in one step, so that it is whole wherever the run is cut off."""
        results = list(map(_redacted, self.results))
        contents = msgspec.structs.replace(self._contents, results=results)
        draft = self.path.with_name(f"{self.path.name}.part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(contents)) + b"\n")
        draft.replace(self.path)

    def _keep_earlier_results(self) -> None:
        advice = "Leave out --resume, or name another file with --json."
        try:
            earlier = msgspec.json.decode(self.path.read_bytes(), type=_Contents)
        except (OSError, msgspec.DecodeError) as error:
            raise SetupError(f"cannot resume from {self.path}: {error}. {advice}") from None
        if msgspec.structs.replace(earlier, finished_parts=[], results=[]) != self._contents:
            raise SetupError(f"{self.path} is from other cards, versions or flags. {advice}")
        earlier.results = [result for result in earlier.results if result.status != "unfinished"]
        self._contents = earlier


def describe_machine() -> dict[str, Any]:
    """Return the cards and the versions. This opens no CUDA context, which would take memory."""
    query = f"--query-gpu={','.join(_GPU_FIELDS)}"
    rows = _output_of("nvidia-smi", query, "--format=csv,noheader").splitlines()
    packages: dict[str, str] = {}
    for package in metadata.distributions():
        name = package.name or ""
        if name.startswith(_PACKAGES):
            packages.setdefault(name, package.version)  # the first is the one that is imported
    is_clone = (_ROOT / ".git").exists()
    return {
        "gpus": [dict(zip(_GPU_FIELDS, row.split(", "), strict=False)) for row in rows],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": dict(sorted(packages.items())),
        "commit": _output_of("git", "-C", str(_ROOT), "rev-parse", "HEAD") if is_clone else "",
    }


def _redacted(result: CheckResult) -> CheckResult:
    return msgspec.structs.replace(
        result,
        notes=list(map(redact, result.notes)),
        figures=[
            msgspec.structs.replace(figure, detail=redact(figure.detail))
            for figure in result.figures
        ],
        reason=redact(result.reason),
    )


def redact(text: str) -> str:
    """Remove folders, addresses, and the names of the host and the user from a message."""
    for folder in sorted({_ROOT, Path(sys.prefix), Path.home()}, reverse=True):
        if folder.name:
            text = text.replace(f"{folder}/", "…/")
    text = _FOLDERS.sub("…/", text)
    text = _ADDRESSES.sub("<address>", text)
    host = socket.gethostname()
    names = [host, host.partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return text


def _output_of(*command: str) -> str:
    """Return what a command prints, or nothing if it is missing or fails."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return process.stdout.strip()
