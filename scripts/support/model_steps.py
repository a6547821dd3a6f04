"""What the benchmarks of whole models share: their shapes, and the measurement of one step."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from support.runner import Run

GIB = 2**30
# These limits are relative to a peer. A wrong mask moves the gradient by about 1.
LOSS_LIMIT, GRADIENT_LIMIT = 1e-3, 0.1


class Shape(NamedTuple):
    """The sizes in a model's configuration."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    tie_word_embeddings: bool = False
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151936

    def model(self, device: torch.device, kind: str = "qwen3") -> Any:
        """A model in training mode, with random weights in bf16."""
        config = AutoConfig.for_model(kind, max_position_embeddings=2**20, **self._asdict())
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


QWEN3_06B = Shape(1024, 3072, 28, 16, tie_word_embeddings=True)
QWEN3_8B = Shape(4096, 12288, 36, 32)
LLAMA_1B = Shape(2048, 8192, 16, 32, tie_word_embeddings=True, head_dim=64, vocab_size=128256)
TINY = Shape(32, 64, 4, 4, num_key_value_heads=2, head_dim=8, vocab_size=64)


class Step(NamedTuple):
    """What one step measured. On a CPU, its peaks are 0."""

    seconds: float
    allocated: int
    reserved: int
    output: Tensor  # The loss, or the log-probabilities.
    gradient: Tensor  # Of the first layer's key projection, which every later layer bears on.

    def figures(self) -> dict[str, float]:
        return {
            "seconds": self.seconds,
            "allocated_GiB": self.allocated / GIB,
            "reserved_GiB": self.reserved / GIB,
            "loss": float(self.output),
            "gradient_norm": float(self.gradient.norm()),
        }

    def require_to_match(self, run: Run, peer: "Step") -> None:
        run.require("loss's error", distance(self.output, peer.output), at_most=LOSS_LIMIT)
        gap = distance(self.gradient, peer.gradient)
        run.require("gradient's error", gap, at_most=GRADIENT_LIMIT)


def time_step(model: Any, passes: Callable[[], Tensor]) -> Step:
    """Measure `passes` of `model`. If they have no backward pass, the gradient is empty."""
    cuda, device = model.device.type == "cuda", torch.get_device_module(model.device)
    model.zero_grad()
    device.synchronize()
    if cuda:
        device.reset_peak_memory_stats()
    began = time.perf_counter()
    output = passes()
    device.synchronize()
    seconds = time.perf_counter() - began
    allocated = device.max_memory_allocated() if cuda else 0
    reserved = device.max_memory_reserved() if cuda else 0
    gradient = model.get_decoder().layers[0].self_attn.k_proj.weight.grad
    gradient = torch.empty(0) if gradient is None else gradient.float().cpu()
    return Step(seconds, allocated, reserved, output.detach().float().cpu(), gradient)


def distance(found: Tensor, true: Tensor) -> float:
    """The relative error of `found`."""
    return float((found.float() - true).norm() / true.float().norm())
