"""The options with which a run fits: the fewest savings, and then the fastest ring."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ring_attention import hf
from ring_attention.cli import finetune_model
from ring_attention.cli.fit.estimate import Estimate, Estimator
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.cli.fit.rehearsal import Rehearsal
from ring_attention.masks.boundaries import Rows
from ring_attention.planning.machine import Machine

LORA_RANK = 16  # It is tried if the whole model cannot be tuned.
_GPU = torch.device("cuda")
_TILES = 1, 2, 4, 8
# Beside the tensors, a GPU needs room for the allocator's gaps, and for CUDA's context, its
# libraries and the communicator of FSDP2.
_FRAGMENTATION, _CONTEXT = 1.1, 2 * GIB
# More tiles are slower, and a smaller ring makes the batch larger. Each must gain this factor.
_WORTH_A_CHANGE = 1.03
_FULL_FOR_SPEED = 0.9  # A little speed is not worth the last of a GPU's memory.


class Candidate(NamedTuple):
    """A job, and what is estimated of it."""

    job: Job
    estimate: Estimate

    @property
    def needed(self) -> int:
        """The bytes that a GPU should have."""
        return round(self.estimate.allocated * _FRAGMENTATION) + self.estimate.nccl + _CONTEXT

    @property
    def tokens_a_second(self) -> float:
        return self.job.tokens * self.job.ranks / self.estimate.seconds


class Adviser:
    """Estimates of `finetune` on `machine`, for the model that has the configuration `config`."""

    def __init__(
        self, config: Any, machine: Machine, documents: Rows | None = None, fuses: bool = True
    ) -> None:
        """Unless it `fuses` as a GPU does, the layers and the softmax run operator by operator."""
        self._fuses = fuses
        self._config, self._machine, self._documents = config, machine, documents
        self._estimator = functools.cache(self._make_estimator)

    def candidate(self, job: Job) -> Candidate:
        return Candidate(job, self._estimator(job.lora_rank, job.mlp_tiles).estimate(job))

    def search(self, job: Job, gpu_bytes: float) -> Iterator[Candidate]:
        """Each candidate that is tried, from `job` on. The last that fits is the one to use."""
        for lora_rank in (job.lora_rank,) if job.lora_rank else (None, LORA_RANK):
            for found in self._savings(job._replace(lora_rank=lora_rank), gpu_bytes):
                yield found
                if found.needed <= gpu_bytes:
                    yield from self._smaller_rings(found, gpu_bytes)
                    return

    def _savings(self, job: Job, gpu_bytes: float) -> Iterator[Candidate]:
        """Each with one more saving, for as long as those gain something."""
        yield (last := self.candidate(job))
        if 2 * last.estimate.moments > gpu_bytes:  # With their weights and gradients.
            return
        for tiles in _TILES if self._takes_tiles() else _TILES[:1]:
            yield (found := self.candidate(job._replace(save_memory=True, mlp_tiles=tiles)))
            if tiles > 1 and found.needed * _WORTH_A_CHANGE > last.needed:
                return
            last = found

    def _smaller_rings(self, best: Candidate, gpu_bytes: float) -> Iterator[Candidate]:
        """A run that offloads keeps its ring, since a smaller one would pin more of the host."""
        job = best.job
        for size in range(0 if job.save_memory else job.ring_size - 1, 0, -1):
            if job.ranks % size == 0:
                found = self.candidate(job._replace(ring_size=size))
                if found.needed > _FULL_FOR_SPEED * gpu_bytes:
                    return
                if found.tokens_a_second > _WORTH_A_CHANGE * best.tokens_a_second:
                    yield (best := found)

    def _takes_tiles(self) -> bool:
        try:
            hf.save_memory(self._empty_model(), mlp_tiles=2)
        except ValueError:
            return False
        return True

    def _empty_model(self) -> Any:
        with torch.device("meta"):
            config = copy.deepcopy(self._config)
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()

    def _make_estimator(self, lora_rank: int | None, mlp_tiles: int) -> Estimator:
        model = self._empty_model()
        hf.enable(model, require_ring=True)
        hf.save_memory(model, offload=False, mlp_tiles=mlp_tiles)
        compiled = finetune_model.compiled_layers(model, _GPU, mlp_tiles) if self._fuses else []
        if lora_rank:
            with torch.device("meta"):
                model = finetune_model.with_lora(model, lora_rank)
        rehearsal = Rehearsal(model, loss_as_on_a_gpu, set(compiled), self._fuses)
        return Estimator(rehearsal, self._machine, self._documents)


def loss_as_on_a_gpu(model: nn.Module, shard: dict[str, Any]) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        return hf.loss(model, shard)
