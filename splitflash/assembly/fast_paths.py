"""Which fast paths a role gets, and why it goes without any other."""

from splitflash.config.schema import Config, RoleName
from splitflash.engine.spec import FastPaths
from splitflash.errors import SetupError


def plan_fast_paths(
    config: Config, role: RoleName, device: str, has_drafter: bool
) -> tuple[FastPaths, str]:
    """Also gives a line for the log. A path that the role has no use for is neither on nor off."""
    kernels, decodes = config.kernels, role == "decode"
    useful = {"graphs": decodes, "side_store": has_drafter, "folded_commit": decodes}
    on, off = list[str](), dict[str, list[str]]()
    for path in filter(useful.get, useful):
        obstacles = {
            f"the device is {device}": device != "cuda",
            "kernels.backend is reference": kernels.backend == "reference",
            f"kernels.{path} is false": not getattr(kernels, path),
            "scheduler.pad_batches is false": path == "graphs"
            and config.role(role).scheduler.pad_batches is False,
        }
        reason = next(filter(obstacles.get, obstacles), None)
        (off.setdefault(reason, []) if reason else on).append(path)

    excuses = "; ".join(f"{', '.join(paths)} off, since {why}" for why, paths in off.items())
    if excuses and kernels.require:
        raise SetupError(
            f"kernels.require is true, but {role} would have {excuses}. "
            "Change that, or unset kernels.require."
        )
    states = filter(None, [on and f"{', '.join(on)} on", excuses])
    line = f"Fast paths of {role}: {'; '.join(map(str, states)) or 'it has use for none'}."
    return FastPaths(**dict.fromkeys(on, True)), line
