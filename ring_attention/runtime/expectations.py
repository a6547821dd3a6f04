"""What a `Ring` notes for its next check: fingerprints, and that its layout was asked for.

Where a compiler or a dispatch mode watches, each note is an opaque operator on the ring's handle.
So it is made whenever the graph runs, and a new ring needs no new graph.
"""

import numbers
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ring_attention.masks.handles import resolve
from ring_attention.runtime.ring_state import Sharding
from ring_attention.torch_internals import dispatcher_is_watched
from ring_attention.transport.check.comparison import MOST_KEPT, is_due
from ring_attention.transport.check.fingerprints import COMPUTED, Fingerprint, can_fingerprint

SAME_BATCH = (
    "Give all ranks of a ring the same batches, in the same order: sample, shuffle and seed by the "
    "ring's number and not by the rank, as in DistributedSampler(data, rings, ring_number)."
)
SAME_WEIGHTS = (
    "Wrap the model in DDP or FSDP2 over all ranks, or without training, seed or load it alike on "
    "all. Every rank must also run the same layers, so draw any that are skipped from one seed."
)
_WEIGHTS_SAMPLED = 6  # Of the trained ones, and as many of the frozen.


def expect_same(
    handle: Tensor,
    name: str,
    advice: str,
    value: object,
    *,
    rounding: float = COMPUTED,
    slack: float | None = None,
    every_layer: bool = False,
) -> None:
    """Leave the fingerprint of `value` on the ring. See `is_due` for `every_layer`."""
    tensors: list[Tensor] = []
    text = _describe(value, tensors)
    leave = torch.ops.ring_attention.expect_same if _is_watched() else _leave
    leave(handle, name, advice, tensors, text, rounding, slack, every_layer)


def asked_positions(handle: Tensor, positions: Tensor, whole: Tensor | None = None) -> Tensor:
    """A copy of `positions`, whose caller thus knows the layout, and may shard `whole` by it."""
    if whole is not None:
        whole = whole.detach() if _is_plain(whole) else None
    ask = torch.ops.ring_attention.asked_positions if _is_watched() else _ask
    return ask(handle, positions, whole)


def sample_weights(weights: Iterable[Tensor]) -> list[Tensor]:
    """A few matrices from the first to the last of `weights`: trained ones, and frozen ones.

    FSDP1 and ZeRO-3 keep each rank's own part of a weight as a vector, so vectors are left out.
    """
    matrices = [x for x in weights if x.dim() > 1 and _is_plain(x)]
    chosen = []
    for trained in (True, False):
        kind = [x for x in matrices if x.requires_grad == trained]
        count = min(len(kind), _WEIGHTS_SAMPLED)
        chosen += [kind[i * (len(kind) - 1) // max(count - 1, 1)] for i in range(count)]
    return chosen


def _is_watched() -> bool:
    return torch.compiler.is_compiling() or dispatcher_is_watched()


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def _describe(value: object, tensors: list[Tensor]) -> str:
    """`value` as text, but for its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        if _is_plain(value):
            tensors.append(value.detach())
        return "tensor"
    if isinstance(value, Mapping):
        keys = sorted(value, key=str)
        return "{" + ", ".join([f"{key}: {_describe(value[key], tensors)}" for key in keys]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join([_describe(each, tensors) for each in value]) + "]"
    if value is None or isinstance(value, (str, bool)):
        return str(value)
    if isinstance(value, numbers.Number):  # As text, each new number would need a new graph.
        return "number" if torch.compiler.is_compiling() else str(value)
    return "object"


def _leave(
    handle: Tensor,
    name: str,
    advice: str,
    tensors: Sequence[Tensor],
    text: str,
    rounding: float,
    slack: float | None,
    every_layer: bool,
) -> None:
    ring: Sharding = resolve(handle)
    if every_layer and any(x.is_cuda for x in tensors) and not is_due(ring.transport.checks):
        return
    left = ring.fingerprints if ring.length else ring.transport.fingerprints
    if len(left) < MOST_KEPT and all(map(can_fingerprint, tensors)):
        left.append(Fingerprint(name, advice, tensors, text, rounding, slack))


def _ask(handle: Tensor, positions: Tensor, whole: Tensor | None) -> Tensor:
    resolve(handle).note_layout_asked()
    if whole is not None:
        name = f"the {whole.dtype} tensor of shape {tuple(whole.shape)} that they sharded"
        _leave(handle, name, SAME_BATCH, [whole], "", COMPUTED, None, False)
    return positions.clone()


_library = torch.library.Library("ring_attention", "FRAGMENT")
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(
    "expect_same(Tensor ring, str name, str advice, Tensor[] tensors, str text, float rounding, "
    "float? slack, bool every_layer) -> ()",
    tags=_TAGS,
)
_library.define(
    "asked_positions(Tensor ring, Tensor positions, Tensor? whole) -> Tensor", tags=_TAGS
)
_library.impl("expect_same", _leave, "CompositeExplicitAutograd")
_library.impl("asked_positions", _ask, "CompositeExplicitAutograd")
torch.library.register_fake("ring_attention::expect_same", lambda *_: None, lib=_library)
torch.library.register_fake(
    "ring_attention::asked_positions",
    lambda ring, positions, whole: torch.empty_like(positions),
    lib=_library,
)
torch.library.register_vmap(
    "ring_attention::asked_positions",
    lambda info, dims, ring, positions, whole: (asked_positions(ring, positions), None),
    lib=_library,
)
torch.library.register_vmap("ring_attention::expect_same", lambda *_: (None, None), lib=_library)
# It has no result, so a compiler would otherwise drop it.
torch.fx.node.has_side_effect(torch.ops.ring_attention.expect_same.default)
