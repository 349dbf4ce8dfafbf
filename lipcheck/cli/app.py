"""The list of commands, and the one place where an outcome becomes an exit code."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from lipcheck import interrupts
from lipcheck.cli import DONE, GATE_FAILED, TROUBLE
from lipcheck.cli.certify import certify
from lipcheck.cli.check import check
from lipcheck.cli.command import Stopped
from lipcheck.cli.estimate import estimate
from lipcheck.cli.finetune import finetune
from lipcheck.cli.help import GroupedCommand
from lipcheck.cli.implicit import implicit
from lipcheck.cli.init import init
from lipcheck.cli.normalize import normalize
from lipcheck.cli.options import DEBUG
from lipcheck.cli.profile import profile
from lipcheck.cli.terminal import say
from lipcheck.cli.verify import verify
from lipcheck.errors import Interrupted, LipcheckError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for each in (estimate, check, verify, profile, certify, normalize, finetune, implicit, init):
    app.command(cls=GroupedCommand)(each)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"lipcheck {version('lipcheck')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    debug: DEBUG = False,
) -> None:
    """Proved Lipschitz bounds for PyTorch and ONNX models.

    Exit code 0: done. 1: a limit is violated or unproved. 2: anything else.
    """


def exit_code_of(arguments: Sequence[str]) -> int:
    try:
        typer.main.get_command(app).main(arguments, prog_name="lipcheck", windows_expand_args=False)
    except SystemExit as end:  # Typer's own codes include 1 and 130, and 1 is a verdict here.
        return TROUBLE if end.code else DONE
    except BaseException as error:
        cause = error.__cause__ if isinstance(error, Stopped) else error
        if cause is None:
            return GATE_FAILED
        with suppress(OSError):
            if "--debug" in arguments:
                traceback.print_exception(cause)
            say(f"error: {_explain(cause)}")
    return TROUBLE


def _explain(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return "Interrupted. The report holds what had been proved by then."
    if isinstance(error, KeyboardInterrupt) or interrupts.is_pending():  # It may come as any other error.
        return "Interrupted."
    match error:
        case LipcheckError():
            return str(error)
        case MemoryError():
            return "Out of memory. Try a smaller --input-shape, or a machine with more memory."
        case BrokenPipeError():
            return "The output was closed before the report was written."
        case OSError():
            return f"{error}."
    return f"Unexpected {type(error).__name__}: {error}\nRun again with --debug to see where."
