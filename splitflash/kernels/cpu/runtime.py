"""The state that all the ops of the native back end share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from splitflash.kernels.cpu.fields import PagingCache, native
from splitflash.kernels.cpu.packing import Packer
from splitflash.kernels.cpu.replay import Recorder
from splitflash.kernels.cpu.replay_guard import refusal

_Op = TypeVar("_Op", bound=Callable[..., Any])


def levels() -> list[str]:
    """Return the instruction-set levels that run here, best first."""
    if native is None:  # the extension was not built
        return []
    return list(native.levels())


class CpuRuntime:
    """Owns the native threads of one instruction-set level. All the ops derive from it."""

    def __init__(
        self, threads: int, level: str | None = None, *, int8_activations: bool = False
    ) -> None:
        runnable = levels()
        if not runnable:
            raise RuntimeError("splitflash has no native kernels: reinstall it with a C++ compiler")
        self.level = level or runnable[0]
        if self.level not in runnable:
            raise ValueError(f"this processor runs {', '.join(runnable)}, but not {level}")
        self.int8_activations = int8_activations
        lanes, has_dot_instruction = native.levels()[self.level]
        self._packer = Packer(
            lanes,
            # With narrower vectors, decoding compact weights costs a batch more than it saves.
            use_compact=lanes == 16,
            int8_activations=int8_activations,
            has_dot_instruction=bool(has_dot_instruction),
        )
        self._recorder = Recorder(native.start(self.level, threads))
        self._pagings = PagingCache()


def not_recordable(op: _Op) -> _Op:
    """Make an op raise `ReplayError`, under its own name, inside a pass that is being recorded."""

    @functools.wraps(op)
    def checked_op(self: CpuRuntime, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.is_recording:
            raise refusal(op.__name__)
        return op(self, *args, **kwargs)

    return cast(_Op, checked_op)
