"""The ways to read a tensor's values that pass torch's dispatcher by."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lipcheck.formats.pytorch.gradients import keep_slope_whole, uses_autograd
from lipcheck.formats.pytorch.tape import tensors_in
from lipcheck.formats.pytorch.validation import CAUGHT, is_validating, may_be_caught

LEAVES_TORCH = (
    "a value that depends on the input leaves torch here, as in a branch on data, .item() or .numpy()"
)

_EXITS = {
    "item", "tolist", "numpy", "data_ptr", "const_data_ptr",
    "untyped_storage", "storage", "apply_", "map_", "map2_",
    "__array__", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__dlpack__", "__repr__",
    "__format__", "__reduce_ex__",
}  # fmt: skip
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


@contextmanager
def unwatched() -> Iterator[None]:
    """For the recorder's own work with tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Exits(TorchFunctionMode):
    """Reports each such read. Its presence also turns off the fused paths of torch's attention layers."""

    def __init__(
        self, report: Callable[[str, str, Sequence[Tensor]], None], varies: Callable[[Tensor], bool]
    ) -> None:
        super().__init__()
        self.report, self.varies = report, varies
        self.met_autograd = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.met_autograd = self.met_autograd or uses_autograd(func, [args, kwargs])
        if name == "__bool__" and is_validating() and self.varies(args[0]):
            self.can_raise("validation", args[:1])
            return True
        if name in _EXITS:
            self.report(name.strip("_"), LEAVES_TORCH, tensors_in(args))
            with unwatched():
                return func(*args, **kwargs)
        if name in _READS_LISTS:
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            self.report(name, LEAVES_TORCH, tensors_in(lists))
        elif name in ("__getitem__", "__setitem__"):
            self.report("index", LEAVES_TORCH, _scalar_indices(args[1]))
        result = func(*args, **kwargs)
        keep_slope_whole(result)
        return result

    def can_raise(self, label: str, tensors: Sequence[Tensor]) -> None:
        """An error that depends on the tensors is a way to read them too, for a model that catches it."""
        if may_be_caught():
            self.report(label, CAUGHT, tensors)


def _scalar_indices(index: Any) -> list[Tensor]:
    """The tensors in a subscript that torch turns into Python numbers."""
    parts = index if isinstance(index, tuple) else (index,)
    spread = [(part.start, part.stop, part.step) if isinstance(part, slice) else part for part in parts]
    return tensors_in([part for part in spread if not isinstance(part, Tensor) or not part.dim()])


def script_lists_tensors(root: nn.Module) -> bool:
    """TorchScript's `tolist` is no operator, so it has to be found in the code."""
    scripts: list[Any] = [each._c for each in root.modules() if isinstance(each, torch.jit.ScriptModule)]
    methods = (script._get_method(name) for script in scripts for name in script._method_names())
    return any(method.graph.findAllNodes("prim::tolist") for method in methods)
