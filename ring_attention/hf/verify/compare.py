"""A small copy of an architecture on a ring, against its own unsharded run with eager attention."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from ring_attention.hf.batch import IGNORE
from ring_attention.hf.enabling import enable
from ring_attention.hf.model.supported import check_takes_shards, unsupported_config
from ring_attention.hf.sharding import shard_batch
from ring_attention.hf.structure import Head, head_of
from ring_attention.hf.verify.tiny_models import VOCABULARY, skeleton, tiny_model
from ring_attention.hf.verify.tiny_sparse import without_budgets
from ring_attention.patching import checkpoint_layers

LIMIT = 3e-4  # Relative. Rounding in fp32 stays well below it, and a wrong token is far above.
LEAST_EFFECT = 10 * LIMIT  # On the logits, of a control that a ring must not be able to match.
_OURS = ("ring_attention.hf.", "ring_attention.patching")
_LENGTH = 23
_DOCUMENTS = (9, 1, 13)

Batch = dict[str, Any]


class Verdict(NamedTuple):
    """How an architecture fared."""

    outcome: str  # "matches", "refused", "wrong", or "unbuilt" if it did not run even unsharded.
    detail: str
    error: float = 0.0
    encodes_once: bool = False  # Whether the ranks shared the encoding of its media.


class Result(NamedTuple):
    """What a step gives."""

    logits: Tensor  # Of the real tokens, row after row.
    loss: Tensor
    gradients: dict[str, Tensor]


def compare(config: PreTrainedConfig, device: str = "cpu") -> Verdict:
    """Compare the logits, the loss and all gradients on plain, padded and packed batches.

    All ranks of the world call it together. The packed batch runs with checkpointing. A sparse
    model counts only if it would fail with dense attention.
    """
    if refusal := refusal_of(config):
        return refusal
    batches = {
        name: {key: x.to(device) for key, x in batch.items()} for name, batch in _batches().items()
    }
    try:
        model = tiny_model(config).to(device).train()
        expected = {name: step(model, _unpacked(batch)) for name, batch in batches.items()}
        dense = without_budgets(model)
        control = None if dense is None else step(dense, batches["plain"])
    except Exception as error:
        return Verdict("unbuilt", describe(error))
    if control and (effect := errors_of(control, expected["plain"])["the logits"]) < LEAST_EFFECT:
        return Verdict("unbuilt", f"Dense attention moves its logits by only {effect:.1e}.")
    return verdict_on(model, batches, expected)


def verdict_on(
    model: PreTrainedModel, batches: dict[str, Batch], expected: dict[str, Result]
) -> Verdict:
    """Enable `model`, and hold its results on the ring to those `expected` for each batch."""
    worst = Verdict("matches", "")
    try:
        enable(model, require_ring=True)
        for name, batch in batches.items():
            if name == "packed" and model.supports_gradient_checkpointing:
                checkpoint_layers(model)
            errors = errors_of(step_on_ring(model, batch), expected[name])
            part = max(errors, key=errors.__getitem__)
            if errors[part] >= worst.error:
                outcome = "matches" if errors[part] <= LIMIT else "wrong"
                worst = Verdict(outcome, f"{part} of the {name} batch", errors[part])
    except ValueError as error:
        if not is_ours(error):
            raise
        return Verdict("refused", str(error))
    return worst


def refusal_of(config: PreTrainedConfig) -> Verdict | None:
    """What `enable` has against the model as it is, since a small copy may lack the cause."""
    try:
        enable(model := skeleton(config))
        check_takes_shards(model)
    except Exception as error:
        if isinstance(error, ValueError) and is_ours(error):
            return Verdict("refused", str(error))
        if reason := unsupported_config(config):  # The model itself cannot be built here.
            return Verdict("refused", f"{type(config).__name__} cannot run on a ring: {reason}.")
    return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def is_ours(error: Exception) -> bool:
    """Whether the adapter raised `error` on purpose."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals["__name__"] if trace else ""
    return module.startswith(_OURS) and module != tiny_model.__module__


def _batches() -> dict[str, Batch]:
    generator, index = torch.Generator().manual_seed(0), torch.arange(_LENGTH)
    ids = torch.randint(2, VOCABULARY, (3, _LENGTH), generator=generator)
    mask = torch.stack([index >= 7, index < 10, index >= 0])
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), IGNORE)
    positions = torch.cat([torch.arange(length) for length in _DOCUMENTS])[None]
    return {
        "plain": {"input_ids": ids[:2], "labels": ids[:2]},
        "padded": {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels},
        "packed": {
            "input_ids": ids[:1],
            "cu_seq_lens_q": torch.tensor([0, *_DOCUMENTS]).cumsum(0),
            "labels": ids[:1].masked_fill(positions == 0, IGNORE),
        },
    }


def _unpacked(batch: Batch) -> Batch:
    """Each document in a row of its own, which is what packing must equal."""
    if "cu_seq_lens_q" not in batch:
        return batch
    columns = {**batch, "attention_mask": torch.ones_like(batch["labels"])}
    return {
        name: pad_sequence(list(columns[name][0].split(_DOCUMENTS)), True, padding)
        for name, padding in (("input_ids", 0), ("attention_mask", 0), ("labels", IGNORE))
    }


def step(model: PreTrainedModel, batch: Batch) -> Result:
    options = {"use_cache": False} if head_of(model) is Head.CAUSAL else {}
    outputs, gradients = _passes(model, {**batch, **options})
    return Result(_real(outputs.logits.detach(), batch), outputs.loss.detach(), gradients)


def step_on_ring(model: PreTrainedModel, batch: Batch) -> Result:
    shard = shard_batch(batch)
    outputs, gradients = _passes(model, shard)
    logits = _real(shard["ring"].unshard(outputs.logits.detach()), batch)
    parts = [outputs.loss.detach().reshape(1), *(x.flatten() for x in gradients.values())]
    mean = torch.cat(parts) / shard["ring"].size
    if shard["ring"].size > 1:
        dist.all_reduce(mean)
    loss, *means = mean.split([len(part) for part in parts])
    return Result(logits, loss, dict(zip(gradients, means, strict=True)))


def _passes(model: PreTrainedModel, inputs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    model.zero_grad()
    if model.config.model_type == "molmo2":  # It needs these to train, even on text alone.
        inputs = {"mm_token_type_ids": torch.zeros_like(inputs["input_ids"]), **inputs}
    outputs = model(**inputs)
    outputs.loss.backward()
    return outputs, {
        name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
        for name, weight in model.named_parameters()
    }


def _real(logits: Tensor, batch: Batch) -> Tensor:
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    # Chameleon rules out some tokens with a logit whose infinite square would hide any error.
    return logits.masked_fill(logits == torch.finfo(logits.dtype).min, 0)[mask.bool()]


def errors_of(found: Result, expected: Result) -> dict[str, float]:
    def error(x: Tensor, true: Tensor, least: float = 0.0) -> float:
        return float(((x - true).norm() / true.norm().clamp(min=least)).nan_to_num(torch.inf))

    # A gradient that is zero but for rounding, as a key's bias has, is held to the others' scale.
    least = 1e-3 * max(float(x.norm()) for x in expected.gradients.values())
    return {
        "the logits": error(found.logits, expected.logits),
        "the loss": error(found.loss, expected.loss),
        **{
            f"the gradient of {name}": error(found.gradients[name], true, least)
            for name, true in expected.gradients.items()
        },
    }
