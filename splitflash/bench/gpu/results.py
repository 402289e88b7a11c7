"""What a check yields, and how a result is printed."""

from collections.abc import Callable, Iterable
from typing import Literal

import msgspec


class Figure(msgspec.Struct, kw_only=True):
    """Holds a measurement. One that misses its target is marked, and is no failure."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""  # such as the two times of a ratio
    misses_target: bool = False  # This follows from the others. It is a field for the JSON's sake.

    def __post_init__(self) -> None:
        is_over = self.at_most is not None and self.value > self.at_most
        is_under = self.at_least is not None and self.value < self.at_least
        self.misses_target = is_over or is_under

    @property
    def has_target(self) -> bool:
        return self.at_most is not None or self.at_least is not None

    def __str__(self) -> str:
        text = f"{self.name}: {self.value:.2f} {self.unit}"
        if self.at_most is not None:
            text += f" ({'OVER' if self.misses_target else 'within'} {self.at_most:g})"
        if self.at_least is not None:
            text += f" ({'UNDER' if self.misses_target else 'reaches'} {self.at_least:g})"
        return f"{text}, {self.detail}" if self.detail else text


Finding = str | Figure
Check = Callable[[], Finding | Iterable[Finding]]
"""A check returns one finding, or yields several. It fails by raising an error."""

Status = Literal["unfinished", "ok", "skipped", "failed"]


class CheckResult(msgspec.Struct, kw_only=True):
    part: str
    check: str  # its name and the dtype, as in "norms, bfloat16"
    status: Status = "unfinished"
    seconds: float = 0.0
    notes: list[str] = []
    figures: list[Figure] = []
    reason: str = ""  # why it failed or was skipped
