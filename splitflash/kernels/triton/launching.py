"""How every kernel is declared and launched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import triton
from torch.overrides import handle_torch_function, has_torch_function

from splitflash.errors import SetupError


@dataclass(frozen=True)
class Gpu:
    """What tiles and grids are chosen by."""

    multiprocessors: int
    shared_bytes: int  # of one program

    @classmethod
    def current(cls) -> Self:
        try:
            driver = triton.runtime.driver.active
        except Exception as error:  # it builds a C module, which may fail in any way
            raise SetupError(
                f"triton cannot start ({error}). It needs a C compiler, Python's headers, and "
                "the driver's libcuda.so.1."
            ) from None
        if (architecture := driver.get_current_target().arch) < 80:
            raise SetupError(
                f"the triton kernels need a GPU of sm80 or later, and this is sm{architecture}. "
                "Use kernels.backend=reference."
            )
        properties = driver.utils.get_device_properties(driver.get_current_device())
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"])


def kernel(aligned: str = "") -> Callable[[Callable[..., None]], Any]:
    """`aligned` names the arguments that gain from being known as multiples of 16.

    Triton would otherwise compile anew, in mid-stream, when any count or index tensor becomes one.
    """

    def declare(function: Callable[..., None]) -> Any:
        names = [name for name in function.__annotations__ if name.islower() and name != "return"]
        return triton.jit(function, do_not_specialize=sorted(set(names) - set(aligned.split())))

    return declare


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Torch's modes see a launch as one call, so that a step can be traced without a GPU."""
    if has_torch_function(arguments):
        handle_torch_function(launch, arguments, function, grid, *arguments, **constants)
    elif all(grid):
        function[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
