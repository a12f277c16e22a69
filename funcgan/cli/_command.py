"""Turns a function into a training script with the shared flags."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from funcgan import _checks
from funcgan.cli._flags import Flags
from funcgan.cli._plain import plain_messages
from funcgan.cli._run import Run
from funcgan.errors import InputError


def new_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, **options)


def invoke(app: typer.Typer, args: Sequence[str] | None, name: str | None) -> None:
    """Returns on success, so that a command can be called from Python."""
    try:
        app(None if args is None else [str(arg) for arg in args], prog_name=name)
    except SystemExit as ending:
        if ending.code:
            raise


def command(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorates `main(run: Run, ...)`. Calling `main()` then parses the command line, or `main(args)` a list.

    `defaults` replace those of the shared flags. Each further parameter of `main` becomes a flag, and a
    setting that must be the same for the run to resume.
    """
    shared = inspect.signature(Flags).parameters
    for name in defaults:
        _checks.one_of("flag", name, shared)

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
        for parameter in own:
            if parameter.name in shared:
                raise InputError(
                    f"{parameter.name} is a shared flag. Read run.{parameter.name}, and give its default to "
                    "command()."
                )
        values = {"out": Path("runs", Path(inspect.getfile(function)).stem)} | defaults
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
        parameters += [flag.replace(default=values.get(name, flag.default)) for name, flag in shared.items()]

        def parsed(**given: Any) -> None:
            flags = {name: given.pop(name) for name in shared}
            with plain_messages():
                function(Run(**flags, _settings=given), **given)

        vars(parsed)["__signature__"] = inspect.Signature(parameters)
        parsed.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}

        def main(args: Sequence[str] | None = None, *, name: str | None = None) -> None:
            app = new_app()
            app.command(help=main.__doc__)(parsed)
            invoke(app, args, name)

        main.__doc__ = function.__doc__ or function.__globals__.get("__doc__")
        return main

    return decorate
