"""What funcgan raises and warns. Every message names the cause and the fix."""

__all__ = ["CompileError", "DivergedError", "FuncganError", "FuncganWarning", "InputError"]


class FuncganError(Exception):
    """Base of funcgan's errors. Scripts print these without a traceback."""


class InputError(FuncganError, ValueError):
    """An argument, batch, module or file that cannot be used as given."""


class CompileError(FuncganError, RuntimeError):
    """A phase could not be compiled, and `compile="require"` forbids running it eagerly."""


class DivergedError(FuncganError, FloatingPointError):
    """Training produced a non-finite value, or an fp16 scale collapsed."""


class FuncganWarning(UserWarning):
    """Work goes on, but not in the way that was asked for."""
