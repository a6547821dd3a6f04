"""Images, video and sound: each rank encodes a share, and each feature goes to its token's rank.

The model's `forward` gets this rank's share in place of the whole media, and its `get_*_features`
methods return the features of this rank's tokens in place of those of that share.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.features.whole_embeddings import EMBEDS_WHOLE
from ring_attention.hf.media.cuts import Units, deal
from ring_attention.hf.media.delivery import NOWHERE, deliver, features_of, replace_features
from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.media.entries import (
    DTYPE_PROBE,
    KIND_OF,
    KINDS,
    SIGNALS,
    TOKENS,
    UNCAST,
    Entries,
    blank,
    kinds_of,
    media_in,
)
from ring_attention.hf.structure import language_model
from ring_attention.patching import is_zero_partitioned, is_zero_reduced, wrap_method
from ring_attention.ring import Ring
from ring_attention.torch_helpers import own_generator

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_COMPRESSION = "video_compression_mask"  # VideoLLaMA 3's flags on the features that have a token.
_NEVER_COMPARED = (
    "that was never compared with its unsharded run. Leave it out, or run without shard_batch"
)
_SAME_MEDIA = "Give all rings the same kinds in each pass, or use one ring"


class _Share(NamedTuple):
    """What this rank encodes of one kind of media."""

    kind: str
    holders: Tensor  # The rank of each of the batch's placeholders, in order.
    units: Units | None  # Without any, every rank encodes everything.
    is_blank: bool
    compression: Tensor | None = None


class Media(Feature):
    media = frozenset(KIND_OF)

    def applies(self, model: Any) -> bool:
        return model.config.model_type in ENCODERS

    def install(self, model: Any) -> None:
        for part in model.modules():
            for kind in KINDS:
                if isinstance(part, PreTrainedModel) and hasattr(part, _getter(kind)):
                    wrap_method(part, _getter(kind), functools.partial(_encode, kind))

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        probe = run.inputs.pop(DTYPE_PROBE, None)
        if not (media_in(run.inputs) or notes_of(run.ring).absent_media):
            return forward()
        dtype = None if probe is None or probe.dtype == UNCAST else probe.dtype
        waiting = _take_shares(model, run, dtype)
        outputs = forward()
        if waiting:
            raise ValueError(
                f"{type(model).__name__} did not encode the batch's {waiting[0].kind}. Pass all "
                "that the processor gives, to a model that has such an encoder."
            )
        return outputs


def _getter(kind: str) -> str:
    return f"get_{kind}_features"


@torch.compiler.disable
def _take_shares(model: Any, run: ShardRun, dtype: torch.dtype | None) -> list[_Share]:
    """Replace the media among the model's keywords by this rank's shares of them."""
    ring, given, ids = run.ring, media_in(run.inputs), run.inputs.get("input_ids")
    absent, encoders = notes_of(ring).absent_media, ENCODERS[model.config.model_type]
    for kind in sorted((absent | given).keys() & encoders.keys()):
        _agree_on_route(model, kind, (absent | given)[kind], run)
    _check_taken(model, absent | given, run.inputs)
    _check_in_step(model, absent | given, run)
    if ids is None:  # Only other rings have media.
        return []
    if any(encoders[kind].cut is None for kind in given):
        for entries in given.values():
            run.inputs |= _uploaded(entries, ids.device, dtype)
        run.state[EMBEDS_WHOLE] = True
        return []

    all_ids = ring.unshard(ids).cpu()
    holders = torch.empty(ring.seq_len, dtype=torch.int64, device="cpu")
    for rank, positions in enumerate(ring.shards):
        holders[positions] = rank

    def holders_of(kind: str) -> Tensor:
        return holders.expand_as(all_ids)[all_ids == _placeholder(model, kind)]

    shares = []
    for kind, entries in given.items():
        for name in entries:
            del run.inputs[name]
        compression = entries.pop(_COMPRESSION, None)
        units, is_blank = units_of(model, kind, entries), False
        if units is not None:
            own = deal(units.costs, ring.size)[ring.rank]
            is_blank = not own
            entries = _smallest_blank(units) if is_blank else units.take(own.start, own.stop)
        run.inputs |= _uploaded(entries, ids.device, dtype)
        shares.append(_Share(kind, holders_of(kind), units, is_blank, compression))

    for kind, entries in absent.items():
        # Kinds that have one placeholder never meet in a batch, and pass the same encoder.
        taken = {_placeholder(model, share.kind) for share in shares}
        if encoders[kind].cut is not None and _placeholder(model, kind) not in taken:
            entries = {name: x for name, x in entries.items() if name != _COMPRESSION}
            units = units_of(model, kind, entries)
            entries = entries if units is None else _smallest_blank(units)
            run.inputs |= _uploaded(entries, ids.device, dtype)
            shares.append(_Share(kind, holders_of(kind), units=None, is_blank=True))
    run.state["media"] = sorted(shares, key=lambda share: KINDS.index(share.kind))
    return run.state["media"]


def _agree_on_route(model: Any, kind: str, entries: Entries, run: ShardRun) -> None:
    """Send a blank through the modules that other rings' media pass, and refuse two routes.

    The ranks ask each other here, since a keyword for the model need not pass `shard_batch`.
    """
    if (route := ENCODERS[model.config.model_type][kind].route) is None:
        return
    (keyword, ends), sharder = route, _sharder_of(model, run)
    if not (sharder or (model.can_generate() and run.inputs.get("labels") is not None)):
        return  # With neither weights nor a loss to share, the rings need not be in step.
    own, is_blank = run.inputs.get(keyword, False), kind not in media_in(run.inputs)
    routes = [] if is_blank else [bool(own) if own in (False, True) else str(own)]
    for group in notes_of(run.ring).loss_groups or ():
        routes = [x for part in Ring(0, group).gather(routes, f"comparing {keyword}") for x in part]
    for other in routes:
        _check_taken(model, {kind: entries}, run.inputs | {keyword: other})
    if is_blank and routes:
        run.inputs[keyword] = routes[0]
    paths = nn.ModuleList(x for name, x in model.named_modules() if name.endswith(ends))
    if sharder and len(set(routes)) > 1 and _is_waited_for(paths, sharder):
        raise ValueError(
            f"Under {sharder}, all ranks must run the same layers of {type(model).__name__}, but "
            f"they differ in {keyword}. Give all rings the same {keyword} in each pass, or use one "
            "ring."
        )


def _is_waited_for(part: nn.Module, sharder: str) -> bool:
    """Whether ranks that skip `part` would leave the others waiting for weights or gradients."""
    is_gathered = sharder == "ZeRO-3" or any(isinstance(x, FSDPModule) for x in part.modules())
    is_trained = any(weight.requires_grad for weight in part.parameters())
    return is_gathered or (is_trained and torch.is_grad_enabled())


def _check_taken(model: Any, media: dict[str, Entries], inputs: dict[str, Any]) -> None:
    for kind, entries in media.items():
        encoder = ENCODERS[model.config.model_type].get(kind)
        reason = encoder.refusal(model.config, inputs) if encoder else _NEVER_COMPARED
        if encoder and encoder.cut is None and all(inputs.get(x) is not None for x in TOKENS):
            reason = "it embeds the whole sequence from input_ids. Pass no inputs_embeds"
        if reason:
            name = min(SIGNALS & entries.keys())
            raise ValueError(f"{type(model).__name__} cannot take {name} on a ring: {reason}.")


def _check_in_step(model: Any, media: dict[str, Entries], run: ShardRun) -> None:
    """Refuse what would have ranks run different layers, and wait for each other's weights."""
    name = type(model).__name__
    parts = (part for kind in media for part in _parts_in_training(model, kind))
    if run.ring.size > 1 and any(getattr(part, "layerdrop", 0) for part in parts):
        raise ValueError(
            f"The layerdrop of {name}'s encoder would skip other layers on each rank. Set it to "
            "0.0 in the encoder's configuration before loading, or call eval() on the encoder."
        )
    if (difference := _how_rings_differ(model, run)) and (sharder := _sharder_of(model, run)):
        raise ValueError(
            f"Under {sharder}, all ranks must run the same layers of {name}, but {difference}."
        )


def _how_rings_differ(model: Any, run: ShardRun) -> str | None:
    """What in this pass has the rings use different weights, in spite of blanks, and the fix."""
    notes, encoders = notes_of(run.ring), ENCODERS[model.config.model_type]
    rings = [notes.given, *map(frozenset, notes.inputs_of_other_rings)]
    if _some_ring_embeds(run):
        return "a ring has inputs_embeds in a pass with media. Give all rings input_ids alone"
    kinds = [kinds_of(names) for names in rings]
    present = sorted(frozenset.union(*kinds) & encoders.keys())
    for kind in present:
        signals = {frozenset(x for x in names & SIGNALS if KIND_OF[x] == kind) for names in rings}
        if len(signals := signals - {frozenset()}) > 1:
            uneven = frozenset.union(*signals) - frozenset.intersection(*signals)
            return f"only some rings' {kind} inputs have {min(uneven)}. {_SAME_MEDIA}"
        is_apart = encoders[kind].has_own_weights and "image" in present
        if len(set(kinds)) > 1 and (encoders[kind].cut is None or is_apart):
            return (
                f"the rings' batches have different kinds of media, and in a pass with {kind} no "
                f"blank can stand for a missing kind. {_SAME_MEDIA}"
            )
    return None


def _some_ring_embeds(run: ShardRun) -> bool:
    """Whether this ring has no ids to place a blank by, or the rings differ in passing ids."""
    notes = notes_of(run.ring)
    ways = {TOKENS.intersection(names) for names in (notes.given, *notes.inputs_of_other_rings)}
    return run.inputs.get("input_ids") is None or len(ways) > 1


def _sharder_of(model: Any, run: ShardRun) -> str | None:
    """What has the ranks wait for each other's weights or gradients, where they embed a batch."""
    if any(isinstance(part, FSDPModule) for part in model.modules()):
        return "FSDP2"
    if is_zero_partitioned(model):
        return "ZeRO-3"
    text = language_model(model)
    weights = set(model.parameters()) - set(text.parameters())
    if (head := model.get_output_embeddings()) is not None:
        weights -= set(head.parameters())
    if hasattr(text, "embed_tokens_extend"):  # Phi-4's language model holds its encoders.
        weights |= set(text.embed_tokens_extend.parameters())
    if _some_ring_embeds(run):
        weights |= set(text.get_input_embeddings().parameters())
    return "ZeRO" if any(map(is_zero_reduced, weights)) else None


def _placeholder(model: Any, kind: str) -> int:
    """The id of the tokens that features of this kind replace."""
    setting = ENCODERS[model.config.model_type][kind].token or f"{kind}_token_id"
    return getattr(model.config, setting)


def _smallest_blank(units: Units) -> Entries:
    """DDP and FSDP2 need all their ranks to run an encoder, so one without media encodes this."""
    cheapest = units.costs.index(min(units.costs))
    return blank(units.take(cheapest, cheapest + 1))


def units_of(model: Any, kind: str, entries: Entries) -> Units | None:
    """The units that ranks may encode apart, or `None` if each must encode everything."""
    if not all(isinstance(x, Tensor) for name, x in entries.items() if name in SIGNALS):
        return None
    if _batch_norms(model, kind):  # They make each item's features depend on the others.
        return None
    cut = ENCODERS[model.config.model_type][kind].cut
    return None if cut is None else cut(entries, model.config)


def _parts_in_training(part: nn.Module, kind: str) -> Iterator[nn.Module]:
    """The modules in training mode that this kind may pass. Images pass no encoder of sound."""
    if kind == "audio" or getattr(part, "input_modalities", None) not in ("audio", ("audio",)):
        if part.training:
            yield part
        for child in part.children():
            yield from _parts_in_training(child, kind)


def _batch_norms(model: Any, kind: str) -> list[nn.Module]:
    return [part for part in _parts_in_training(model, kind) if isinstance(part, _BATCH_NORMS)]


@contextmanager
def _statistics_kept(norm: Any) -> Iterator[None]:
    """A blank must not move the running mean and variance of a batch norm."""
    momentum, norm.momentum = norm.momentum, 0.0
    try:
        yield
    finally:
        norm.momentum = momentum


def _uploaded(entries: Entries, device: torch.device, dtype: torch.dtype | None) -> Entries:
    return entries | {
        name: x.to(device, dtype if x.is_floating_point() else None).contiguous()
        for name, x in entries.items()
        if isinstance(x, Tensor)
    }


@torch.compiler.disable
def _encode(kind: str, model: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """A `get_*_features` method, which gets this rank's share and answers for its tokens."""
    run = current_run()
    if run is None:
        return stock(*args, **kwargs)
    # Models pass their keywords on, but those that describe the shard are not for an encoder.
    named = inspect.signature(getattr(type(model), _getter(kind))).parameters
    of_shard = {name for name, x in run.inputs.items() if isinstance(x, Tensor | Ring)}
    dropped = of_shard - named.keys() - KIND_OF.keys()
    kwargs = {name: x for name, x in kwargs.items() if name not in dropped}
    if EMBEDS_WHOLE in run.state:
        return within(None, stock, *args, **kwargs)

    if not (waiting := run.state.get("media")):
        raise ValueError(
            f"While a shard runs, {_getter(kind)} got other media than the shard's. Pass them in "
            "the batch, under the processor's names, or encode them outside this forward."
        )
    # Perception LM encodes its video with the method for images.
    kinds = [share.kind for share in waiting]
    share = waiting.pop(kinds.index(kind) if kind in kinds else 0)
    with run.ring.checked(), ExitStack() as stack:
        if model.training and share.units is not None:  # Other items get other dropout and noise.
            stack.enter_context(own_generator(run.inputs["input_ids"].device, run.ring.rank))
        for norm in _batch_norms(model, share.kind) if share.is_blank else ():
            stack.enter_context(_statistics_kept(norm))
        encoded = within(None, stock, *args, **kwargs | {"return_dict": True})
    replace_features(encoded, _for_own_tokens(share, run.ring, features_of(encoded)))
    return encoded


def _for_own_tokens(share: _Share, ring: Ring, features: list[Tensor]) -> list[Tensor]:
    count = 0 if share.is_blank else len(features[0])
    if share.units is None:
        rows = (_receivers(share, count) == ring.rank).nonzero().flatten()
        return [x[rows.to(x.device)] for x in features]
    counts = ring.gather(count, "counting an encoder's features")
    return deliver(features, _receivers(share, sum(counts)).split(counts), ring)


def _receivers(share: _Share, count: int) -> Tensor:
    """The rank that takes each of the `count` features that the whole ring has encoded."""
    rows = torch.arange(count, device="cpu")
    if share.units is not None and share.units.kept is not None:
        rows = rows[share.units.kept(count)]
    if share.compression is not None:
        rows = rows[share.compression.cpu()]
    if len(rows) != len(share.holders):
        raise ValueError(
            f"The batch has {len(share.holders)} {share.kind} tokens, but its encoder gives "
            f"{len(rows)} features. Pass what the processor gives, and do not truncate within an "
            "image, a video or a sound."
        )
    return rows.new_full((count,), NOWHERE).index_copy_(0, rows, share.holders)
