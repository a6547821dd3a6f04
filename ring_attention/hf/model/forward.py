"""The `forward` of an enabled model: it checks a shard, and runs it inside the model's features."""

import functools
from typing import Any

from transformers.utils import ModelOutput

from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.model import guards


def run_model(model: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of an enabled model, and of each of its parts that is a model too."""
    outer, setup, ring = current_run(), model.ring_setup, kwargs.get("ring")
    inputs = dict(zip(setup.parameters, args, strict=False)) | kwargs
    if outer is not None:
        if outer.backbone_output is not None:
            return outer.backbone_output()
        guards.check_inner_call(model, inputs, outer)
        if inputs.get("position_ids") is None and "position_ids" in setup.parameters[len(args) :]:
            kwargs["position_ids"] = outer.inputs.get("position_ids")  # Some heads drop them.
        return stock(*args, **kwargs)
    # A ring of one holds the whole sequence, so a model may have its stock attention back.
    if ring is None or (ring.size == 1 and not guards.has_our_attention(model)):
        guards.check_ring_is_optional(model.config.get_text_config())
        guards.check_no_shard(model, (*args, *kwargs.values()))
        if ring is not None and setup.takes_use_cache and "use_cache" not in inputs:
            kwargs["use_cache"] = False  # With a cache, transformers ignores packed documents.
        return within(setup, stock, *args, **kwargs)

    if setup.takes_use_cache:
        inputs.setdefault("use_cache", False)
    run = ShardRun(ring, inputs, setup, cache=inputs.pop("sharded_cache", None))
    with ring.checked():
        guards.check_shard(model, run)
    asked = inputs.get("return_dict")
    as_tuple = not (model.config.return_dict if asked is None else asked)
    if as_tuple:  # Features read outputs by name.
        inputs["return_dict"] = True

    forward = functools.partial(_run_stock, stock, run)
    for feature in reversed(setup.features):
        forward = functools.partial(feature.around_forward, model, run, forward)
    outputs = within(run, forward)
    return outputs.to_tuple() if as_tuple and isinstance(outputs, ModelOutput) else outputs


def _run_stock(stock: Stock, run: ShardRun) -> Any:
    return stock(**run.inputs)
