"""One test body, run eagerly and compiled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from funcgan.errors import InputError


def variants(test: Callable[..., None]) -> Callable[..., None]:
    """Runs `test` with `compile=False`, then with `compile="require"`, to be passed on to a game.

    Test runners do not see that argument, so fixtures and parametrisation work as usual.

    Args:
        test: A test function with an argument named `compile`.
    """
    signature = inspect.signature(test)
    if "compile" not in signature.parameters:
        raise InputError(f"{test.__name__} needs an argument named compile, to pass to its game.")

    @functools.wraps(test)
    def both(*args: Any, **kwargs: Any) -> None:
        for mode in (False, "require"):
            try:
                test(*args, **kwargs, compile=mode)
            except Exception as error:
                error.add_note(f"In the variant compile={mode!r}.")
                raise

    others = [parameter for name, parameter in signature.parameters.items() if name != "compile"]
    vars(both)["__signature__"] = signature.replace(parameters=others)
    return both
