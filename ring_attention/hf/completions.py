"""`completion_log_probs()`: score several completions of each prompt, which is computed once."""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention import masks
from ring_attention.groups import Group
from ring_attention.hf.batch import IGNORE
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.keywords import check_ring_options
from ring_attention.hf.model.supported import follows_branches
from ring_attention.hf.scoring import next_scores
from ring_attention.hf.sharding import shard_batch
from ring_attention.nn.log_probs import as_asked
from ring_attention.ring import Ring

TokenIds = Sequence[int] | Tensor
_DECIDED = frozenset({"mask", "cu_seqlens", "loss_group"})


class _Prompt(NamedTuple):
    ids: Tensor
    completions: list[Tensor]


class _Segment(NamedTuple):
    """A run of tokens in the one row that the model gets."""

    ids: Tensor
    next_ids: Tensor  # Its shifted labels.
    parent: int = -1


def completion_log_probs(
    model: nn.Module,
    prompts: Sequence[TokenIds],
    completions: Sequence[Sequence[TokenIds]],
    group: Group = None,
    *,
    temperature: float = 1.0,
    statistics: bool = False,
    **ring_options: Any,
) -> list[list[Any]]:
    """The log-probability of each completion's tokens, given its prompt and its earlier tokens.

    All ranks of the ring pass the same tokens. Gradients are as for `log_probs`. A model whose
    layers cannot follow a tree gives the same result, from a copy of the prompt for each one.

    Args:
        model: A causal language model that went through `enable`, within its wrappers.
        prompts: Each prompt's token ids, at least one, without padding.
        completions: For each prompt, the token ids of each of its completions, without padding.
        group: The ring's `ProcessGroup` or 1-D `DeviceMesh`. The default is the world.
        temperature: Divide the model's logits by it, as sampling does.
        statistics: Give `nn.TokenScores`, which have the entropy too, in place of each tensor.
        ring_options: Keywords for `Ring`, such as `layout`.

    Returns:
        For each prompt, a list of one fp32 tensor for each completion, as long as that is.
    """
    ranks = Ring(0, group)
    with ranks.checked():
        inner = enabled_model_in(model)
        embeddings = inner.get_input_embeddings().weight
        read = _read(prompts, completions, inner.config.get_text_config().vocab_size)
        if decided := _DECIDED & ring_options.keys():
            raise ValueError(f"{min(decided)} follows from the prompts and the group. Remove it.")
        check_ring_options(completion_log_probs, ring_options, _DECIDED)

    span = max(len(x.ids) + sum(len(ids) + 1 for ids in x.completions) for x in read)
    if follows_branches(inner, span):
        batch, ring_options["mask"] = _as_tree(read, ranks.size)
    else:
        batch = _as_documents(read)
    batch["input_ids"] = batch["input_ids"].to(embeddings.device)
    shard = shard_batch(batch, group, loss_group=group, **ring_options)
    found = next_scores(model, shard, temperature, statistics)[0]

    places = (batch["shift_labels"] != IGNORE).nonzero()[:, 0].to(found.device)
    lengths = [len(ids) for prompt in read for ids in prompt.completions]
    parts = map(as_asked, found[places].split(lengths))
    return [list(islice(parts, len(prompt.completions))) for prompt in read]


def _as_tree(prompts: list[_Prompt], ranks: int) -> tuple[dict[str, Tensor], masks.Pattern]:
    """A prompt's last token predicts each completion's first, so each branch starts with it."""
    segments: list[_Segment] = []
    for prompt in prompts:
        if prompt.completions:
            root = len(segments)
            segments.append(_unlabelled(prompt.ids[:-1]))
            segments += [_scored(prompt.ids[-1:], ids, root) for ids in prompt.completions]
    missing = max(ranks - sum(len(segment.ids) for segment in segments), 0)
    segments.append(_unlabelled(prompts[0].ids[:1].expand(missing)))  # Each rank needs a token.
    tree = masks.tree([len(x.ids) for x in segments], [x.parent for x in segments])
    return _row(segments, [sum(len(segment.ids) for segment in segments)]), tree


def _as_documents(prompts: list[_Prompt]) -> dict[str, Tensor]:
    segments = [_scored(prompt.ids, ids) for prompt in prompts for ids in prompt.completions]
    return _row(segments, [len(segment.ids) for segment in segments])


def _unlabelled(ids: Tensor) -> _Segment:
    return _Segment(ids, torch.full_like(ids, IGNORE))


def _scored(context: Tensor, completion: Tensor, parent: int = -1) -> _Segment:
    next_ids = F.pad(completion, (len(context) - 1, 1), value=IGNORE)
    return _Segment(torch.cat([context, completion]), next_ids, parent)


def _row(segments: list[_Segment], documents: list[int]) -> dict[str, Tensor]:
    """A batch for `shard_batch`, whose documents have these lengths."""
    return {
        "input_ids": torch.cat([segment.ids for segment in segments]),
        "shift_labels": torch.cat([segment.next_ids for segment in segments]),
        "cu_seq_lens_q": torch.tensor([0, *accumulate(documents)], device="cpu"),
    }


def _read(prompts: Any, completions: Any, vocabulary: int) -> list[_Prompt]:
    if len(prompts) != len(completions):
        raise ValueError(
            f"There are {len(prompts)} prompts, and completions has {len(completions)} entries. "
            "Pass one list of completions for each prompt."
        )
    read = []
    for i, (prompt, own) in enumerate(zip(prompts, completions, strict=True)):
        ids = _token_ids(f"prompts[{i}]", prompt, vocabulary)
        if not len(ids):
            raise ValueError(f"prompts[{i}] is empty. Start it with the tokenizer's bos_token_id.")
        rows = [_token_ids(f"completions[{i}][{j}]", x, vocabulary) for j, x in enumerate(own)]
        read.append(_Prompt(ids, rows))
    if not any(prompt.completions for prompt in read):
        raise ValueError("There is no completion. Pass at least one, which may be empty.")
    return read


def _token_ids(name: str, value: Any, vocabulary: int) -> Tensor:
    fix = "Pass a list of token ids for each prompt, and a list of such lists for its completions."
    try:
        ids = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} of no token ids. {fix}") from error
    if ids.dim() != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
        raise TypeError(f"{name} has shape {tuple(ids.shape)} and dtype {ids.dtype}. {fix}")
    ids = ids.long()
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"{name} has the id {int(outside[0])}, but the model has {vocabulary} tokens. Pass "
            "its own tokenizer's ids, without padding."
        )
    return ids
