"""A model's results for a batch that all ranks hold. Each ring computes some of the rows."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.hf.batch import IGNORE, without_loss
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.features.experts import router_loss
from ring_attention.hf.generation.loop import generate
from ring_attention.hf.packing import Branches, Packed
from ring_attention.hf.scoring import next_scores
from ring_attention.hf.sharding import shard_batch
from ring_attention.hf.trainer.rows import Rows, Spread, indices
from ring_attention.nn import sum_over_ring
from ring_attention.ring import Ring

# What transformers' models call the module that gives learnt or sinusoidal positions.
_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")


class Labelled(NamedTuple):
    """A ring's part of some rows with labels."""

    packed: Packed
    shard: dict[str, Any]
    places: Tensor  # Those in the packed row of the tokens that predict a label.
    numbers: Tensor  # Which of the whole batch's labels they predict, counting row by row.


def shard_labelled(
    spread: Spread, model: Any, rows: Rows, next_ids: Tensor, shares_prompts: bool = True
) -> Labelled:
    """`next_ids` has each token's label. A row's prompt ends with the first token that has one."""
    _warn_of_left_padding(model, rows)
    sequences = rows.sequences()
    labels = next_ids[rows.real].split([len(ids) for ids in sequences])
    offsets = [(x != IGNORE).nonzero()[:, 0] for x in labels]
    # A prompt's last token predicts each completion's first, so each branch starts with it.
    pairs = zip(offsets, sequences, strict=True)
    shared = [int(x[0]) if len(x) else max(len(ids) - 1, 0) for x, ids in pairs]
    prompts = (ids[:n].numpy().tobytes() for ids, n in zip(sequences, shared, strict=True))
    keys = prompts if shares_prompts else range(len(sequences))
    groups = spread.own_groups(keys, [len(ids) for ids in sequences])
    branches = [Branches([sequences[row] for row in group], shared[group[0]]) for group in groups]
    packed, own = spread.pack(branches, model), [row for group in groups for row in group]

    places = indices(x[offsets[row]] for x, row in zip(packed.places, own, strict=True))
    targets = indices(labels[row][offsets[row]] for row in own)
    counts = [len(x) for x in offsets]
    numbers = torch.arange(sum(counts), device="cpu").split(counts)
    shard = spread.shard(packed, places, targets)
    return Labelled(packed, shard, places, indices(numbers[row] for row in own))


def _warn_of_left_padding(model: Any, rows: Rows) -> None:
    """A row's positions start at its first real token here, which only absolute ones can tell."""
    if rows.real[:, 0].all():
        return
    if any(name.rpartition(".")[2] in _POSITION_TABLES for name, _ in model.named_modules()):
        warnings.warn(
            f"{type(model).__name__} has absolute positions, and some rows are padded on the left. "
            "RingTrainer counts from a row's first real token, as sampling does. Stock TRL counts "
            "the padding too for most such models, so its scores would differ.",
            stacklevel=1,
        )


def shifted(rows: Rows, labels: Tensor) -> Tensor:
    """The label that each token predicts. Padding neither has one nor is one."""
    next_ids = F.pad(labels.cpu().masked_fill(~rows.real, IGNORE)[:, 1:], (0, 1), value=IGNORE)
    return next_ids.masked_fill(~rows.real, IGNORE)


def token_scores(
    spread: Spread,
    model: nn.Module,
    rows: Rows,
    next_ids: Tensor,
    *,
    temperature: float,
    statistics: bool,
    with_router_loss: bool,
) -> tuple[Tensor, Tensor | None]:
    """What `next_scores` gives for the whole batch, and the routers' load-balancing loss."""
    inner = enabled_model_in(model)
    packed, shard, places, numbers = shard_labelled(spread, inner, rows, next_ids)
    if with_router_loss:
        shard["output_router_logits"] = True
    routed: list[Any] = []
    with model.register_forward_hook(lambda _, __, out: routed.append(out.get("router_logits"))):
        found = next_scores(model, shard, temperature, statistics)[0]
    is_scored = next_ids != IGNORE
    scores = spread.joined(found[places.to(found.device)], numbers, int(is_scored.sum()))
    whole = scores.new_zeros((*is_scored.shape, scores.shape[1]))
    whole[is_scored.to(whole.device)] = scores
    if not with_router_loss:
        return whole, None
    if not routed[0]:  # No layer has experts.
        return whole, whole.new_zeros(())
    return whole, _router_loss(spread, inner, packed, shard["ring"], routed[0])


def _router_loss(spread: Spread, model: Any, packed: Packed, ring: Ring, layers: Any) -> Tensor:
    """A shared token counts once for each row that has it."""
    copies = indices(packed.places).bincount(minlength=ring.seq_len)[ring.positions]
    top_k = model.config.get_text_config().num_experts_per_tok
    return router_loss(layers, top_k, copies, lambda x: spread.total(sum_over_ring(x, ring)))


def row_scores(
    spread: Spread,
    model: nn.Module,
    rows: Rows,
    keys: Sequence[Hashable],
    token_type_ids: Tensor | None,
) -> Tensor:
    """A classifier's logits. What the rows of one key all start with is computed once."""
    inner = enabled_model_in(model)
    is_packed = hasattr(inner, "score") and token_type_ids is None  # It reads a row's last token.
    groups = spread.own_groups(keys, rows.real.sum(1).tolist())
    own = torch.tensor([row for group in groups for row in group], dtype=torch.int64, device="cpu")
    if is_packed:
        _warn_of_left_padding(inner, rows)
        shard = _shard_for_last_tokens(spread, inner, rows, groups)
    else:
        batch = {"input_ids": rows.ids, "attention_mask": rows.real.long()}
        batch |= {} if token_type_ids is None else {"token_type_ids": token_type_ids.cpu()}
        batch = {
            name: (x[own] if len(own) else x[:1]).to(spread.device) for name, x in batch.items()
        }
        rings = spread.rings
        shard = shard_batch(batch, rings.group, loss_group=rings.loss_group, **spread.options)
    inputs = without_loss(shard)
    return spread.joined(model(**inputs, return_dict=True).logits[: len(own)], own, len(rows.ids))


def _shard_for_last_tokens(
    spread: Spread, model: Any, rows: Rows, groups: list[list[int]]
) -> dict[str, Any]:
    """The head reads the last token that is not the padding's, even where that ends a text."""
    padding, sequences = model.config.get_text_config().pad_token_id, rows.sequences()

    def read(ids: Tensor) -> Tensor:
        is_word = torch.ones_like(ids) if padding is None else ids != padding
        return ids[: int((torch.arange(len(ids), device="cpu") * is_word).argmax()) + 1]

    packed = spread.pack([_branches([read(sequences[row]) for row in x]) for x in groups], model)
    shard = spread.shard(packed, indices([]), indices([]))
    last = [int(places[-1]) for places in packed.places] or [0]
    return shard | {"pooled_places": torch.tensor(last, device=spread.device)}


def _branches(sequences: list[Tensor]) -> Branches:
    shortest = min(map(len, sequences))
    starts = torch.stack([ids[:shortest] for ids in sequences])
    return Branches(sequences, int((starts == starts[0]).all(0).cumprod(0).sum()))


def generated(spread: Spread, model: nn.Module, rows: Rows, config: Any) -> Tensor:
    """What `model.generate` returns. Equal prompts are read once, and each ring draws anew."""
    rings, device = spread.rings, spread.device
    prompts = (ids.numpy().tobytes() for ids in rows.sequences())
    groups = spread.own_groups(prompts, rows.real.sum(1).tolist())
    own = torch.tensor([row for group in groups for row in group], dtype=torch.int64, device="cpu")
    ids, real = ((x[own] if len(own) else x[:1]).to(device) for x in (rows.ids, rows.real.long()))

    seed = int(torch.randint(2**62, (), device="cpu")) + rings.own if rings.number > 1 else None
    devices = [] if device.type == "cpu" else [device]
    modes = {module: module.training for module in model.modules()}
    with torch.random.fork_rng(devices, enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        try:
            with Ring(0, check=spread.checks).checked():
                found = generate(
                    model.eval(), ids, real, group=rings.group, generation_config=config
                )
        finally:
            for module, mode in modes.items():
                module.training = mode
    longest = max(Ring(0).gather(found.shape[1], "a trainer's sampling"))
    found = F.pad(found, (0, longest - found.shape[1]), value=config.pad_token_id)
    return spread.joined(found[: len(own)], own, len(rows.ids))
