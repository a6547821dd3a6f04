"""Models that work on their media's features after encoding them, by item or by placeholder.

Every rank embeds the whole sequence with all its media, and keeps the rows of its own tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.hf.context import ShardRun, current_run
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.structure import language_model
from ring_attention.patching import has_pre_hook

EMBEDS_WHOLE = "embeds_whole"  # In a run's state, if its media need this.
_EMBEDDINGS = ("inputs_embeds", "per_layer_inputs")


class WholeEmbeddings(Feature):
    """It comes last among the features, so that no other one sees the whole sequence's ids."""

    def applies(self, model: Any) -> bool:
        return any(x.cut is None for x in ENCODERS.get(model.config.model_type, {}).values())

    def install(self, model: Any) -> None:
        text = language_model(model)
        if not has_pre_hook(text, _keep_own_inputs):
            text.register_forward_pre_hook(_keep_own_inputs, with_kwargs=True)
            if hasattr(text, "embed_tokens_extend"):  # Phi-4's language model embeds media itself.
                text.embed_tokens_extend.register_forward_hook(_keep_own_output)

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        if EMBEDS_WHOLE not in run.state:
            return forward()
        ids = run.inputs["input_ids"]
        run.inputs["input_ids"] = torch.compiler.disable(run.ring.unshard)(ids)
        try:
            return forward()
        finally:
            run.inputs["input_ids"] = ids


def _keep_own_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {x: _own(kwargs[x]) for x in _EMBEDDINGS if kwargs.get(x) is not None}


def _keep_own_output(_: nn.Module, args: tuple[Any, ...], embeddings: Tensor) -> Tensor:
    return _own(embeddings)


def _own(x: Tensor) -> Tensor:
    """`ring.shard` would have the ranks compare `x`, which dropout may have made differ."""
    run = current_run()
    if run is None or EMBEDS_WHOLE not in run.state:
        return x
    return x.index_select(1, run.ring.positions.to(x.device))
