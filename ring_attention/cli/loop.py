"""The training loop that `ring-attention train` and `ring-attention finetune` share.

A step adds up the gradients of its passes, and clips them to norm 1. A loss or a gradient that is
not finite stops every rank. Only the next loss shows whether a step has spoilt the weights, so each
save first tries them on the next batch, which costs one step's forward and backward passes.
"""

import math
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ring_attention.checkpoint import RunFolder
from ring_attention.checkpoint.single_file import RunFile
from ring_attention.launch import World

# The share of the peak learning rate, by how much of the way from the warm-up to the end is done.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "none": lambda done: 1,
}


class Schedule(NamedTuple):
    """A learning rate that rises for `warmup` steps, and would reach 0 just after step `end`."""

    lr: float
    warmup: int
    decay: str = "none"
    end: int = 0

    def at(self, step: int) -> float:
        if step <= self.warmup:
            return self.lr * (step / self.warmup)
        done = (step - 1 - self.warmup) / max(1, self.end - self.warmup)
        return self.lr * DECAYS[self.decay](done)


class StepReport(NamedTuple):
    """What one optimizer step measured, over all ranks."""

    step: int
    loss: float
    norm: float  # The gradient's, before it was clipped.
    lr: float
    seconds: float
    peak_bytes: float


@dataclass(kw_only=True)
class Trainer:
    """A model, its batches and its checkpoints. Every rank makes one, and makes the same calls.

    Attributes:
        batch: Gives this ring's batch for a step, counted from 1. Only the step may decide it.
        losses: Gives this rank's loss in each pass over such a batch, one after the other. Their
            sum's mean over the ranks is reported.
        run: The settings and the text's hash, which a checkpoint must match to be resumed.
        if_diverged: The advice that ends the error for a loss that is not finite.
        seed: That of dropout.
    """

    world: World
    model: nn.Module
    optimizer: Optimizer
    batch: Callable[[int], Any]
    losses: Callable[[Any], Iterable[Tensor]]
    store: RunFile | RunFolder | None
    run: dict[str, Any]
    if_diverged: str
    seed: int = 0
    step: int = 0

    def resume(self) -> None:
        if self.store:
            self.step = self.store.resume(self.run, self.model, self.optimizer)

    def train(self, steps: int, schedule: Schedule, save_every: int) -> Iterator[StepReport]:
        """Go on to step `steps`. A step is reported after its save, and the last one is saved."""
        while self.step < steps:
            report = self._advance(schedule.at(self.step + 1))
            if self.store and (self.step % save_every == 0 or self.step == steps):
                self._mean_loss(*self._backpropagate(), when=f"after step {self.step}")
                self.optimizer.zero_grad()
                self.store.save(self.run, self.step, self.model, self.optimizer)
            yield report

    def _advance(self, lr: float) -> StepReport:
        began = time.perf_counter()
        loss, norm = self._backpropagate()
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        # Reading the loss waits for the device, so the time covers the whole step.
        mean = self._mean_loss(loss, norm, when=f"at step {self.step}")
        peak = max(self.world.gather(_peak_bytes(self.world.device)))
        return StepReport(self.step, mean, norm.item(), lr, time.perf_counter() - began, peak)

    def _backpropagate(self) -> tuple[Tensor, Tensor]:
        """The next step's loss and gradient norm. The clipped gradients stay on the weights."""
        # Nothing else decides dropout, so neither a save nor a resume moves it.
        draw = random.Random(f"{self.seed} {self.step + 1} {self.world.rank}")
        torch.manual_seed(draw.getrandbits(63))
        losses = []
        for loss in self.losses(self.batch(self.step + 1)):
            loss.backward()
            losses.append(loss.detach())
        trained = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        return torch.stack(losses).sum(), nn.utils.clip_grad_norm_(trained, 1.0)

    def _mean_loss(self, loss: Tensor, norm: Tensor, when: str) -> float:
        losses, norms = zip(*self.world.gather([loss.item(), norm.item()]), strict=True)
        if not math.isfinite(sum(losses) + sum(norms)):
            raise ValueError(f"The loss or its gradient is not finite {when}. {self.if_diverged}")
        return sum(losses) / len(losses)


def _peak_bytes(device: torch.device) -> float:
    """The most memory that this rank has held: its tensors on a GPU, else its whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Only macOS counts in bytes.
