from typing import Any
from torch.overrides import TorchFunctionMode


class FromPrimitives(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}))
