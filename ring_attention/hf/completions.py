"""`completion_log_probs()`: score several completions of each prompt, which is computed once."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ring_attention.groups import Group
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.keywords import check_ring_options
from ring_attention.hf.packing import Branches, pack
from ring_attention.hf.scoring import next_scores
from ring_attention.nn.log_probs import as_asked
from ring_attention.ring import Ring

TokenIds = Sequence[int] | Tensor
_DECIDED = frozenset({"mask", "cu_seqlens", "loss_group"})


class _Prompt(NamedTuple):
    ids: Tensor
    completions: list[Tensor]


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

    # A prompt's last token predicts each completion's first, so each branch starts with it.
    asked = [prompt for prompt in read if prompt.completions]
    groups = [
        Branches([torch.cat([prompt.ids, ids]) for ids in prompt.completions], len(prompt.ids) - 1)
        for prompt in asked
    ]
    packed, scored = pack(groups, inner, ranks.size), [ids for x in asked for ids in x.completions]
    pairs = zip(packed.places, scored, strict=True)
    places = torch.cat([own[-len(ids) - 1 : -1] for own, ids in pairs])
    shard = packed.shard(places, torch.cat(scored), embeddings.device, group, group, ring_options)
    found = next_scores(model, shard, temperature, statistics)[0]

    parts = map(as_asked, found[places.to(found.device)].split([len(ids) for ids in scored]))
    return [list(islice(parts, len(prompt.completions))) for prompt in read]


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
