"""The methods and functions of transformers' sparse layers that a ring takes over."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from ring_attention import Latent, Selection
from ring_attention.hf.context import OUR_ATTENTIONS, ShardRun, Stock, current_run, within
from ring_attention.hf.sparse.cached import LaterLayer, PromptLayer
from ring_attention.hf.sparse.dense import without_a_ring
from ring_attention.hf.sparse.layer import Latents, ShardLayer
from ring_attention.hf.sparse.probe import check_formula, weights_in
from ring_attention.hf.sparse.tokens import Tokens, describe_tokens
from ring_attention.patching import attention_name, lacking
from ring_attention.torch_helpers import dtype_under_autocast, untraced

_LAYER = "sparse_layer"


def running_layer() -> ShardLayer | None:
    run = current_run()
    return None if run is None else run.state.get(_LAYER)


def indexer_of(module: nn.Module) -> Any:
    """That of an attention module, or `None`. DeepSeek V4's is a part of its compressor."""
    return getattr(getattr(module, "compressor", module), "indexer", None)


def run_attention(module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a sparse attention module."""
    if attention_name(module.config) not in OUR_ATTENTIONS:  # A ring of one may still reach it.
        return within(None, stock, *args, **kwargs)
    if (run := current_run()) is None:
        return without_a_ring(module, indexer_of(module), stock, *args, **kwargs)
    if hasattr(module, "compressor") and module.compressor is None:  # It has only a window.
        return stock(*args, **kwargs)
    return _on_ring(module, run, stock, *args, **kwargs)


@untraced
def _on_ring(module: Any, run: ShardRun, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    hidden, given = args[0] if args else kwargs["hidden_states"], kwargs.get("attention_mask")
    tokens = given["compression"] if isinstance(given, dict) else given
    if not isinstance(tokens, Tokens):
        raise ValueError(
            f"{type(module).__name__} got a ready-made attention mask. Pass attention_mask as "
            "(batch, tokens), and mark packed documents by position_ids."
        )
    counts: Any = tokens.counts.to(hidden.device)
    kwargs |= {"attention_mask": counts, "layer_mask": tokens.mask}
    if isinstance(given, dict):
        no_keys = hidden.new_empty(len(hidden), 1, hidden.shape[1], 0)
        kwargs["attention_mask"] = {"compression": counts, "sliding_attention": no_keys}
        kwargs["layer_mask"] = given["sliding_attention"]

    layer = run.state[_LAYER] = _new_layer(module, run, tokens, hidden)
    layer.checks_formula = not getattr(module, "has_known_formula", False)
    try:
        outputs = stock(*args, **kwargs | {"cache": layer})
    finally:
        del run.state[_LAYER]
    module.has_known_formula = True
    if len(outputs) == 3 and not _shares_selection(module):
        return *outputs[:2], None  # The next layer's checkpoint would keep it.
    return outputs


def _new_layer(module: nn.Module, run: ShardRun, tokens: Tokens, hidden: Tensor) -> ShardLayer:
    """Some indexers end in fp32. They select in the layer's own dtype, which kernels are for."""
    dtype = dtype_under_autocast(hidden)
    arguments = run.ring, tokens, dtype, hasattr(indexer_of(module), "topk_blocks")
    if run.cache is None:
        return ShardLayer(*arguments)
    return (PromptLayer if run.cache.place is None else LaterLayer)(run.cache, *arguments)


def _shares_selection(module: Any) -> bool:
    return module.config.indexer_types[module.layer_idx + 1 :][:1] == ["shared"]


def run_indexer(indexer: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of an indexer. MiniMax M3's selects inline, here among no keys."""
    if (layer := running_layer()) is None:
        return stock(*args, **kwargs)
    with torch.no_grad():
        found = stock(*args, **kwargs)
    if hasattr(indexer, "topk_blocks"):
        sizes = indexer.topk_blocks, indexer.block_size, indexer.local_blocks
        return layer.select_blocks(*sizes), None
    if layer.selected is None:
        raise lacking(f"{type(indexer).__name__} selects without transformers' shared functions")
    return found


def keep_latents(module: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """`expand_kv`. Expanding each unit vector finds its map, whatever adapters make that."""
    if (layer := running_layer()) is None:
        return stock(*args, **kwargs)
    compressed, rotary = args
    rank, width = compressed.shape[-1], rotary.shape[-1]
    units = torch.eye(rank, dtype=compressed.dtype, device=compressed.device)[None, None]
    k, v = stock(units, units.new_zeros(1, 1, rank, width))
    if k.shape[1] < module.num_heads:
        compressed = _read_by_all_heads(compressed, module.kv_b_proj.weight.device_mesh)
    latents = torch.cat([compressed, rotary.to(compressed.dtype)], -1).transpose(1, 2)
    layer.latents = Latents(latents, Latent(rank, k[0, ..., : k.shape[-1] - width].mT, v[0].mT))
    return k, v


def _read_by_all_heads(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Under tensor parallelism, `kv_b_proj` would have summed the ranks' gradients of its input."""
    mesh = mesh["tp"] if mesh.ndim > 1 else mesh
    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


# A model file's functions. Each is called as `on_ring(run, stock, ...)`.


def _keys_as_they_are(_: ShardRun, __: Stock, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """transformers would close the gaps that padding leaves."""
    return keys


def _groups(
    run: ShardRun, stock: Stock, states: Tensor, counts: Tensor, group_size: int, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(layer := run.state[_LAYER], LaterLayer):
        return stock(states, counts, group_size, **options)
    return layer.gather(states, group_size), None


def _compress(
    run: ShardRun, stock: Stock, kv: Tensor, gate: Tensor, bias: Tensor, counts: Tensor, **kw: Any
) -> tuple[Tensor | None, ...]:
    """DeepSeek V4's pooling gets each group as a row that goes on from the tokens before it."""
    if isinstance(layer := run.state[_LAYER], LaterLayer):
        return stock(kv, gate, bias, counts, **kw)
    size = len(bias)
    overlap = kw["overlap_groups"] * size
    groups = layer.gather(torch.cat([kv, gate], -1), size, overlap)
    shape, (before, own) = groups.shape[:2], groups.flatten(0, 1).split([overlap, size], 1)
    firsts = layer.tokens.groups[size].numbers.to(kv.device).expand(shape).reshape(-1, 1) * size
    counts = firsts.long() + torch.arange(size + 1, device=kv.device)
    tail = F.pad(before, (0, 0, 0, size))
    entries, positions, *_ = stock(*own.chunk(2, -1), bias, counts, **kw | {"tail": tail})
    return entries[:, 0].unflatten(0, shape), positions.view(shape), None, None


def _select(run: ShardRun, scores: Tensor, top_k: int) -> Selection:
    layer = run.state[_LAYER]
    if layer.checks_formula:  # It waits for the device, and so is done once.
        with run.ring.checked():
            check_formula(scores)
    layer.selected = layer.select(top_k, weights_in(scores))
    return layer.selected


def _select_tokens(
    run: ShardRun, _: Stock, scores: Tensor, counts: Tensor, budget: int, **__: Any
) -> Selection:
    return _select(run, scores, budget)


def _select_groups(
    run: ShardRun, _: Stock, scores: Tensor, counts: Tensor, budget: int, **options: Any
) -> Selection | Tensor:
    layer = run.state[_LAYER]
    if layer.entries is not None:  # DeepSeek V4's budget counts groups, to which it attends.
        _select(run, scores, budget)
        return counts.new_empty(*scores.shape[:2], 0)
    groups = _select(run, scores, budget // options["group_size"])
    return layer.tokens_of(groups, unfinished=options.get("include_tail", True))


def _no_dense_mask(*_: Any, **__: Any) -> None:
    """The layer passes its selection to attention too."""


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "create_compression_mask": describe_tokens,
    "prepare_indexer_keys": _keys_as_they_are,
    "prepare_compression_groups": _groups,
    "compress_kv": _compress,
    "select_indexer_tokens": _select_tokens,
    "select_compression_indices": _select_groups,
    "build_attention_mask_from_topk": _no_dense_mask,
}
