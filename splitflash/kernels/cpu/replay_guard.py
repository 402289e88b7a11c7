"""Refuses the torch ops that a replay would not repeat.

A tape holds only native calls. Any other computation in a recorded forward pass would run once,
and every replay would silently reuse its first result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from splitflash.kernels.interface import ReplayError

# These read a tensor's shape or layout, and none of its values. `__get__` reads an attribute.
_LAYOUT_READS = frozenset(
    {
        "__get__",
        "__len__",
        "data_ptr",
        "dim",
        "element_size",
        "is_contiguous",
        "is_floating_point",
        "numel",
        "size",
        "storage_offset",
        "stride",
    }
)

# These may return views. Some of them copy for some arguments, so their results are checked too.
_VIEW_OPS = frozenset(
    {
        "__getitem__",
        "chunk",
        "contiguous",
        "detach",
        "expand",
        "expand_as",
        "flatten",
        "float",
        "movedim",
        "narrow",
        "permute",
        "reshape",
        "select",
        "split",
        "squeeze",
        "t",
        "tensor_split",
        "to",
        "transpose",
        "unbind",
        "unflatten",
        "unsqueeze",
        "view",
        "view_as",
    }
)


def refusal(op_name: str) -> ReplayError:
    return ReplayError(
        f"`{op_name}` cannot be recorded: a replay would skip it, and reuse its first result. "
        "A replayed forward pass may only call the back end's recordable ops and take views. "
        "Move it out of the pass, or call the pass without `replay`."
    )


class ReplayGuard(TorchFunctionMode):
    """Sees every torch call that this thread makes while a tape is being recorded.

    A `TorchDispatchMode` would not see `tolist`, and its first use imports torch._dynamo, which
    takes seconds.
    """

    def __init__(self) -> None:
        super().__init__()
        # The back end allocates its results with `torch.empty`. A tape holds only their addresses.
        self.allocations: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in _LAYOUT_READS:
            return func(*args, **kwargs)
        if func is torch.empty:
            self.allocations.append(func(*args, **kwargs))
            return self.allocations[-1]
        if name not in _VIEW_OPS or not args:
            raise refusal(name)

        # A tensor as an index or a size is read on the host. `view_as` reads only its shape.
        if not name.endswith("_as") and _holds_tensor([*args[1:], *kwargs.values()]):
            raise refusal(f"{name} with a tensor as its argument")
        result = func(*args, **kwargs)
        views = [result] if isinstance(result, Tensor) else result
        storage = args[0].untyped_storage().data_ptr()
        if any(view.untyped_storage().data_ptr() != storage for view in views):
            raise refusal(f"{name} that copies")
        return result


def _holds_tensor(value: object) -> bool:
    if isinstance(value, slice):
        return _holds_tensor([value.start, value.stop, value.step])
    if isinstance(value, list | tuple):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)
