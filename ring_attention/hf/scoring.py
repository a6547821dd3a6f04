"""`loss()` and `log_probs()`: what a model makes of a shard's labels, without whole logits."""

import sys
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.batch import IGNORE, without_loss
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.enabling import enabled_model_in, is_enabled
from ring_attention.hf.features.head import HeadRequest, deferred_head_of, unrounded
from ring_attention.hf.structure import Head, head_of
from ring_attention.nn.log_probs import as_asked, check_range, check_scoring
from ring_attention.patching import has_hooks
from ring_attention.ring import Ring

_SAME_SCORING = "Pass the same on all ranks of the ring."


def loss(model: nn.Module, shard: Mapping[str, Any]) -> Tensor:
    """The value and the gradients of `model(**shard).loss`, a chunk of logits at a time.

    Args:
        model: A model that went through `enable`, within its wrappers, such as DDP's or peft's.
        shard: What `shard_batch` returned.

    Raises:
        ValueError: The model does something to its logits that needs them whole.
    """
    inner = _checked_model(model, shard, "labels", (Head.CAUSAL, Head.TOKENS, Head.SEQUENCES))
    request = {} if deferred_head_of(inner) is None else {"head_request": HeadRequest(inner)}
    found = model(**{**shard, "return_dict": True}, **request).loss
    if found is None:
        raise ValueError(f"{type(inner).__name__} returned no loss. Put labels in the batch.")
    return found


def sparing_logits(model: Any, shard: dict[str, Any]) -> dict[str, Any]:
    """`shard`, asking for the loss as `loss` does, unless that would refuse.

    A forward, a hook or a wrapper of the user's own may read the logits, so it is not asked.
    """
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft's.
    if not (isinstance(shard.get("ring"), Ring) and "labels" in shard and is_enabled(inner)):
        return shard
    head = deferred_head_of(inner)
    if head is None or not (inner.ring_setup.has_stock_forward and head.can_defer(inner)):
        return shard
    if any(map(has_hooks, (model, inner, inner.get_output_embeddings()))):
        return shard
    _checked_model(inner, shard, "labels", (Head.CAUSAL,))
    return {**shard, "head_request": HeadRequest(inner)}


def log_probs(
    model: nn.Module,
    shard: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    statistics: bool = False,
) -> Any:
    """Each labelled token's log-probability given those before it, a chunk of logits at a time.

    A loss that each rank builds from the result in the same way needs no correction: its gradients,
    averaged over the ranks as DDP and FSDP2 do, are those of one process.

    Args:
        model: A causal language model that went through `enable`, within its wrappers.
        shard: What `shard_batch` returned.
        temperature: Divide the model's logits by it, as sampling does.
        statistics: Return `nn.TokenScores`, which have the entropy too.

    Returns:
        `(batch, length)` in fp32, the same on each rank of the ring. It lines up with the batch's
        `input_ids` and `labels`, and is 0 at the first token and at those without a label. With
        `statistics`, `TokenScores` of such tensors.
    """
    found = next_scores(model, shard, temperature, statistics)
    return as_asked(F.pad(found[:, :-1], (0, 0, 1, 0)))


def next_scores(
    model: nn.Module, shard: Mapping[str, Any], temperature: float, statistics: bool
) -> Tensor:
    """`log_probs` as `(batch, length, columns)`, lined up with the whole batch's `shift_labels`."""
    inner, ring = _checked_model(model, shard, "shift_labels", (Head.CAUSAL,)), shard["ring"]
    with ring.checked():
        check_scoring(temperature, statistics)
    ring.expect_same("temperature or statistics", [(float(temperature), statistics)], _SAME_SCORING)
    request = HeadRequest(inner, shard["shift_labels"], float(temperature), statistics)
    inputs = without_loss(shard)
    # They return in the place of the logits, so that DDP and FSDP2 see them among the outputs.
    returned = model(**inputs | {"return_dict": True}, head_request=request).logits
    if request.scores is None:
        raise request.refusal("has a forward that replaced the one from hf.enable")
    own, notes = unrounded(returned, request.scores), notes_of(ring)
    if notes.ring_weight != 1 and own.requires_grad:  # A mean over ranks favours larger rings.
        own.register_hook(lambda gradient: gradient * notes.ring_weight)
    return ring.unshard(own)[:, : notes.length]


def _checked_model(model: nn.Module, shard: Any, labels: str, heads: tuple[Head, ...]) -> Any:
    ring = shard.get("ring") if isinstance(shard, Mapping) else None
    if not isinstance(ring, Ring):
        raise TypeError("shard carries no ring. Pass what hf.shard_batch(batch) returned.")
    with ring.checked():
        inner = enabled_model_in(model)
        if head_of(inner) not in heads:
            raise ValueError(
                f"{type(inner).__name__} does not predict the next token. Load it with "
                "AutoModelForCausalLM."
            )
        if shard.get(labels) is None:
            raise ValueError(
                f"The shard has no {labels}. Put labels in the batch, and pass all that "
                "hf.shard_batch returned."
            )
        if head_of(inner) is Head.CAUSAL and shard.get("shift_labels") is not None:
            # Here, the other ranks can still be told.
            targets, head = shard["shift_labels"], inner.get_output_embeddings()
            check_range(targets[targets != IGNORE], getattr(head, "out_features", sys.maxsize))
    return inner
