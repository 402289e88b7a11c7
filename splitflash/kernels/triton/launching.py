"""Declares and launches Triton kernels, and describes the GPU that they are tiled for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import triton
from torch.overrides import handle_torch_function, has_torch_function

from splitflash.errors import SetupError


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU by which tiles and grids are chosen."""

    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use
    capability: int = 80  # 90 for sm90

    @property
    def has_fp8(self) -> bool:
        """Tell whether it converts and multiplies FP8 in hardware."""
        return self.capability >= 89

    @classmethod
    def current(cls) -> Self:
        """Describe the current CUDA device, or raise `SetupError` if Triton cannot use it."""
        try:
            driver = triton.runtime.driver.active
        except Exception as error:  # it builds a C module, which may fail in any way
            raise SetupError(
                f"triton cannot start ({error}). It needs a C compiler, Python's headers, and "
                "the driver's libcuda.so.1."
            ) from None
        architecture = driver.get_current_target().arch
        if architecture < 80:
            raise SetupError(
                f"the triton kernels need a GPU of sm80 or later, and this is sm{architecture}. "
                "Use kernels.backend=reference."
            )
        properties = driver.utils.get_device_properties(driver.get_current_device())
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"], architecture)


def kernel(aligned: str = "") -> Callable[[Callable[..., None]], Any]:
    """Return a `triton.jit` that specializes only on constants and on the `aligned` arguments.

    By default Triton compiles a new variant whenever an integer or an address happens to be a
    multiple of 16, which would stall a request. `aligned` names, with spaces between them, the
    arguments that gain from that. Constants are told apart by their upper-case names.
    """

    def declare(function: Callable[..., None]) -> Any:
        runtime_arguments = {name for name in function.__annotations__ if name.islower()}
        unspecialized = runtime_arguments - {"return", *aligned.split()}
        return triton.jit(function, do_not_specialize=sorted(unspecialized))

    return declare


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a kernel, unless its grid is empty.

    A `TorchFunctionMode` sees the launch as one call, so that tests can trace a step without a GPU.
    """
    if has_torch_function(arguments):
        handle_torch_function(launch, arguments, function, grid, *arguments, **constants)
    elif all(grid):
        function[grid](*arguments, **constants)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
