"""Training the small decoder on bytes, with the same losses however the ranks are arranged."""

import hashlib
import math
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

VOCABULARY = 256
WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Settings:
    """All that decides the losses, besides the text. Each is the option of the same name."""

    seq_len: int
    batch_size: int
    dim: int
    layers: int
    heads: int
    kv_heads: int
    learning_rate: float
    seed: int


@dataclass(frozen=True)
class Report:
    """One step, over the whole job."""

    step: int
    loss: float
    seconds: float
    peak_bytes: float  # Of the fullest rank: tensors on a CUDA device, else the whole process.


class Trainer:
    """A model, its optimizer and its text. Every rank makes one, and calls it in step."""

    def __init__(
        self,
        world: World,
        text: bytes,
        settings: Settings,
        *,
        ring_size: int | None = None,
        layout: str = "auto",
        backend: str = "auto",
    ) -> None:
        self.world, self.settings, self.step = world, settings, 0
        self.digest = hashlib.sha256(text).hexdigest()
        world.agree(**asdict(settings), text=self.digest, ring_size=ring_size, layout=layout)
        if len(text) < settings.seq_len:
            raise ValueError(
                f"The text is too short: {len(text):,} bytes for --seq-len {settings.seq_len}. "
                "Pass more text, or a lower --seq-len."
            )
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8)

        mesh = world.mesh(ring_size)
        self.ring = Ring(settings.seq_len, None if mesh is None else mesh["ring"], layout=layout)
        self.rings = world.size // self.ring.size
        if settings.batch_size < self.rings:
            raise ValueError(
                f"--batch-size {settings.batch_size} leaves some of the {self.rings} rings without "
                "a sequence. Raise it, or raise --ring-size."
            )

        torch.manual_seed(settings.seed)
        size = settings.dim, settings.layers, settings.heads
        self.model = Decoder(VOCABULARY, *size, kv_heads=settings.kv_heads, backend=backend)
        self.model.to(world.device)
        self.replica = self.model if mesh is None else DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95))

    def batch(self) -> Tensor:
        """This ring's whole sequences for the next step: a function of the seed and the step."""
        seq_len = self.settings.seq_len
        draw = random.Random(f"{self.settings.seed} {self.step}")
        starts = [
            draw.randint(0, len(self.text) - seq_len) for _ in range(self.settings.batch_size)
        ]
        own = starts[self.world.rank // self.ring.size :: self.rings]
        return torch.stack([self.text[start : start + seq_len] for start in own])

    def advance(self) -> Report:
        """Take one step."""
        began, device, ring = time.perf_counter(), self.world.device, self.ring
        tokens = self.batch().to(device).long()
        dtype = compute_dtype(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = self.replica(ring.shard(tokens), ring=ring)
        loss = cross_entropy(logits, ring.shard(next_token_labels(tokens)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

        self.step += 1
        warmth = min(1.0, self.step / WARM_UP_STEPS)
        self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * warmth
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
        return Report(self.step, sum(losses) / len(losses), time.perf_counter() - began, max(peaks))

    def state(self) -> dict[str, Any]:
        """What `restore` needs. It is the same on every rank, and says nothing about rings."""
        return {
            "step": self.step,
            "settings": asdict(self.settings),
            "text": self.digest,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Continue the run that `state` came from, which must have this text and these settings."""
        advice = "to resume it, or another --checkpoint to start afresh."
        saved = {name: state["settings"].get(name) for name in asdict(self.settings)}
        if changed := [name for name in saved if saved[name] != getattr(self.settings, name)]:
            options = " ".join(f"--{name.replace('_', '-')} {saved[name]}" for name in changed)
            raise ValueError(f"The checkpoint has other settings. Pass {options} {advice}")
        if state["text"] != self.digest:
            raise ValueError(f"The checkpoint was trained on other text. Pass that text {advice}")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of the matrix products. Weights are always fp32."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def _peak_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
