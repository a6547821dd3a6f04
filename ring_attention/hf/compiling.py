"""Compiling each layer inside its checkpoint, which fuses the layer's elementwise work.

`layer.compile()` would leave a checkpointed layer uncompiled, with no word: the compiler gives up
at a checkpoint that offloads, or within which the ranks' check leaves a fingerprint.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.features.sparse import sparse_modules
from ring_attention.hf.structure import layers_of
from ring_attention.patching import checkpoint_function, set_checkpoint_function

# Experts have shapes that depend on the data, and mixers call kernels from other packages.
_NOT_COMPILED = ("Router", "Experts", "Moe", "MoE", "Conv1d")
# Later layers add to this mapping, so a layer's recomputation would need another graph than it ran.
_CHANGING_ARGUMENT = "shared_kv_states"


def compilable_layers(model: Any) -> list[nn.Module]:
    """The layers that have only dense attention of their own and a dense MLP."""
    sparse = set(sparse_modules(model))

    def is_plain(layer: nn.Module) -> bool:
        if _CHANGING_ARGUMENT in inspect.signature(layer.forward).parameters:
            return False
        if not sparse.isdisjoint(layer.modules()):  # Its graph would break there.
            return False
        names = " ".join(type(part).__name__ for part in layer.modules())
        return not any(word in names for word in _NOT_COMPILED)

    return list(filter(is_plain, layers_of(model)))


def compiler_problem(device: torch.device) -> str | None:
    """Why not even a sum can be compiled for `device`, if that is so."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except Exception as error:  # PyTorch, Triton and the C compiler share no class of error.
        return f"{type(error).__name__}: {error}".partition("\n\n")[0]
    return None


def compile_layers(layers: list[nn.Module]) -> None:
    """Call it after `save_memory`. Layers that are alike share one graph."""
    # A layer must be recomputed by the graph that ran it, and a dynamic one could replace that.
    compiled = torch.compile(_call, dynamic=False)
    for layer in layers:
        stock = checkpoint_function(layer)
        set_checkpoint_function(layer, functools.partial(_checkpoint, stock, compiled))


def _call(function: Stock, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _checkpoint(stock: Stock, compiled: Stock, function: Stock, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    scope = None if run is None else ShardRun(run.ring)  # Another scope would need another graph.
    return stock(functools.partial(within, scope, compiled, function), *args, **kwargs)
