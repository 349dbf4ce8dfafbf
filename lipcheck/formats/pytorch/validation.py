"""Checks of arguments, which decide only whether a call raises. To catch that error is to branch."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache
from itertools import dropwhile, pairwise
from traceback import walk_stack
from types import CodeType, FrameType

from torch import distributions

CAUGHT = (
    "its input decides whether it raises, and the model may catch the error, which is a branch. "
    "Move it out of the try or with block"
)

_CHECKING = {
    method.__code__
    for method in (
        distributions.Distribution.__init__,
        distributions.Distribution._validate_sample,
        distributions.ContinuousBernoulli.__init__,
        distributions.Geometric.__init__,
    )
}
"""Each raises a ValueError unless a tensor is true, and reads no other value."""
_ON_THE_WAY = {"is_validating", "__torch_function__", "check"}
_RUNNER = "lipcheck.formats.pytorch.passes"


def is_validating() -> bool:
    """Whether a check of `torch.distributions` wants the truth value at hand."""
    codes = (frame.f_code for frame, _ in walk_stack(inspect.currentframe()))
    return next(dropwhile(lambda code: code.co_name in _ON_THE_WAY, codes), None) in _CHECKING


def may_be_caught() -> bool:
    """Whether an error raised now would reach a handler in the model's code, whatever that handler does."""
    frames = [frame for frame, _ in walk_stack(inspect.currentframe())]
    inside = dropwhile(lambda frame: frame.f_globals.get("__name__") != _RUNNER, reversed(frames))
    return any(_may_catch(frame) for frame in inside if not _is_known(frame.f_globals.get("__name__")))


def _is_known(module: object) -> bool:
    """The handlers and context managers of these packages let such an error through."""
    return str(module).partition(".")[0] in ("torch", "lipcheck")


def _may_catch(frame: FrameType) -> bool:
    """A `finally` can return, and a context manager can swallow an error, as in `contextlib.suppress`."""
    handlers = list(_handlers(frame.f_code, frame.f_lasti))
    if not handlers or set(handlers) != {"WITH_EXCEPT_START"}:
        return bool(handlers)
    managers = list(_managers(frame))
    return len(managers) != len(handlers) or not all(
        each is nullcontext or _is_known(getattr(each, "__module__", None)) for each in managers
    )


def _handlers(code: CodeType, offset: int) -> Iterator[str]:
    """The first instruction of each, from the innermost. The table's other entries only tidy up."""
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    firsts = {
        a.offset: b.opname for a, b in pairwise(bytecode if entries else ()) if a.opname == "PUSH_EXC_INFO"
    }
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        if (offset := entry.target) in firsts:
            yield firsts[offset]


def _managers(frame: FrameType) -> Iterator[object]:
    """What was called for each `with` around the frame's line. Only the source tells."""
    code, names = frame.f_code, frame.f_globals | dict.fromkeys(frame.f_code.co_varnames) | frame.f_locals

    def named(node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(named(node.value), node.attr, None)
        return names.get(node.id) if isinstance(node, ast.Name) else None

    for block in _with_blocks("".join(linecache.getlines(code.co_filename, frame.f_globals))):
        if code.co_firstlineno <= block.lineno <= frame.f_lineno <= (block.end_lineno or 0):
            calls = (item.context_expr for item in block.items)
            yield from (named(call.func) if isinstance(call, ast.Call) else None for call in calls)


@lru_cache(maxsize=8)
def _with_blocks(source: str) -> list[ast.With]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:
        return []
