"""A step's micro-batches, dealt again so that the completions of a prompt are in the same one.

TRL shuffles them over the step, and each micro-batch would then compute nearly every prompt. If the
loss is a sum over rows, their order does not change the update. The logs are means of the
micro-batches' means, so TRL takes them afterwards, from its own micro-batches and the kept scores.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Tensor]
_KEPT = ("log_probs", "entropy")


class Regrouped:
    """Micro-batches of equally many rows, whose prompts have one width."""

    def __init__(self, batches: list[Batch]) -> None:
        self._given, self._scores = batches, list[Batch]()
        self._whole = {name: _joined([batch[name] for batch in batches]) for name in batches[0]}
        prompts = self._whole["prompt_ids"].cpu().numpy()
        numbers: dict[bytes, int] = {}
        groups = [numbers.setdefault(ids.tobytes(), len(numbers)) for ids in prompts]
        order = torch.tensor(groups, device="cpu").argsort(stable=True)
        self._order = order.to(self._whole["prompt_ids"].device)

    @property
    def done(self) -> int:
        """How many micro-batches have had their pass."""
        return len(self._scores)

    def next(self, model: Callable[..., Any]) -> tuple[Callable[..., Any], Batch]:
        """`model`, made to keep its scores, and the next micro-batch."""
        rows, width = self._order.chunk(len(self._given))[self.done], _width(self._whole)

        def keeping(**inputs: Any) -> Any:
            outputs = model(**inputs)
            self._scores.append({name: outputs[name][:, -width:].detach() for name in _KEPT})
            return outputs

        return keeping, {name: x[rows] if x.dim() else x for name, x in self._whole.items()}

    def replays(self) -> Iterator[tuple[Callable[..., Any], Batch]]:
        """Each of the given micro-batches, with a model that only looks up its scores."""
        scores = {name: torch.cat([found[name] for found in self._scores]) for name in _KEPT}
        places = self._order.argsort().chunk(len(self._given))
        for batch, rows in zip(self._given, places, strict=True):
            kept = SimpleNamespace(**{name: x[rows, : _width(batch)] for name, x in scores.items()})
            yield (lambda kept=kept, **_: kept), batch


def _width(batch: Batch) -> int:
    return batch["completion_ids"].shape[1]


def _joined(parts: list[Tensor]) -> Tensor:
    """A number is the same in each part. Completions are padded on the right."""
    if parts[0].dim() < 2:
        return torch.cat(parts) if parts[0].dim() else parts[0]
    width = max(x.shape[1] for x in parts)
    return torch.cat([F.pad(x, (0, width - x.shape[1])) for x in parts])
