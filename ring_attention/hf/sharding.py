"""`shard_batch()`: from a whole batch to this rank's keywords for the model."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ring_attention.groups import Group
from ring_attention.hf.batch import IGNORE, LABELS, PER_IMAGE, Sequences, ShardNotes, read_batch
from ring_attention.hf.model.guards import check_any_model
from ring_attention.patching import before_any_model_runs
from ring_attention.ring import Ring

# With fewer tokens than this for each rank, the balanced layout might leave some rank none.
_TINY_SHARD = 64


class _Report(NamedTuple):
    """What one rank tells all those whose losses are averaged with its own."""

    type_error: str | None
    value_error: str | None
    disagreement: str | None  # How the batches of this rank's ring differ.
    # What the whole ring's batches hold:
    predicted: int  # Tokens with a shifted label, which a causal language model predicts.
    labelled: int  # Tokens with a label of their own.
    rows: int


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
            `input_ids`, a classifier's `labels` may have one entry a row, and images stay whole.
        group: The ring's `ProcessGroup` or 1-D `DeviceMesh`. The default is the world.
        loss_group: The ranks whose gradients are averaged, data-parallel and ring: a
            `ProcessGroup` or any `DeviceMesh`. The default is the world. The mean of their losses
            is the mean over all their labelled tokens.
        ring_options: Keywords for `Ring`, such as `layout`.

    Returns:
        Keywords for the model: `(batch, local length)` tensors on the device of `input_ids`, the
        loss's divisor as `num_items_in_batch`, and the `Ring` as `ring`. A sequence shorter than
        the ring is padded to one token for each rank.
    """
    return shard_batches([batch], group, loss_group=loss_group, **ring_options)[0]


def shard_batches(
    batches: Sequence[Mapping[str, Any]],
    group: Group = None,
    *,
    loss_group: Group = None,
    **ring_options: Any,
) -> list[dict[str, Any]]:
    """`shard_batch` for the micro-batches of one step, whose losses then add up to the mean."""
    wholes, type_error, value_error = [], None, None
    try:  # An error is raised further down, once no rank is left waiting for this one.
        wholes = [read_batch(batch) for batch in batches]
    except TypeError as error:
        type_error = str(error)
    except ValueError as error:
        value_error = str(error)
    summaries = _gather([_summary(whole) for whole in wholes], group)
    own = _Report(
        type_error,
        value_error,
        _disagreement(summaries),
        predicted=sum(whole.count("shift_labels") for whole in wholes),
        labelled=sum(whole.count("labels") for whole in wholes),
        rows=sum(whole.shape[0] for whole in wholes),
    )
    reports = [_Report(*report) for report in _gather(own, loss_group)]
    _raise_first_problem(reports)

    size = len(summaries)
    if size > 1:
        before_any_model_runs(check_any_model)

    # Each rank counted its whole ring's labels, so the sum has every label `size` times. A divisor
    # is a float, because FSDP2 would round a tensor to the weights' dtype.
    predicted = max(sum(report.predicted for report in reports) / size, 1) / len(reports)
    labelled = max(sum(report.labelled for report in reports) / size, 1) / len(reports)
    rows = sum(report.rows for report in reports) / len(reports)
    shards = [_shard(whole, group, size, ring_options) for whole in wholes]
    for whole, shard in zip(wholes, shards, strict=True):
        shard["num_items_in_batch"] = predicted
        shard["ring"].notes["hf"] = ShardNotes(
            given=whole.given,
            length=whole.shape[1],
            key_mask=shard.get("attention_mask"),
            labelled=labelled,
            rows=rows,
            extremes=whole.extremes(),
        )
    return shards


def _gather(value: Any, group: Group) -> list[Any]:
    """`value` from every rank of `group`, which may be a mesh of any shape."""
    values = [value]
    for members in group.get_all_groups() if isinstance(group, DeviceMesh) else [group]:
        parts = Ring(0, members).gather(values, "hf.shard_batch()")
        values = [x for part in parts for x in part]
    return values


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


def _summary(whole: Sequences) -> dict[str, Any]:
    """The shape and a checksum of each tensor."""
    tensors = whole.tokens | ({} if whole.cu_seqlens is None else {"documents": whole.cu_seqlens})
    for name in ("labels", *PER_IMAGE):
        if torch.is_tensor(whole.rest.get(name)):
            tensors[name] = whole.rest[name]
    return {name: (x.shape, _checksum(name, x.detach())) for name, x in tensors.items()}


def _checksum(name: str, x: Tensor) -> int:
    if name in ("inputs_embeds", "pixel_values"):  # They are large, and a sample tells them apart.
        x = x[..., :1]
    return zlib.crc32(x.cpu().double().numpy().tobytes())


def _disagreement(summaries: list[list[dict[str, Any]]]) -> str | None:
    for rank, summary in enumerate(summaries):
        if summary != summaries[0]:
            pairs = zip(summaries[0], summary, strict=False)
            names = {name for a, b in pairs for name in a | b if a.get(name) != b.get(name)}
            return (
                f"Ranks 0 and {rank} of a ring hold different batches: they differ in "
                f"{', '.join(sorted(names)) or 'number'}. Give all ranks of a ring the same batch: "
                "sample, shuffle and seed by the data-parallel rank."
            )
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

    def shard(name: str, x: Tensor) -> Tensor:
        padding = x.new_full((len(x), length - given, *x.shape[2:]), IGNORE * (name in LABELS))
        x = ring.shard(torch.cat([x, padding], 1) if length > given else x).to(whole.device)
        return x.movedim(2, 0) if name == "position_ids" and x.dim() == 3 else x

    shards = {name: shard(name, x) for name, x in tokens.items()}
    return {**whole.rest, **shards, "ring": ring}
