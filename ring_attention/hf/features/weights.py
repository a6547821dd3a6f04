"""Weights: all ranks of a ring hold the same, and share no tensor-parallel group."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ring_attention.hf.context import ShardRun, current_run
from ring_attention.hf.features.feature import Feature
from ring_attention.hf.structure import tokens_in
from ring_attention.nn.shards import check_layers, check_not_tensor_parallel
from ring_attention.patching import tensor_parallel_mesh

_DTENSORS_SAMPLED = 8  # Each costs a look at the ranks of its mesh.
# A walk through the modules takes milliseconds, for which a GPU may wait. So after this many passes
# on one, only one in as many is checked.
_PERIOD = 8


class Weights(Feature):
    def install(self, model: Any) -> None:
        self.passes = 0

    def check(self, model: Any, run: ShardRun) -> None:
        if not torch.compiler.is_compiling() and tokens_in(run.inputs).is_cuda:
            self.passes += 1
            if self.passes > _PERIOD and self.passes % _PERIOD:
                return
        run.state["checks_weights"] = True
        if (mesh := tensor_parallel_mesh(model)) is not None:
            try:
                run.ring.check_apart_from(mesh, f"this {type(model).__name__}")
            except ValueError as error:
                raise ValueError(
                    f"{error} transformers 5.27 places its ranks so if you load the model with "
                    "distributed_config=DistributedConfig(fsdp_size=ring_size, tp_size=tp_size). "
                    "Then call hf.shard_batch(batch, mesh['ring'])."
                ) from error
        check_not_tensor_parallel(run.ring, model)

        # Each rank may have experts of its own.
        weights = [x for name, x in model.named_parameters() if ".experts." not in name]
        plain = [x for x in weights if not isinstance(x, DTensor)]
        spread = [x for x in weights if isinstance(x, DTensor)]
        run.ring.expect_same_weights(plain + spread[:: len(spread) // _DTENSORS_SAMPLED + 1])

    def before_attention(
        self, module: nn.Module, arguments: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """Here FSDP2 has gathered a layer's weights, which also tell one layer from another."""
        ring, run = arguments["ring"], current_run()
        is_due = torch.compiler.is_compiling() or (run and "checks_weights" in run.state)
        if is_due and ring.size > 1:
            check_layers(ring, module, every_layer=True)
