"""Compiling each layer inside its checkpoint, which fuses the layer's elementwise work.

`layer.compile()` would leave a checkpointed layer uncompiled, with no word: the compiler gives up
at a checkpoint that offloads, or within which the ranks' check leaves a fingerprint.
"""

import functools
from typing import Any

import torch
from torch import nn

from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.structure import layers_of
from ring_attention.patching import checkpoint_function, set_checkpoint_function

# Experts have shapes that depend on the data, and mixers call kernels from other packages.
_NOT_COMPILED = ("Router", "Experts", "Moe", "MoE", "Conv1d")


def compilable_layers(model: Any) -> list[nn.Module]:
    """The layers that have only attention and a dense MLP."""

    def is_plain(layer: nn.Module) -> bool:
        names = " ".join(type(part).__name__ for part in layer.modules())
        return not any(word in names for word in _NOT_COMPILED)

    return list(filter(is_plain, layers_of(model)))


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
