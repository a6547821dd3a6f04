"""An encoder's output, of which each row of features goes to the rank that holds its token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.ring import Ring

NOWHERE = -1  # In place of a rank, for a row that no token takes.


class _Fields(NamedTuple):
    """Where the output of a `get_*_features` method has its features."""

    main: Any  # Those that take the placeholders' embeddings, unless there are only deep ones.
    deep: list[Any]  # Those that a deep stack adds after each of its first layers.
    layers: list[int]  # Granite names those layers.
    is_masked: bool  # Gemma 4's sound is padded, and comes with a mask.

    @property
    def all(self) -> list[Any]:
        return self.deep if self.main is None else [self.main, *self.deep]


def _fields(encoded: Any) -> _Fields:
    """They are attributes, and not always keys: a model may set one that its output lacks."""
    deep = list(getattr(encoded, "deepstack_features", None) or ())
    layers = [x[0] for x in deep if isinstance(x, tuple) and isinstance(x[0], int)]
    main = getattr(encoded, "pooler_output", None)
    if main is None and not deep:  # Fuyu and the Omni models read this.
        main = encoded.last_hidden_state
    has_mask = getattr(encoded, "attention_mask", None) is not None
    is_masked = has_mask and getattr(main, "ndim", 0) == 3
    return _Fields(main, [x[1] for x in deep] if layers else deep, layers, is_masked)


def features_of(encoded: Any) -> list[Tensor]:
    """Each set of features in the output of a `get_*_features` method, as `(rows, width)`."""
    fields = _fields(encoded)
    if fields.is_masked:
        return [fields.main[encoded.attention_mask.to(fields.main.device, torch.bool)]]
    return [_rows(x) for x in fields.all]


def replace_features(encoded: Any, features: list[Tensor]) -> None:
    """Put these in the place of `features_of(encoded)`, as the features of a single item."""
    fields = _fields(encoded)
    found = [_shaped_like(rows, x) for rows, x in zip(features, fields.all, strict=True)]
    if fields.main is not None:
        main = found.pop(0)
        if getattr(encoded, "pooler_output", None) is fields.main:
            encoded.pooler_output = main
        if getattr(encoded, "last_hidden_state", None) is fields.main:
            encoded.last_hidden_state = main
        if fields.is_masked:
            encoded.attention_mask = main.new_ones(main.shape[:2], dtype=torch.bool)
    if fields.deep:
        named = list(zip(fields.layers, found, strict=False))
        encoded.deepstack_features = named or found


def _rows(features: Any) -> Tensor:
    """`(rows, width)`, from one tensor or from one for each item."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([_rows(item) for item in features])


def _shaped_like(rows: Tensor, features: Any) -> Any:
    if isinstance(features, Tensor):
        return rows[(None,) * (features.dim() - 2)]
    return (_shaped_like(rows, features[0]),)


def deliver(features: list[Tensor], receivers: Sequence[Tensor], ring: Ring) -> list[Tensor]:
    """The rows that all ranks have for this one, in order. Gradients travel back.

    `receivers` has, for each rank, the rank that each of its first rows goes to.
    """
    own = receivers[ring.rank]
    order = own.argsort(stable=True)[int((own == NOWHERE).sum()) :].to(features[0].device)
    sent = own[own != NOWHERE].bincount(minlength=ring.size).tolist()
    expected = [int((theirs == ring.rank).sum()) for theirs in receivers]
    arrived = ring.all_to_all(
        *((x[order].split(sent), [(count, x.shape[1]) for count in expected]) for x in features),
        operation="sharing an encoder's features",
        compared={"features": [len(theirs) for theirs in receivers]},
    )
    return [torch.cat(list(parts)) for parts in arrived]
