"""The hooks that carry out a model's plan: cut its tokens, attend on the ring, and gather."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ring_attention.diffusion import refusals
from ring_attention.diffusion.layers import intercept, run_on_ring
from ring_attention.diffusion.plans import LATENTS, Cut, Plan, find, find_stock, stock_class
from ring_attention.diffusion.tokens import Joined, Sharder
from ring_attention.nn.shards import check_not_tensor_parallel
from ring_attention.patching import wrap_forward_for_pickling
from ring_attention.torch_helpers import own_generator, untraced

Positional = tuple[Any, ...]
Keywords = dict[str, Any]

_BYPASSED = (
    "A part of the model ran without the model's own hooks. Call model(...), not "
    "model.forward(...), and call enable() after anything that copies one of its modules."
)


@dataclass
class _Run:
    """One forward pass of the model."""

    is_open: bool = False  # From the model's first hook until it returns.
    lengths: dict[str, int] = field(default_factory=dict)  # The whole length of all that was cut.
    tokens: Joined | None = None  # Once every stream has been cut.
    noise: ExitStack = field(default_factory=ExitStack)  # It restores the generators.


class Hooks:
    """The hooks of one model, and the run that they are in."""

    def __init__(self, model: nn.Module, plan: Plan, sharder: Sharder, check: bool) -> None:
        self.plan, self.sharder, self.check = plan, sharder, check
        self._run = _Run()
        self._has_attended = self._has_run = False
        self._gatherers: dict[str, tuple[nn.Module, RemovableHandle]] = {}

        intercept(plan.stock.__module__)
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)
        for cut in plan.cuts:
            for module in find_stock(model, cut.modules):
                if isinstance(cut.what, int):
                    module.register_forward_hook(partial(self._cut_output, cut))
                else:
                    hook = partial(self._cut_argument, cut)
                    module.register_forward_pre_hook(hook, with_kwargs=True)
        for path in plan.recipe.attention:
            for layer in find_stock(model, path):
                # A pair of hooks would leave the thread on the ring after a KeyboardInterrupt.
                wrap_forward_for_pickling(layer, self._attend)
                layer.register_forward_hook(self._check_attended)
        self._place_gathers(model)

    @untraced
    def _begin(
        self, model: nn.Module, args: Positional, kwargs: Keywords
    ) -> tuple[Positional, Keywords]:
        arguments = dict(zip(_parameters(self.plan.stock), args, strict=False)) | kwargs
        refusals.check_setup(model, self.plan)
        refusals.check_arguments(arguments, self.plan)
        intercept(self.plan.stock.__module__)  # A patch or unpickling may follow `enable`.
        self._place_gathers(model)
        if self.sharder.size == 1:
            self._run = _Run(is_open=True)
            return args, kwargs
        modules, ranks = list(model.modules()), self.sharder.ranks
        refusals.check_hooks(modules)
        if not self._has_run:
            check_not_tensor_parallel(ranks, model)
        if self.check:
            refusals.expect_same_inputs(arguments, ranks)
            layers = find(model, self.plan.recipe.attention[0])
            refusals.expect_same_weights(modules, layers, ranks)
        self._run, self._has_run = _Run(is_open=True), True
        if any(isinstance(x, nn.Dropout) and x.p and x.training for x in modules):
            # Uneven shards would take unequal draws, and the next step's noise would differ.
            self._run.noise.enter_context(own_generator(arguments[LATENTS].device, ranks.rank))
        if torch.is_grad_enabled():
            return self.sharder.with_whole_gradient((args, kwargs))
        return args, kwargs

    @untraced
    def _end(self, model: nn.Module, args: Positional, output: Any) -> None:
        self._run.is_open = False
        self._run.noise.close()

    def _place_gathers(self, model: nn.Module) -> None:
        """Keep each gather outermost: LoRA may wrap a projection later, and add to its output."""
        for path, dim in self.plan.gathers.items():
            (module,) = find(model, path)
            earlier, handle = self._gatherers.get(path, (None, None))
            if module is not earlier:
                if handle is not None:
                    handle.remove()
                hook = partial(self._gather, dim)
                self._gatherers[path] = module, module.register_forward_hook(hook)

    @untraced
    def _cut_argument(
        self, cut: Cut, module: nn.Module, args: Positional, kwargs: Keywords
    ) -> tuple[Positional, Keywords]:
        name = str(cut.what)
        if name in kwargs:
            return args, kwargs | {name: self._cut(cut, name, kwargs[name])}
        index = _parameters(stock_class(module)).index(name)
        if index < len(args):
            args = (*args[:index], self._cut(cut, name, args[index]), *args[index + 1 :])
        return args, kwargs

    @untraced
    def _cut_output(self, cut: Cut, module: nn.Module, args: Positional, output: Any) -> Any:
        name = f"output {cut.what} of {cut.modules}"
        return tuple(self._cut(cut, name, x) if i == cut.what else x for i, x in enumerate(output))

    def _cut(self, cut: Cut, name: str, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._cut(cut, f"{name}[{index}]", item) for index, item in enumerate(x)]
        if x is None or cut.ndim not in (None, x.dim()):
            return x
        run, streams = self._run, self.plan.recipe.streams
        run.lengths[name] = x.shape[cut.dim]
        if all(stream in run.lengths for stream in streams):
            refusals.check_lengths(run.lengths, streams)
            run.tokens = self.sharder.join(*(run.lengths[stream] for stream in streams))
        return self.sharder.shard(x, cut.dim)

    def _attend(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._run.tokens is None:
            raise RuntimeError(_BYPASSED)
        output, self._has_attended = run_on_ring(self._run.tokens, forward, *args, **kwargs)
        return output

    def _check_attended(self, layer: nn.Module, args: Positional, output: Any) -> None:
        has_attended, self._has_attended = self._has_attended, False
        if not has_attended:
            raise RuntimeError(
                f"{type(layer).__name__} attended within its own shard, and not on the ring. Keep "
                "diffusers' native backend, by set_attention_backend('native'), and call enable() "
                "before any offloading."
            )

    @untraced
    def _gather(self, dim: int, module: nn.Module, args: Positional, output: Tensor) -> Tensor:
        run = self._run
        if not run.is_open:
            raise RuntimeError(_BYPASSED)
        whole = self.sharder.gather(output, dim, run.lengths[LATENTS])
        if whole.requires_grad:
            whole.register_hook(partial(self._resume, run))
        return whole

    def _resume(self, run: _Run, grad: Tensor) -> None:
        """Checkpointed blocks are about to run again, perhaps after a call of another length."""
        self._run = run


@cache
def _parameters(module_class: Any) -> list[str]:
    return list(inspect.signature(module_class.forward).parameters)[1:]
