"""`save_memory()`: checkpoint a model's layers, offload what they keep, and tile their MLPs."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ring_attention import checkpointing
from ring_attention.hf.context import Stock, current_run
from ring_attention.hf.structure import layers_of, models_in
from ring_attention.patching import checkpoint_layers, set_checkpoint_function, wrap_method

# An MLP with such a part reads other tokens than its own, or records its routing for a loss.
_NOT_TOKEN_BY_TOKEN = ("Router", "Experts", "Moe", "MoE", "Conv1d", "BatchNorm")


def save_memory(
    model: nn.Module, *, offload: bool = True, keep_attention: bool = True, mlp_tiles: int = 1
) -> None:
    """Checkpoint every layer of a transformers model, in place of `gradient_checkpointing_enable`.

    A later call of either replaces this one's checkpointing. The results do not change.

    Args:
        model: A language model, or a wrapper around one or several.
        offload: Keep each layer's input, and what `keep_attention` keeps, in pinned host memory.
        keep_attention: Keep attention's output, so that the ring does not run a second time.
        mlp_tiles: Run each dense MLP, and the layer's RMSNorms, on this many parts of the tokens in
            turn, so that only one part's activations exist at a time. That costs one more forward
            pass of them.
    """
    found = list(models_in(model))
    if not found:
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a transformers model; in your own, call "
            "ring_attention.checkpointing.offloaded()."
        )
    if isinstance(mlp_tiles, bool) or not isinstance(mlp_tiles, int) or mlp_tiles < 1:
        raise ValueError(f"mlp_tiles is {mlp_tiles!r}. Pass a positive integer.")
    for inner in found:
        if not (inner.supports_gradient_checkpointing and layers_of(inner)):
            raise ValueError(
                f"{type(inner).__name__} has no layers that transformers can checkpoint. Call "
                "ring_attention.checkpointing.offloaded() on them yourself."
            )
        if mlp_tiles > 1 and not _dense_mlps(inner):
            raise ValueError(
                f"{type(inner).__name__} has no dense MLP module to run in tiles. Pass mlp_tiles=1."
            )
    for inner in found:
        _checkpoint_layers(inner, offload, keep_attention)
        for part in (*_dense_mlps(inner), *_norms(inner)):
            part.ring_tiles = mlp_tiles
            if mlp_tiles > 1:
                wrap_method(part, "forward", _run_in_tiles)


def _checkpoint_layers(model: Any, offload: bool, keep_attention: bool) -> None:
    """transformers' own `offload=True` makes the compute wait, and leaves attention's output."""
    keep = {"context_fn": checkpointing.keep_attention} if keep_attention else {}
    checkpoint_layers(model, **keep)
    offloaded = functools.partial(checkpointing.offloaded, keep_attention=keep_attention)
    for layer in layers_of(model) if offload else ():
        set_checkpoint_function(layer, offloaded)


def _dense_mlps(model: Any) -> list[Any]:
    def is_dense(mlp: nn.Module) -> bool:
        names = " ".join(type(part).__name__ for part in mlp.modules())
        return not any(word in names for word in _NOT_TOKEN_BY_TOKEN)

    return list(filter(is_dense, _parts_named(model, "MLP")))


def _norms(model: Any) -> list[Any]:
    """transformers' RMSNorms work in fp32, and so set the peak once the MLPs run in tiles."""

    def takes_only_hidden_states(norm: nn.Module) -> bool:
        return len(inspect.signature(type(norm).forward).parameters) == 2

    # Those of Qwen4's hyper-connections are as wide as all its streams together.
    wide = [part.hc_norm for part in model.modules() if hasattr(part, "hc_norm")]
    return list(filter(takes_only_hidden_states, [*_parts_named(model, "RMSNorm"), *wide]))


def _parts_named(model: Any, ending: str) -> list[Any]:
    children = (child for layer in layers_of(model) for child in layer.children())
    return [child for child in children if type(child).__name__.endswith(ending)]


def _run_in_tiles(part: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Tensor:
    """Every rank runs equally many tiles, some perhaps empty, in case each gathers weights."""
    if part.ring_tiles == 1:
        return stock(*args, **kwargs)
    if len(args) != 1 or kwargs:
        raise ValueError(
            f"{type(part).__name__} takes more than hidden states, so it cannot run in tiles. Call "
            "hf.save_memory with mlp_tiles=1."
        )
    (hidden,) = args

    def run(tile: Tensor) -> Tensor:
        return stock(tile.contiguous())  # GPT-2's layers view all rows as one.

    if torch.is_grad_enabled():
        run = functools.partial(checkpoint, run, use_reentrant=False)
    elif hidden.shape[-2] == 1 and _is_decoding():
        return stock(hidden)
    # The gradient of `tensor_split` would be a tensor of the whole size for each tile.
    sizes = [(hidden.shape[-2] + tile) // part.ring_tiles for tile in range(part.ring_tiles)]
    return torch.cat([run(tile) for tile in hidden.split(sizes, -2)], -2)


def _is_decoding() -> bool:
    """A lone token may also be this rank's whole shard, beside longer ones."""
    run = current_run()
    return run is None or (run.cache is not None and run.cache.place is not None)
