"""`shard_batch()`: from a whole batch to this rank's keywords for the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import Group, groups_of
from ring_attention.hf.accelerator.notes import note_batch, note_rings, note_step
from ring_attention.hf.batch import IGNORE, LABELS
from ring_attention.hf.batch.floats import differing_floats, float_entries
from ring_attention.hf.batch.notes import AsSharded, ShardNotes
from ring_attention.hf.batch.reading import Sequences, read_batch
from ring_attention.hf.keywords import check_ring_options
from ring_attention.hf.media.entries import (
    DTYPE_PROBE,
    SIGNALS,
    TOKENS,
    UNCAST,
    Entries,
    OnHost,
    blank_as_text,
    blank_from_text,
    kept_on_host,
    kinds_of,
    media_in,
)
from ring_attention.hf.model.guards import check_any_model
from ring_attention.patching import before_any_model_runs
from ring_attention.ring import Ring
from ring_attention.torch_helpers import upload
from ring_attention.torch_internals import version_of

_NAME = "hf.shard_batch()"
_SAME_BATCH = (
    "They hold different batches. Give all ranks of a ring the same: sample, shuffle and seed by "
    "the ring's number and not by the rank, with a RingSampler in place of a DistributedSampler. "
    "With several rings, pass this rank's as the group, or call a RingAccelerator's shard_batch."
)
# With fewer tokens than this for each rank, the balanced layout might leave some rank none.
_TINY_SHARD = 64


class _Report(NamedTuple):
    """What one rank tells all those whose losses are averaged with its own."""

    type_error: str | None
    value_error: str | None
    disagreement: str | None  # How the batches of this rank's ring differ.
    compares_floats: bool
    ring_size: int
    # What the whole ring's batches hold:
    batches: int
    counted_batches: int  # Without those that only keep the ring in step.
    predicted: int  # Tokens with a shifted label, which a causal language model predicts.
    labelled: int  # Tokens with a label of their own.
    rows: int
    inputs: list[list[str]]  # The names of the ids or embeddings and the media in each batch.


def shard_batch(
    batch: Mapping[str, Any], group: Group = None, *, loss_group: Group = None, **ring_options: Any
) -> dict[str, Any]:
    """This rank's share of `batch`, for a model that went through `enable`.

    All ranks of `loss_group` call it together. If the ranks of a ring hold different batches, or
    one is invalid, they all raise.

    Args:
        batch: What a tokenizer or collator gives, the same on each rank of the ring: `input_ids`
            `(batch, length)` and, at will, `attention_mask`, `labels`, and `position_ids`,
            `cu_seq_lens_q` or `seq_idx` to mark packed documents. Without `labels`, each token is
            predicted from the earlier ones of its document. `inputs_embeds` may stand for
            `input_ids`, a classifier's `labels` may have one entry a row, and a
            processor's images, video and sound stay whole, where they are.
        group: The ring's `ProcessGroup` or 1-D `DeviceMesh`. The default is the world.
        loss_group: The ranks whose gradients are averaged, data-parallel and ring: a
            `ProcessGroup` or any `DeviceMesh`. The default is the world. The loss on each of them
            is the mean over all their labelled tokens.
        ring_options: Keywords for `Ring`, such as `layout`. Positions and labels follow a `mask`.

    Returns:
        Keywords for the model: `(batch, local length)` tensors on the device of `input_ids`, the
        loss's divisor as `num_items_in_batch`, and the `Ring` as `ring`. A sequence shorter than
        the ring is padded to one token for each rank.
    """
    (shard,) = _shard_together(shard_batch, [batch], group, loss_group, ring_options)
    note_batch()
    return shard


def shard_batches(
    batches: Sequence[Mapping[str, Any]],
    group: Group = None,
    *,
    loss_group: Group = None,
    **ring_options: Any,
) -> list[dict[str, Any]]:
    """`shard_batch` for the micro-batches of one step, whose losses then add up to the mean."""
    shards = _shard_together(shard_batches, batches, group, loss_group, ring_options)
    note_step(len(shards))
    return shards


def _shard_together(
    called: Callable[..., Any],
    batches: Sequence[Mapping[str, Any]],
    group: Group,
    loss_group: Group,
    ring_options: dict[str, Any],
) -> list[dict[str, Any]]:
    wholes, type_error, value_error = [], None, None
    try:  # An error is raised further down, once no rank is left waiting for this one.
        check_ring_options(called, ring_options, decided=("cu_seqlens",))
        wholes = [read_batch(batch, ring_options.get("mask")) for batch in batches]
    except TypeError as error:
        type_error = str(error)
    except ValueError as error:
        value_error = str(error)
    check = bool(ring_options.get("check", True))
    ranks = Ring(0, group, check=check)
    own = _Report(
        type_error,
        value_error,
        _disagreement(wholes, ranks),
        check and ranks.size > 1 and any(float_entries(wholes)),
        ranks.size,
        batches=len(wholes),
        counted_batches=sum(not whole.is_filler for whole in wholes),
        predicted=sum(whole.count("shift_labels") for whole in wholes),
        labelled=sum(whole.count("labels") for whole in wholes),
        rows=sum(whole.shape[0] for whole in wholes if not whole.is_filler),
        inputs=[sorted(whole.given & (TOKENS | SIGNALS)) for whole in wholes],
    )
    reports = [_Report(*report) for report in _gather(own, loss_group)]
    _raise_first_problem(reports)
    if any(report.compares_floats for report in reports):
        found = differing_floats(wholes if check else [], ranks, _NAME)
        if name := next(filter(None, _gather(found, loss_group)), None):
            raise ValueError(f"The ranks of a ring disagree on {name}. {_SAME_BATCH}")
    if ranks.size > 1:
        before_any_model_runs(check_any_model)
    if any(report.ring_size > 1 for report in reports):
        note_rings()

    def per_rank(count: str) -> float:
        """The step's total, over the number of ranks. Each rank has counted for its whole ring."""
        total = sum(getattr(report, count) / report.ring_size for report in reports)
        return max(round(total, 3), 1) / len(reports)

    rings = round(sum(1 / report.ring_size for report in reports), 3)
    shards = [_shard(whole, group, ranks.size, ring_options) for whole in wholes]
    for whole, shard, others in zip(wholes, shards, _other_inputs(own, reports), strict=True):
        absent_media = _absent_media(whole, others, ranks, loss_group)
        if absent_media or any(isinstance(x, OnHost) for x in shard.values()):
            shard[DTYPE_PROBE] = torch.empty(0, dtype=UNCAST, device="cpu")
        # A divisor is a float, because FSDP2 would round a tensor to the weights' dtype.
        shard["num_items_in_batch"] = per_rank("predicted")
        labels = {name: shard[name] for name in LABELS if name in whole.tokens}
        shard["ring"].notes["hf"] = ShardNotes(
            given=whole.given,
            length=whole.shape[1],
            compares_models=check and rings < len(reports),
            key_mask=shard.get("attention_mask"),
            branch_span=whole.branch_span,
            extremes=whole.extremes(),
            labels={name: AsSharded(x, version_of(x)) for name, x in labels.items()},
            absent_media=absent_media,
            inputs_of_other_rings=others,
            loss_groups=_loss_groups(loss_group, reports),
            labelled=per_rank("labelled"),
            rows=per_rank("rows") * ranks.size,
            ring_weight=len(reports) / (rings * ranks.size),
            router_weight=1 / (per_rank("counted_batches") * ranks.size),
            is_filler=whole.is_filler,
        )
    return shards


def _other_inputs(own: _Report, reports: list[_Report]) -> list[tuple[tuple[str, ...], ...]]:
    """For each micro-batch, the `inputs` of those rings that differ in them from this one."""
    if any(report.batches != own.batches for report in reports):  # The passes are not in step.
        return [() for _ in own.inputs]
    return [
        tuple(sorted({tuple(report.inputs[index]) for report in reports} - {tuple(names)}))
        for index, names in enumerate(own.inputs)
    ]


def _absent_media(
    whole: Sequences, others: Sequence[Sequence[str]], ranks: Ring, loss_group: Group
) -> dict[str, Entries]:
    """Blanks of the kinds of media that this ring lacks, and that some of the `others` have."""
    held, absent = media_in(whole.rest), {}
    kinds = [kinds_of(names) for names in (whole.given, *others)]
    for kind in sorted(frozenset.union(*kinds) - frozenset.intersection(*kinds)):
        sends = ranks.rank == 0 and kind in held
        blanks = _gather(blank_as_text(held[kind]) if sends else None, loss_group)
        if kind not in held:
            absent[kind] = blank_from_text(min(filter(None, blanks), key=len))
    return absent


def _gather(value: Any, group: Group) -> list[Any]:
    """`value` from every rank of `group`, which may be a mesh of any shape."""
    values = [value]
    for members in groups_of(group):
        values = [x for part in Ring(0, members).gather(values, _NAME) for x in part]
    return values


def _loss_groups(group: Group, reports: list[_Report]) -> tuple[ProcessGroup | None, ...] | None:
    """`None` if the rings make different numbers of passes, or PyTorch does not know `group`."""
    if len(reports) == 1:
        return ()
    in_step = len({report.batches for report in reports}) == 1
    is_pytorchs = isinstance(group, ProcessGroup | DeviceMesh | None)
    return tuple(groups_of(group)) if in_step and is_pytorchs else None


def _raise_first_problem(reports: list[_Report]) -> None:
    """An invalid batch comes first, since it also makes the batches of its ring differ."""
    for report in reports:
        if report.type_error is not None:
            raise TypeError(report.type_error)
        if report.value_error is not None:
            raise ValueError(report.value_error)
    for report in reports:
        if report.disagreement is not None:
            raise ValueError(report.disagreement)


def _disagreement(wholes: list[Sequences], ranks: Ring) -> str | None:
    """How the batches of the ring's ranks differ, if they do. They all get the same answer."""
    entries = [{**x.tokens, **x.rest, "documents": x.cu_seqlens} for x in wholes]
    names = [sorted(each) for each in entries]
    ranks.expect_same("which entries their batches have", names, _SAME_BATCH)
    for name in sorted(set().union(*names), key=lambda name: (name != "input_ids", name)):
        ranks.expect_same(name, [each.get(name) for each in entries], _SAME_BATCH)
    try:
        ranks.agree(_NAME, {})
    except ValueError as error:
        if _SAME_BATCH not in str(error):  # Some rank is not in this call.
            raise
        return str(error)
    return None


def _shard(whole: Sequences, group: Group, size: int, options: dict[str, Any]) -> dict[str, Any]:
    given, tokens = whole.shape[1], whole.tokens
    length = max(given, size)  # A model cannot run on an empty shard.
    if length > given:
        tokens = {
            "attention_mask": torch.ones(whole.shape, dtype=torch.bool, device="cpu")
        } | tokens
    cu_seqlens = whole.cu_seqlens
    if cu_seqlens is not None:
        cu_seqlens = cu_seqlens.masked_fill(cu_seqlens == given, length)
    if length < _TINY_SHARD * size:
        options = {"layout": "zigzag", **options}
    ring = Ring(length, group, cu_seqlens=cu_seqlens, **options)
    positions = ring.positions

    def shard(name: str, x: Tensor) -> Tensor:
        """`ring.shard` would have the ranks compare `x` a second time."""
        padding = x.new_full((len(x), length - given, *x.shape[2:]), IGNORE * (name in LABELS))
        x = torch.cat([x, padding], 1) if length > given else x
        x = x.index_select(1, upload(positions, x.device)).to(whole.device)
        ring.mark_shard(x)
        return x.movedim(2, 0) if name == "position_ids" and x.dim() == 3 else x

    shards = {name: shard(name, x) for name, x in tokens.items()}
    return {**whole.rest, **(kept_on_host(whole.rest) if size > 1 else {}), **shards, "ring": ring}
