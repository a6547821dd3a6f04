"""Where each model's tokens are sharded, attended to and gathered.

A model's own plan, its `_cp_plan`, names the tensors to shard and to gather. It does not say which
attention layers see sharded keys, and some plans miss an input. `RECIPES` adds both.
"""

from typing import Any, NamedTuple

from torch import nn

from ring_attention.patching import sharding_plan

LATENTS, TEXT = "hidden_states", "encoder_hidden_states"


class Cut(NamedTuple):
    """A tensor, or a list of them, that holds whole-sequence tokens along `dim`."""

    modules: str  # A path in which `*` is any child. The model itself is "".
    what: str | int  # An argument's name, or an index into the modules' output.
    dim: int
    ndim: int | None = None  # With any other number of dimensions, the tensor has no tokens.


class Recipe(NamedTuple):
    """What a model's own plan leaves out."""

    attention: tuple[str, ...]  # The modules whose keys are sharded.
    streams: tuple[str, ...] = (LATENTS,)  # The arguments whose tokens they join, in that order.
    dropped: tuple[str, ...] = ()  # The arguments whose cuts in the model's plan are not made.
    added: tuple[Cut, ...] = ()
    refused: tuple[str, ...] = ()  # The model's arguments that must be `None`.


_JOINT = ("transformer_blocks.*.attn",)
_WAN = Recipe(attention=("blocks.*.attn1",))
_FLUX = Recipe(
    attention=(*_JOINT, "single_transformer_blocks.*.attn"),
    streams=(TEXT, LATENTS),
    dropped=("img_ids", "txt_ids"),
    added=(Cut("", "img_ids", -2), Cut("", "txt_ids", -2)),  # With a batch dimension or without.
)
_CONTROL = Cut("", "controlnet_block_samples", 1)
RECIPES = {
    "WanTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN._replace(added=(Cut("", "timestep", 1, ndim=2),)),
    "FluxTransformer2DModel": _FLUX._replace(
        added=(*_FLUX.added, _CONTROL, Cut("", "controlnet_single_block_samples", 1))
    ),
    "Flux2Transformer2DModel": _FLUX._replace(refused=("kv_cache_mode",)),
    "QwenImageTransformer2DModel": Recipe(_JOINT, (TEXT, LATENTS), added=(_CONTROL,)),
    # Text that only cross-attention reads stays whole, so that those layers send nothing.
    "LTXVideoTransformer3DModel": Recipe(
        attention=("transformer_blocks.*.attn1",),
        dropped=(TEXT, "encoder_attention_mask"),
        added=(Cut("", "timestep", 1, ndim=2),),
    ),
    "PAN2Transformer3DModel": Recipe(
        _JOINT, (LATENTS, TEXT), dropped=(TEXT,), added=(Cut("transformer_blocks.0", TEXT, 1),)
    ),
}


class Plan(NamedTuple):
    """A model's own plan and its recipe, together."""

    stock: Any  # The model's class in diffusers.
    recipe: Recipe
    cuts: list[Cut]
    gathers: dict[str, int]  # The modules whose output is gathered, and its tokens' dimension.


def stock_class(module: nn.Module) -> Any:
    """The nearest of diffusers' classes that `module` is an instance of, or `None`."""
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith("diffusers."))
    return next(classes, None)


def read_plan(model: nn.Module) -> Plan:
    """The plan of one of diffusers' models, or a refusal that names it."""
    stock = stock_class(model)
    name, own = stock.__name__, sharding_plan(model)
    if name not in RECIPES or not own:
        reason = "a sharding plan that is not known to be exact" if own else "no sharding plan"
        raise ValueError(
            f"{type(model).__name__} has {reason}, so it cannot run on a ring. Use one of "
            f"{', '.join(RECIPES)}, or call ring_attention.attention() in a processor of your own."
        )
    if type(model).forward is not stock.forward:
        raise ValueError(
            f"{type(model).__name__} has a forward of its own, which would see only a shard of "
            f"some tensors. Move that code to a module that holds a {name}, and enable that one."
        )
    recipe, cuts, gathers = RECIPES[name], [], {}
    for modules, entry in own.items():
        if isinstance(entry, dict):
            kept = {what: how for what, how in entry.items() if what not in recipe.dropped}
            cuts += [Cut(modules, what, x.split_dim, x.expected_dims) for what, x in kept.items()]
        else:
            gathers[modules] = entry.gather_dim
    added = {cut[:2] for cut in recipe.added}  # A later plan may have gained these.
    cuts = [cut for cut in cuts if cut[:2] not in added]
    return Plan(stock, recipe, [*cuts, *recipe.added], gathers)


def find(model: nn.Module, path: str) -> list[Any]:
    """The submodules at `path`, in which `*` is any child."""
    found = [model]
    for name in filter(None, path.split(".")):
        if name == "*":
            found = [child for module in found for child in module.children()]
        else:
            found = [getattr(module, name) for module in found]
    return found


def find_stock(model: nn.Module, path: str) -> list[Any]:
    """diffusers' own modules at `path`, from inside any wrappers that checkpoint or shard them."""
    return [next(filter(stock_class, module.modules())) for module in find(model, path)]
