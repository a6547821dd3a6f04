"""Two uses of PyTorch that every layer of the package needs, from its public names alone."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep `torch.compile` out of `function`, as code that talks to other hosts must.

    `torch.compiler.disable` is applied only when compiling, since it takes seconds to import.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def upload(index: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without waiting for a GPU."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return index.to(device)
    return index.pin_memory().to(device, non_blocking=True)
