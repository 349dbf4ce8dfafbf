"""The `lipcheck` program. Nothing here imports torch until a command needs a model."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from lipcheck import interrupts

DONE, GATE_FAILED, TROUBLE = 0, 1, 2


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    try:
        with interrupts.deferred():
            from lipcheck.cli.app import exit_code_of
        return exit_code_of(arguments)
    except KeyboardInterrupt:
        with suppress(OSError):
            print("error: Interrupted.", file=sys.stderr)
        return TROUBLE


def main() -> None:
    interrupts.remember_signals()
    # Importing torch makes a million lasting objects, which the collector would walk over and over.
    gc.set_threshold(1_000_000)
    code = run(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would flush again on its way out, and exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            code = TROUBLE
    gc.freeze()
    sys.exit(code)
