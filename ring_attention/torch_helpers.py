"""A few uses of PyTorch that every layer of the package needs, from its public names alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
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


def dtype_under_autocast(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `x`. Autocast leaves float64 as it is."""
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def zero_masked(x: Tensor, key_mask: Tensor) -> Tensor:
    """A copy of keys or values with zeros outside `key_mask`. A weight of 0 would keep a NaN."""
    return torch.where(key_mask[:, :, None, None], x, 0)


def upload(index: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without waiting for a GPU."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return index.to(device)
    return index.pin_memory().to(device, non_blocking=True)


@contextmanager
def own_generator(device: torch.device, rank: int) -> Iterator[None]:
    """Ranks that were seeded alike draw different numbers inside, and the same ones after."""
    seed = int(torch.randint(2**62, (), device="cpu")) + rank
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def bytes_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    """A tensor over a GPU's memory that does not own it."""
    array = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch.inference_mode(False), torch.cuda.device(device):
        found = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
    if found.data_ptr() != address:
        raise RuntimeError("PyTorch copied the driver's memory, where it should share it")
    return found
