"""The `autoshard` command. Torch is imported only once the arguments have been accepted."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from autoshard.cli.arguments import parse
from autoshard.errors import AutoshardError


def _say(level: str, message: object) -> None:
    line = " ".join(str(message).split())
    print(f"autoshard: {level}: {line if line.isprintable() else ascii(line)[1:-1]}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if arguments.command == "run":
        from autoshard.cli.run import run_script

        return run_script(arguments)
    try:
        with warnings.catch_warnings():
            from autoshard.cli.commands import COMMANDS

            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = COMMANDS[arguments.command](arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        known = isinstance(error, AutoshardError)
        _say("error", error if known else f"{type(error).__name__}: {error} (--traceback shows where)")
        return 1
    return status or 0
