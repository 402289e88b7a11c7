"""Decides which fast paths a role gets, and says why it goes without any other."""

from splitflash.config.schema import Config, RoleName
from splitflash.engine.spec import FastPaths
from splitflash.errors import SetupError


def choose_fast_paths(
    config: Config, role: RoleName, device: str, has_drafter: bool
) -> tuple[FastPaths, str]:
    """Return the fast paths, and a line for the log. One that the role cannot use is left out."""
    is_useful = {
        "graphs": role == "decode" or config.kernels.max_graph_tokens > 0,
        "side_store": has_drafter,
        "folded_commit": role == "decode",
    }
    enabled = []
    disabled: dict[str, list[str]] = {}  # by reason
    for path in is_useful:
        if not is_useful[path]:
            continue
        reason = _reason_to_disable(path, config, role, device)
        if reason:
            disabled.setdefault(reason, []).append(path)
        else:
            enabled.append(path)

    parts = [f"{', '.join(paths)} off, since {reason}" for reason, paths in disabled.items()]
    if disabled and config.kernels.require:
        raise SetupError(
            f"kernels.require is true, but {role} would have {'; '.join(parts)}. "
            "Change that, or unset kernels.require."
        )
    if enabled:
        parts.insert(0, f"{', '.join(enabled)} on")
    line = f"Fast paths of {role}: {'; '.join(parts) or 'it has use for none'}."
    return FastPaths(**dict.fromkeys(enabled, True)), line


def _reason_to_disable(path: str, config: Config, role: RoleName, device: str) -> str | None:
    if device != "cuda":
        return f"the device is {device}"
    if config.kernels.backend == "reference":
        return "kernels.backend is reference"
    if not getattr(config.kernels, path):
        return f"kernels.{path} is false"
    if path == "graphs" and role == "decode" and config.role(role).scheduler.pad_batches is False:
        return "scheduler.pad_batches is false"
    return None
