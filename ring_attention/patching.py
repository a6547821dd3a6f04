"""Every patch of another library, and every private name of one that the adapters use.

Each says why no public hook serves. Each works, or raises an error that names what the installed
version lacks. transformers and diffusers are imported only inside the functions that patch them.
"""

import ast
import functools
import importlib.metadata
import inspect
import sys
import textwrap
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType, ModuleType
from typing import Any, TypeVar

from torch import autocast, is_grad_enabled, nn

Function = Callable[..., Any]
Value = TypeVar("Value")

_AROUND = "_ring_attention_around"  # On a module: for each wrapped method, what it was before.
_REPLICATE = "_replicate_for_data_parallel"
_CHECKPOINT = "_gradient_checkpointing_func"
_SHARDERS = ("torch.distributed.fsdp", "deepspeed.")  # Their hooks change no values.


def lacking(what: str) -> ValueError:
    """The error for a version of transformers that cannot be patched."""
    return ValueError(
        f"In transformers {importlib.metadata.version('transformers')}, {what}, so this model "
        "cannot run on a ring. Install transformers 5.17 or 5.27, on which the adapter is tested."
    )


def is_from(function: object, module_name: str) -> bool:
    """Where a function was written. `__module__` would not tell, as `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__") == module_name


@functools.cache
def precede_abort(owner: Any, notice: Callable[[object], None]) -> None:
    """Call `notice` with each process group or backend of the class `owner` before it is aborted.

    PyTorch has no hook for that. By the time that it forgets a group, NCCL's abort has already
    waited for the GPU, and so for any transfer that is stuck on a communicator of the ring's own.
    """
    stock = owner.abort

    @functools.wraps(stock)
    def abort(self: object, *args: Any, **kwargs: Any) -> Any:
        notice(self)
        return stock(self, *args, **kwargs)

    owner.abort = abort


# The methods and hooks of one PyTorch module.


def wrap_method(module: nn.Module, name: str, around: Function) -> None:
    """Turn this one module's `name(...)` into `around(module, stock, ...)`, once.

    Hooks would not do: peft calls `forward` itself, and an interrupt would skip their cleaning up.
    A deep copy keeps the wrapper, and a pickle loses it.
    """
    if is_wrapped(module, name):
        return
    vars(module).setdefault(_AROUND, {})[name] = _own_method(module, name)

    # It holds no reference to `module`, so that a deep copy's method runs the copy.
    @functools.wraps(getattr(type(module), name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(self, _AROUND)[name]
        if stock is None:  # It is looked up now, since FSDP2 changes a module's class.
            stock = functools.partial(getattr(type(self), name), self)
        return around(self, stock, *args, **kwargs)

    setattr(module, name, MethodType(method, module))
    vars(module)[_REPLICATE] = MethodType(_replicate_for_data_parallel, module)


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, and so methods that are bound to it."""
    replica = getattr(type(module), _REPLICATE)(module)
    for name in (*vars(module)[_AROUND], _REPLICATE):
        method = vars(module).get(name)
        if isinstance(method, MethodType) and method.__self__ is module:
            vars(replica)[name] = MethodType(method.__func__, replica)
    return replica


def wrap_call(module: nn.Module, around: Function) -> None:
    """`wrap_method` for the whole of `module(...)`. No hook can put off a module's other hooks."""
    wrap_method(module, "_call_impl", around)


def is_wrapped(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_AROUND, ()) and _own_method(module, name) is not None


def has_stock_forward(model: nn.Module) -> bool:
    """Whether no other library has replaced the `forward` of `model` or of its class."""
    is_theirs = type(model).forward.__module__.startswith(("transformers.", "torch.nn."))
    return is_theirs and not is_replaced(model, "forward")


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether `module` has a method `name` of its own, other than ours."""
    own = vars(module)[_AROUND][name] if is_wrapped(module, name) else _own_method(module, name)
    return own is not None


def _own_method(module: nn.Module, name: str) -> Any:
    """What `module` has in place of its class's method. Unpickling turns ours back into that."""
    method = vars(module).get(name)
    return None if getattr(method, "__func__", None) is getattr(type(module), name) else method


def has_pre_hook(module: nn.Module, hook: Function) -> bool:
    """PyTorch has no public list of a module's hooks."""
    return hook in module._forward_pre_hooks.values()


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs any hooks but FSDP2's and DeepSpeed's."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(_is_users(hook) for kind in kinds for hook in getattr(module, kind).values())


def takes_input_as_given(module: nn.Module) -> bool:
    """Whether neither a hook nor a `forward` from elsewhere can change what `module` is passed."""
    return has_stock_forward(module) and not any(map(_is_users, module._forward_pre_hooks.values()))


def _is_users(hook: Function) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith(_SHARDERS)


def is_zero_partitioned(module: nn.Module) -> bool:
    """Whether DeepSpeed's ZeRO-3 gathers weights of `module` for each call. It marks them so."""
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


def is_zero_reduced(weight: nn.Parameter) -> bool:
    """Whether ZeRO-1 or ZeRO-2 waits for every rank's gradient of `weight`. It marks those so."""
    return weight.requires_grad and hasattr(weight, "param_idx_in_group")


def has_zero_hooks(module: nn.Module) -> bool:
    """Whether a ZeRO-3 engine follows the calls of `module`. It numbers such modules."""
    return "ds_id" in vars(module)


@contextmanager
def gathered_with(owner: nn.Module, parts: list[nn.Module]) -> Iterator[None]:
    """Within this block, ZeRO-3 gathers the weights of `parts` for `owner`, and misses their calls.

    Its leaf modules would gather all the weights of `owner`, and cannot be set once an engine runs.
    """
    register = importlib.import_module("deepspeed").zero.register_external_parameter
    inner = nn.ModuleList(parts)
    for weight in inner.parameters():
        register(owner, weight)
    kinds = ("_forward_pre_hooks", "_forward_hooks")
    kept = [(part, kind, getattr(part, kind)) for part in inner.modules() for kind in kinds]
    for part, kind, hooks in kept:
        vars(part)[kind] = OrderedDict((key, x) for key, x in hooks.items() if _is_users(x))
    try:
        yield
    finally:
        for part, kind, hooks in kept:
            vars(part)[kind] = hooks


@contextmanager
def units_gathered_with(owner: nn.Module, units: list[Any]) -> Iterator[None]:
    """Within one call of `owner`, FSDP2 takes all calls of each of its `units` for one.

    What follows a unit's `forward` is put off until `owner` returns, so each is gathered once in
    either pass, and reduced once. FSDP2 can keep a unit gathered, but reduces for every call.
    """
    ended: dict[Any, None] = {}  # Groups of weights, in the order of their first calls.
    tracked: dict[Any, None] = {}  # The states of the units that ran with autograd.
    shadowed: list[tuple[Any, str]] = []

    def shadow(target: Any, name: str, function: Function) -> None:
        if not hasattr(target, name):
            raise ValueError(
                f"This PyTorch's FSDP2 has no {name}, so a loop of {type(owner).__name__} cannot "
                f"call its unit {type(units[0]).__name__}. Give no module of that loop to "
                "fully_shard, or install PyTorch 2.14."
            )
        shadowed.append((target, name))
        vars(target)[name] = functools.partial(function, target)

    def begin(group: Any, module: nn.Module, *inputs: Any) -> Any:
        return inputs if group in ended else type(group).pre_forward(group, module, *inputs)

    def end(group: Any, module: nn.Module, inputs: Any, output: Any) -> Any:
        ended[group] = None
        return output

    def track(state: Any, output: Any) -> Any:
        if is_grad_enabled():
            tracked[state] = None
        return output

    def finish(module: nn.Module, inputs: Any, output: Any) -> None:
        for target, name in shadowed:
            del vars(target)[name]
        for group in ended:
            group.post_forward(module, inputs, output)
        for state in reversed(tracked):  # The backward pass starts with the last.
            state._register_pre_backward_hook(output)
        for done in (shadowed, ended, tracked):
            done.clear()

    try:
        for state in {unit._get_fsdp_state() for unit in units}:
            shadow(state, "_register_pre_backward_hook", track)
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                shadow(group, "pre_forward", begin)
                shadow(group, "post_forward", end)
        with owner.register_forward_hook(finish, prepend=True):  # Before that of its own unit.
            yield
    finally:
        finish(owner, (), None)  # A recomputation stops early, by an exception.


# transformers and accelerate.


@contextmanager
def without_zero_init() -> Iterator[None]:
    """Within this block, transformers builds a model on this rank alone, even under ZeRO-3.

    It would partition the weights with all ranks. Its public switch cannot be turned back on.
    """
    from transformers.integrations import deepspeed

    name = "_hf_deepspeed_config_weak_ref"
    if name not in vars(deepspeed):
        raise lacking(f"DeepSpeed's settings are not in {name}")
    kept, vars(deepspeed)[name] = vars(deepspeed)[name], None
    try:
        yield
    finally:
        vars(deepspeed)[name] = kept


def register_attention(name: str, attend: Function, describe_mask: Function) -> None:
    """Give transformers an attention implementation, in the place of any other of that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, describe_mask)


@functools.cache
def before_stock_masks(check: Callable[[str, dict[str, Any]], None]) -> None:
    """Call `check(attention's name, keywords)` whenever transformers makes a mask of its own kinds.

    A model that was never handed to us meets no other hook of ours.
    """
    from transformers import AttentionMaskInterface

    def checked(name: str, stock: Function, /, *args: Any, **keywords: Any) -> Any:
        check(name, keywords)
        return stock(*args, **keywords)

    for name, stock in list(AttentionMaskInterface().items()):
        if stock.__module__.startswith("transformers"):
            AttentionMaskInterface.register(name, functools.partial(checked, name, stock))


def attention_name(config: Any) -> str | None:
    """What `set_attn_implementation` has set, which has no public getter."""
    return config._attn_implementation


class _WithAttention:
    """A configuration, but for the name of its attention."""

    def __init__(self, config: Any, name: str) -> None:
        self.config, self._attn_implementation = config, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


@contextmanager
def with_attention(modules: Iterable[Any], name: str) -> Iterator[None]:
    """Within this block, `modules` take another attention. Its setter would change all layers'."""
    shared = {x: x.config for x in modules if not isinstance(x.config, _WithAttention)}
    for module, config in shared.items():
        module.config = _WithAttention(config, name)
    try:
        yield
    finally:
        for module, config in shared.items():
            module.config = config


def tensor_parallel_mesh(model: Any) -> Any:
    """The ranks over which transformers has spread a model that expects one batch, or `None`.

    Its weights would not tell, since experts on those ranks look like experts on FSDP's.
    """
    if (model.tp_size or 1) == 1:
        return None
    if (mesh := getattr(model, "_device_mesh", None)) is None:
        raise lacking("a tensor-parallel model has no _device_mesh")
    return mesh["tp"] if mesh.ndim > 1 else mesh


def source_of(module: nn.Module) -> ModuleType:
    """The file that defines the class of `module`, past the subclass that FSDP2 gives it."""
    kind = next(k for k in type(module).__mro__ if not k.__module__.startswith("torch.distributed"))
    return sys.modules[kind.__module__]


def wrap_function(source: ModuleType | type, name: str, around: Function) -> None:
    """Turn a file's or a class's `name(...)` into `around(stock, ...)`, once. It has no hook."""
    target = getattr(source, name)
    # Where the `kernels` package is installed, it has made the function a module.
    owner, attribute = (target, "forward") if isinstance(target, nn.Module) else (source, name)
    stock = getattr(owner, attribute)
    if is_from(stock, __name__):
        return

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, attribute, function)


def before_any_model_runs(check: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
    """Call `check(model, args, keywords)` whenever a transformers model is called.

    PyTorch's global hooks get no keywords. Another library's `__call__` runs after the check.
    """
    from transformers import PreTrainedModel

    theirs = vars(PreTrainedModel).get("__call__")
    if is_from(theirs, __name__):
        return

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(self, args, kwargs)
        if theirs is None:
            return super(PreTrainedModel, self).__call__(*args, **kwargs)  # type: ignore[misc]
        return theirs.__get__(self, type(self))(*args, **kwargs)

    PreTrainedModel.__call__ = call  # type: ignore[assignment]


def checkpoint_layers(model: Any, **options: Any) -> None:
    """Turn on transformers' checkpointing. 5.17 has only the name that later versions deprecate."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False, **options})


def checkpoint_function(layer: nn.Module) -> Function:
    """What checkpoints a layer whose checkpointing is on."""
    if not hasattr(layer, _CHECKPOINT):
        raise lacking(f"checkpointed layers have no {_CHECKPOINT}")
    return getattr(layer, _CHECKPOINT)


def set_checkpoint_function(layer: nn.Module, function: Function) -> None:
    """The public `context_fn` cannot offload, and is not ours to set if a user checkpoints."""
    checkpoint_function(layer)
    vars(layer)[_CHECKPOINT] = function


def mask_term(function: Function) -> tuple[str, dict[str, Any]]:
    """The name of the function of `masking_utils` that made a mask function, and its arguments.

    transformers describes a mask in no other way than by these closures.
    """
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return "a function of its own", {}
    cells = inspect.getclosurevars(function).nonlocals
    return function.__qualname__.partition(".")[0], dict(cells)


def check_trainer_methods() -> None:
    """`RingTrainer` overrides or calls these private methods of `Trainer`.

    Overriding the public `get_*_dataloader` instead would need its private samplers and batch size.
    No callback runs before a checkpoint is saved, or before older ones are deleted.
    """
    from transformers import Trainer

    for_batches = ("_get_dataloader", "_prepare_input", "_track_num_input_tokens")
    for name in (*for_batches, "_get_output_dir", "_save_checkpoint", "_save_rng_state"):
        if not hasattr(Trainer, name):
            raise lacking(f"Trainer has no {name}")


def has_users_forward(model: nn.Module) -> bool:
    """The opposite of `has_stock_forward`, but for a `device_map`, which only moves the inputs."""
    if type(getattr(model, "_hf_hook", None)).__name__ != "AlignDevicesHook":
        return not has_stock_forward(model)
    inner = getattr(getattr(model, "_old_forward", None), "__func__", None)
    return inner is not type(model).forward or not inner.__module__.startswith("transformers.")


def forget_preparation(model: nn.Module) -> None:
    """accelerate marks a model that it prepares for evaluation, and then never wraps it in DDP.

    A model that was never prepared has no mark either, so the caller checks that DDP follows.
    """
    vars(model).pop("_is_accelerate_prepared", None)


def is_prepared(loader: object) -> bool:
    """Whether `loader` has the mark by which accelerate prepares nothing twice."""
    return getattr(loader, "_is_accelerate_prepared", False)


def mark_prepared(loader: Any) -> None:
    """accelerate then lists `loader` among its own, and does not deal its batches again."""
    loader._is_accelerate_prepared = True


def replace_scheduler_step(prepared: Any, around: Function) -> None:
    """Turn one prepared scheduler's `step(...)` into `around(prepared, step_once, ...)`, once.

    It would step for each process of accelerate's global state, unless batches are split.
    """
    prepared.split_batches = True
    step_once = MethodType(type(prepared).step, prepared)
    prepared.step = functools.partial(around, prepared, step_once)


def is_accelerate_asking() -> bool:
    """Whether accelerate's own code called the function that calls this.

    By `process_index` and `num_processes`, it means ranks: it chooses the one that writes FSDP's
    checkpoint, and sizes DeepSpeed's batch. Others call those functions too, as `Trainer` does, so
    no override of a method would reach them all.
    """
    return sys._getframe(2).f_globals.get("__name__", "").startswith("accelerate.")


def kept_with_accelerate(kind: type[Value]) -> Value | None:
    """One `kind()` that lasts as long as accelerate's state, or `None` without an accelerator."""
    source = sys.modules.get("accelerate.state")
    if source is None or not (state := source.AcceleratorState._shared_state):
        return None
    return state.setdefault(f"_ring_attention_{kind.__name__}", kind())


def loss_gets_keywords(model: nn.Module) -> bool:
    """Whether a stock `forward` hands `Trainer`'s `num_items_in_batch` on to its `loss_function`.

    Most classifiers take it and drop it, and nothing but their source tells which.
    """
    kind: Any = next(k for k in type(model).__mro__ if k.__module__.startswith("transformers."))
    source = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))
    calls = (node for node in ast.walk(source) if isinstance(node, ast.Call))
    losses = (call for call in calls if ast.unparse(call.func) == "self.loss_function")
    return any(keyword.arg is None for call in losses for keyword in call.keywords)


def keys_ignored_in_loading(model: Any) -> Iterable[str]:
    """Patterns of the stored tensors that transformers drops in silence. It has no public list."""
    return model._keys_to_ignore_on_load_unexpected or ()


# diffusers.


def wrap_forward_for_pickling(layer: nn.Module, around: Function) -> None:
    """Turn `layer.forward(...)` into `around(stock, ...)`, in pickles and copies too.

    diffusers' `HookRegistry` makes a closure, which cannot be pickled, and through which a deep
    copy would run the original's weights.
    """
    layer.forward = functools.partial(around, layer.forward)


def diffusers_hooks(module: nn.Module) -> Iterable[object]:
    """The hooks in a module's `HookRegistry`. Its public getter would make one if there is none."""
    registry = vars(module).get("_diffusers_hook")
    return registry.hooks.values() if registry else ()


def sharding_plan(model: nn.Module) -> dict[str, Any] | None:
    """The tensors that diffusers' own context parallelism would shard and gather."""
    return getattr(model, "_cp_plan", None)


def uses_context_parallelism(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None))


def attention_backends() -> Any:
    """diffusers' registry of attention backends, which alone knows the active one."""
    from diffusers.models import attention_dispatch

    return attention_dispatch._AttentionBackendRegistry


def attention_functions() -> dict[str, Function]:
    """The function of each of diffusers' attention backends, by its name."""
    return {name.value: function for name, function in attention_backends()._backends.items()}


def replace_dispatch(source: ModuleType, dispatch: Function) -> None:
    """Give a model's file another `dispatch_attention_fn`. Backends' names are a closed set."""
    vars(source)["dispatch_attention_fn"] = dispatch


# TRL.


def _of_trl(owner: Any, name: str) -> Any:
    """`owner.name`, where `owner` is one of TRL's files or trainers."""
    if not hasattr(owner, name):
        raise ValueError(
            f"TRL {importlib.metadata.version('trl')} has no {name}, so this trainer cannot run on "
            "a ring. Install TRL 1.21, on which the adapter is tested."
        )
    return getattr(owner, name)


def _wrap_trl_method(trainer: Any, name: str, around: Function) -> None:
    setattr(trainer, name, functools.partial(around, _of_trl(trainer, name)))


def fused_head_output() -> type:
    """The class of what a model returns to TRL's trainers for `fused_lm_head=True`."""
    return _of_trl(importlib.import_module("trl.trainer.utils"), "FusedCausalLMOutput")


def around_trl_function(trainer: type, name: str, around: Function) -> None:
    """`wrap_function` for what a trainer's file has imported by name, past its accelerator."""
    source = sys.modules[trainer.__module__]
    _of_trl(source, name)
    wrap_function(source, name, around)


def around_trl_configuration(trainer: type, around: Function) -> None:
    """Wrap `__post_init__` of a trainer's configuration, which fills in what was left out."""
    name = trainer.__name__.replace("Trainer", "Config")
    config = _of_trl(sys.modules[trainer.__module__], name)
    wrap_function(config, "__post_init__", around)


def around_checkpointing_switches(model: nn.Module, around: Function) -> None:
    """Wrap the methods that turn checkpointing on and off. TRL takes the newest names."""
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    for name in (f"{kind}_checkpointing_enable", f"{kind}_checkpointing_disable"):
        wrap_method(model, name, around)


def keep_from_autocast(head: nn.Module, device_type: str) -> None:
    """TRL gives a head a `forward` in fp32, and turns autocast off only in its own fused one."""
    head.forward = autocast(device_type, enabled=False)(head.forward)


def around_precomputing(trainer: Any, around: Function) -> None:
    """Wrap the reference's pass over a batch, and have all ranks read the file that rank 0 writes.

    Each process would otherwise look in a temporary folder of its own, for a data set in memory.
    """
    from accelerate.utils import broadcast_object_list

    def precompute(stock: Function, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(dataset, "cache_files"):  # TRL refuses a stream.
            return stock(dataset, *args, **kwargs)
        own_path = dataset._get_cache_file_path
        dataset._get_cache_file_path = lambda name: broadcast_object_list([own_path(name)])[0]
        try:
            return stock(dataset, *args, **kwargs)
        finally:
            del dataset._get_cache_file_path

    _wrap_trl_method(trainer, "compute_ref_log_probs", around)
    _wrap_trl_method(trainer, "_precompute_ref_logps", precompute)


def around_divergence(trainer: Any, around: Function, hidden_states: Function) -> None:
    """Wrap distillation's loss, within its student's wrappers, and replace its backbones' pass."""
    _wrap_trl_method(trainer, "_compute_loss", around)
    _wrap_trl_method(trainer, "_get_last_hidden_state", lambda _, *args: hidden_states(*args))


def buffered_batches(trainer: Any) -> list[dict[str, Any]]:
    """The micro-batches into which GRPO or RLOO has split the latest completions."""
    return _of_trl(trainer, "_buffered_inputs") or []


def has_trls_loss(trainer: Any, trl_class: type) -> bool:
    """Whether no subclass of GRPO or RLOO changes what is in a micro-batch, or what its loss is."""
    names = {"compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"}
    names |= {"_prepare_inputs", "_generate_and_score_completions"}
    subclasses = (x for x in type(trainer).__mro__ if x not in trl_class.__mro__)
    others = [x for x in subclasses if not x.__module__.startswith("ring_attention.")]
    return not any(names & vars(owner).keys() for owner in (trainer, *others))


@contextmanager
def without_trls_metrics(trainer: Any) -> Iterator[None]:
    """What the trainer notes for its logs within this block is dropped."""
    kept = _of_trl(trainer, "_metrics")
    trainer._metrics = {mode: defaultdict(list) for mode in kept}
    try:
        yield
    finally:
        trainer._metrics = kept
