"""Training the small decoder on bytes, with the same losses however the ranks are arranged."""

import math
import os
import random
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ring_attention.launch import World
from ring_attention.nn import Decoder, cross_entropy, next_token_labels
from ring_attention.ring import Ring
from ring_attention.training.checkpoint import restoring
from ring_attention.training.joined_text import JoinedText

VOCABULARY = 256  # Each byte is a token.
WARM_UP_STEPS = 10
TO_SAVE_MEMORY = "Lower --dim, --layers, --batch-size or --seq-len."


@dataclass(frozen=True)
class Hyperparameters:
    """Everything that decides the losses, besides the text.

    Each field is the command's option of the same name. A checkpoint holds them as `"settings"`.
    """

    seq_len: int
    batch_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    learning_rate: float
    seed: int


@dataclass(frozen=True)
class StepReport:
    """What one optimizer step measured, over all ranks.

    `peak_bytes` is the most memory that any rank has held: its tensors on a CUDA device, and
    otherwise its whole process.
    """

    step: int
    loss: float
    seconds: float
    peak_bytes: float


class Trainer:
    """A model, its optimizer and its text. Every rank makes one, and makes the same calls."""

    def __init__(
        self,
        world: World,
        text: JoinedText,
        hyperparameters: Hyperparameters,
        *,
        ring_size: int | None = None,
        layout: str = "auto",
        backend: str = "auto",
        peer_memory: bool = False,
    ) -> None:
        self.world, self.hyperparameters, self.step = world, hyperparameters, 0
        self.text, self.digest = text, text.digest
        world.agree(**asdict(hyperparameters), text=self.digest, ring_size=ring_size, layout=layout)
        seq_len, batch_size = hyperparameters.seq_len, hyperparameters.batch_size
        if len(text) < seq_len:
            raise ValueError(
                f"The text is too short: {len(text):,} bytes for --seq-len {seq_len}. "
                "Pass more text, or a lower --seq-len."
            )

        mesh = world.mesh(ring_size)
        with world.together():
            _check_fit(hyperparameters, world)
        group = None if mesh is None else mesh["ring"]
        self.ring = Ring(seq_len, group, layout=layout, peer_memory=peer_memory)
        self.rings = world.size // self.ring.size
        if batch_size < self.rings:
            raise ValueError(
                f"--batch-size {batch_size} leaves some of the {self.rings} rings without "
                "a sequence. Raise it, or raise --ring-size."
            )

        torch.manual_seed(hyperparameters.seed)
        self.model = Decoder(
            VOCABULARY,
            dim=hyperparameters.dim,
            layers=hyperparameters.layers,
            heads=hyperparameters.heads,
            kv_heads=hyperparameters.kv_heads,
            backend=backend,
        )
        self.model.to(world.device)
        self.replica = self.model if mesh is None else DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95))

    def batch(self) -> Tensor:
        """This ring's whole sequences for the next step. Only the seed and the step decide them."""
        seq_len, batch_size = self.hyperparameters.seq_len, self.hyperparameters.batch_size
        draw = random.Random(f"{self.hyperparameters.seed} {self.step}")
        starts = [draw.randint(0, len(self.text) - seq_len) for _ in range(batch_size)]
        ring_index = self.world.rank // self.ring.size
        own = starts[ring_index :: self.rings]
        data = bytearray().join(self.text.read(start, seq_len) for start in own)
        return torch.frombuffer(data, dtype=torch.uint8).view(len(own), seq_len)

    def advance(self) -> StepReport:
        """Take one optimizer step."""
        began, device, ring = time.perf_counter(), self.world.device, self.ring
        tokens = self.batch().to(device).long()
        dtype = compute_dtype(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = self.replica(ring.shard(tokens), ring=ring)
        loss = cross_entropy(logits, ring.shard(next_token_labels(tokens)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

        self.step += 1
        warm_up = min(1.0, self.step / WARM_UP_STEPS)
        self.optimizer.param_groups[0]["lr"] = self.hyperparameters.learning_rate * warm_up
        self.optimizer.step()
        self.optimizer.zero_grad()

        # Reading the loss waits for the device, so the time covers the whole step.
        losses, norms, peaks = zip(
            *self.world.gather([loss.item(), norm.item(), _peak_bytes(device)]), strict=True
        )
        if not math.isfinite(sum(losses) + sum(norms)):
            raise ValueError(
                f"The loss or its gradient is not finite at step {self.step}. "
                "Start again with a lower --learning-rate."
            )
        return StepReport(
            self.step, sum(losses) / len(losses), time.perf_counter() - began, max(peaks)
        )

    def state(self) -> dict[str, Any]:
        """What `restore` needs. It is the same on every rank, and says nothing about rings."""
        return {
            "step": self.step,
            "settings": asdict(self.hyperparameters),
            "text": self.digest,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Continue the run that `state` came from, with the same text and hyperparameters."""
        advice = "to resume it, or another --checkpoint to start afresh."
        current = asdict(self.hyperparameters)
        saved = {name: state["settings"].get(name) for name in current}
        if changed := [name for name in current if saved[name] != current[name]]:
            options = " ".join(f"--{name.replace('_', '-')} {saved[name]}" for name in changed)
            raise ValueError(f"The checkpoint has other settings. Pass {options} {advice}")
        if state["text"] != self.digest:
            raise ValueError(f"The checkpoint was trained on other text. Pass that text {advice}")
        advice = "Restore it from a copy, or pass another --checkpoint to start afresh."
        with restoring(self.optimizer, advice):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            if len(state["optimizer"]["state"]) != len(list(self.model.parameters())):
                raise ValueError("some weights have no moments")
        self.step = state["step"]


def compute_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the matrix products. Weights are always fp32."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def _check_fit(sizes: Hyperparameters, world: World) -> None:
    """Refuse a run that surely cannot fit, before the system kills it for trying."""
    if world.device.type == "cuda":
        memory = torch.cuda.get_device_properties(world.device).total_memory
    elif sys.platform == "win32":
        return
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # Both are lower bounds. A weight comes with a gradient and two moments, all in fp32.
    weights = 16 * sizes.layers * 10 * sizes.dim**2
    tokens = sizes.batch_size * sizes.seq_len // world.size
    activations = tokens * (4 * VOCABULARY + 16 * sizes.layers * sizes.dim)
    if (needed := max(weights, activations)) > memory:
        raise ValueError(
            f"A rank would need more than {needed / 2**30:,.0f} GiB of memory, and has "
            f"{memory / 2**30:,.0f}. {TO_SAVE_MEMORY}"
        )


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Only macOS counts in bytes.
