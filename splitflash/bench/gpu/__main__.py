"""Runs the checks on this machine's GPU. The exit status is 1 if any fails, and 2 if none ran."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import splitflash
from splitflash.bench.gpu import REQUIRED_PACKAGES
from splitflash.errors import SetupError


def main() -> int:
    try:
        if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name)]:
            raise SetupError(f"the check needs more packages: pip install {' '.join(missing)}")
        return _run()
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _run() -> int:
    # These are imported late, so that a missing package gets the error above.
    import torch

    from splitflash.bench.gpu.check_setup import gpu_setups
    from splitflash.bench.gpu.command import parse_arguments, run_as_asked
    from splitflash.kernels.driver import outdated_driver

    arguments = parse_arguments()
    if arguments.rehearse:
        return _rehearse()
    if not torch.cuda.is_available():
        problem = outdated_driver() or "torch sees no GPU."
        raise SetupError(f"{problem} Without a GPU, run `make gpu-check ARGS=--rehearse`.")
    return run_as_asked(arguments, gpu_setups, is_rehearsal=False)


def _rehearse() -> int:
    """Run the rehearsal, which is part of the tests and so exists only in a clone."""
    root = Path(splitflash.__file__).parents[1]
    if not (root / "tests" / "gpu" / "rehearse.py").exists():
        raise SetupError(
            "the rehearsal is not part of an install. In a clone of the repository, run "
            "`make gpu-check ARGS=--rehearse`."
        )
    return subprocess.call([sys.executable, "-m", "tests.gpu.rehearse", *sys.argv[1:]], cwd=root)


if __name__ == "__main__":
    sys.exit(main())
