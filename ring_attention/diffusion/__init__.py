"""diffusers' transformers on a ring: `enable(pipeline.transformer)`, and nothing else changes."""

from typing import Any, TypeVar

from torch import nn

from ring_attention.diffusion import refusals
from ring_attention.diffusion.hooks import Hooks
from ring_attention.diffusion.plans import read_plan
from ring_attention.diffusion.tokens import Sharder
from ring_attention.ring import RingGroup

__all__ = ["enable"]

Model = TypeVar("Model", bound=nn.Module)


def enable(
    transformer: Model,
    group: RingGroup = None,
    *,
    strategy: str = "auto",
    head_split: int | str = "auto",
    check: bool = True,
    peer_memory: bool = False,
) -> Model:
    """Make a diffusers transformer share each sample's tokens between the ranks of `group`.

    Every rank passes the same whole tensors and gets the whole output. In training, each takes the
    whole loss, and the mean of their gradients, as DDP and FSDP take it, is the exact one. The
    gradient of an input, such as the latents, is exact on every rank.

    Args:
        transformer: The model, or a module that wraps it. It is changed in place and returned.
        group: A `ProcessGroup` or a 1-D `DeviceMesh`. The default is the world, or a ring of one
            when there is no process group.
        strategy: As in `Ring`.
        head_split: As in `Ring`.
        check: As in `Ring`. It also compares each call's inputs, and a sample of the weights.
        peer_memory: As in `Ring`.
    """
    model = _find_model(transformer)
    plan = read_plan(model)
    refusals.check_setup(model, plan)
    sharder = Sharder(
        group, strategy=strategy, head_split=head_split, check=check, peer_memory=peer_memory
    )
    hooks = vars(model).get("_ring_hooks")
    if hooks is None:
        vars(model)["_ring_hooks"] = hooks = Hooks(model, plan, sharder, check)
    hooks.sharder, hooks.check = sharder, check
    return transformer


def _find_model(transformer: Any) -> nn.Module:
    modules = transformer.modules() if isinstance(transformer, nn.Module) else ()
    found = [module for module in modules if _is_model(module)]
    if not found or (len(found) > 1 and found[0] is not transformer):
        raise TypeError(
            f"transformer is a {type(transformer).__name__}, which holds {len(found)} of "
            "diffusers' models as submodules. Pass one model, such as pipeline.transformer."
        )
    return found[0]


def _is_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "ModelMixin" for cls in type(module).__mro__)
