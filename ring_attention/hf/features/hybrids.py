"""Hybrids: their convolutions and scans on a ring, through the few functions that all share.

Each is called as before, with whichever kernel transformers has found for it, on other tokens.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, Stock, current_run, divert, within
from ring_attention.hf.features import hybrid_states
from ring_attention.hf.features.feature import ELSEWHERE, LayerFeature
from ring_attention.hf.structure import language_model, token_modules
from ring_attention.nn import scan_by_heads, scan_by_state, with_halo
from ring_attention.nn.states import suits_states
from ring_attention.patching import lacking, source_of, wrap_method

_TYPES = """
    bailing_hybrid bamba falcon_h1 falcon_mamba glm5_next_text granitemoehybrid jamba kimi_linear
    lara_mini lfm2 lfm2_moe lfm3 mamba mamba2 nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text
    qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text zamba zamba2
"""
# These describe the shard's documents as transformers sees them. The ring's own replace them.
_PACKING = ("cu_seqlens", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "ring")


class Mixers(LayerFeature):
    """Make each mixer's convolution and scan see whole documents while a shard runs."""

    model_types = frozenset(_TYPES.split())
    layer_types = ("linear_attention", "conv", "hybrid", "mlp", "moe")

    def applies(self, model: Any) -> bool:
        return bool(mixers_in(model))

    def unsupported(self, model: Any) -> str | None:
        if model.config.get_text_config().model_type in self.model_types:
            return None
        return f"its convolutions would see one shard alone. {ELSEWHERE}"

    def install(self, model: Any) -> None:
        super().install(model)
        for mixer in mixers_in(model):
            source = source_of(mixer)
            if not hasattr(source, "causal_conv1d_fn"):
                raise lacking(f"{type(mixer).__name__} does not call causal_conv1d_fn")
            for name, on_ring in _FUNCTIONS.items():
                if hasattr(source, name):
                    step = functools.partial(_step, source, _STEPS.get(name, name))
                    divert(source, name, functools.partial(torch.compiler.disable(on_ring), step))
            wrap_method(mixer, "forward", _run_mixer)


def mixers_in(model: Any) -> list[nn.Module]:
    """The modules of `model` that mix tokens by a convolution, and perhaps a scan after it."""
    modules = token_modules(language_model(model))
    return [m for m in modules if any(isinstance(child, nn.Conv1d) for child in m.children())]


def _run_mixer(mixer: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    if run is None:
        return stock(*args, **kwargs)
    if hybrid_states.has_stock_cache(mixer, run, (*args, *kwargs.values())):
        return within(None, stock, *args, **kwargs)
    if len(run.ring.positions) == 1:  # transformers takes this for decoding, and drops the mask.
        call = inspect.signature(type(mixer).forward).bind(mixer, *args, **kwargs)
        if "attention_mask" in call.signature.parameters:
            if call.arguments.get("attention_mask") is None:
                call.arguments["attention_mask"] = notes_of(run.ring).key_mask
            args, kwargs = call.args[1:], call.kwargs
    run.state.update(convolved=False, scanned=False)
    out = stock(*args, **kwargs)
    is_recurrent = any("A_log" in name for name, _ in mixer.named_parameters())
    if not run.state["convolved"] or (is_recurrent and not run.state["scanned"]):
        raise ValueError(
            f"{type(mixer).__name__} has mixed tokens without transformers' shared convolution and "
            "scans, and so within one shard. If its layers were replaced by kernels from the Hub, "
            "load the model with use_kernels=False."
        )
    return out


def _step(source: ModuleType, name: str, /, *args: Any, **options: Any) -> Any:
    """Call a model file's function for a single token, which only `generate` needs."""
    if not hasattr(source, name):
        raise lacking(f"{source.__name__} has no {name}")
    return getattr(source, name)(*args, **options)


def _others(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _PACKING}


def _of_heads(options: dict[str, Any], heads: slice, *weights: str) -> dict[str, Any]:
    """`options`, in which each of `weights` keeps only the entries of `heads`."""
    found = [name for name in weights if options.get(name) is not None]
    return _others(options) | {name: options[name][heads] for name in found}


def _convolution(
    _: Stock, run: ShardRun, stock: Stock, x: Tensor, weight: Tensor, *args: Any, **options: Any
) -> Tensor:
    """`x` is `(batch, channels, n)`."""
    run.state["convolved"] = True
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def convolve(tokens: Tensor) -> Tensor:
        return stock(tokens.mT, weight, *args, **_others(options)).mT

    if run.cache is not None:
        return hybrid_states.convolve_and_keep(run.cache, convolve, x.mT, reach).mT
    return with_halo(convolve, x.mT, run.ring, reach).mT


def _delta_rule(
    step: Stock,
    run: ShardRun,
    stock: Stock,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    **kw: Any,
) -> tuple[Tensor, None]:
    """Gated DeltaNet and KDA. All are `(batch, n, heads, ...)`."""
    run.state["scanned"] = True
    if run.cache is not None and run.cache.place is not None:
        resume = step if q.shape[1] == 1 else stock
        options = _others(kw) | {"g": g, "beta": beta}
        return hybrid_states.resume_delta_rule(run.cache, resume, q, k, v, **options), None

    def scan(heads: slice, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return stock(q, k, v, g=g, beta=beta, **_others(kw))[0]

    def scan_from(
        state: Tensor | None, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        options = _others(kw) | {"initial_state": state, "output_final_state": True}
        return stock(q, k, v, g=g, beta=beta, **options)

    if run.cache is not None:
        inputs = [v, q, k, g, beta]
        return hybrid_states.scan_prompt(run.cache, lambda _, *x: scan_from(None, *x), inputs), None
    if suits_states(run.ring):
        return scan_by_state(scan_from, [v, q, k, g, beta], run.ring, k.shape[-1]), None
    return scan_by_heads(scan, [v, q, k, g, beta], run.ring), None


def _mamba2(
    step: Stock,
    run: ShardRun,
    stock: Stock,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **kw: Any,
) -> Tensor:
    """`x` and `dt` are `(batch, n, heads, ...)`, and `B` and `C` have groups of heads."""
    run.state["scanned"] = True

    def scan(heads: slice, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Any:
        options = _of_heads(kw, heads, "D", "dt_bias")
        return stock(
            x, dt, A[heads], B, C, **options | {"return_final_states": run.cache is not None}
        )

    if run.cache is not None and run.cache.place is not None:
        return hybrid_states.resume_mamba2(run.cache, stock, step, x, dt, A, B, C, **_others(kw))
    return _scan_shard(run, scan, [x, dt, B, C])


def _mamba1(
    step: Stock,
    run: ShardRun,
    stock: Stock,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **kw: Any,
) -> Tensor:
    """Each channel of `x`, `(batch, channels, n)`, is a head, and all share `B` and `C`."""
    run.state["scanned"] = True
    gate = kw.pop("z")

    def scan(heads: slice, x: Tensor, dt: Tensor, z: Tensor, B: Tensor, C: Tensor) -> Any:
        options = _of_heads(kw, heads, "D", "delta_bias") | {
            "return_last_state": run.cache is not None
        }
        found = stock(x.mT, dt.mT, A[heads], B[:, :, 0].mT, C[:, :, 0].mT, z=z.mT, **options)
        return found.mT if run.cache is None else (found[0].mT, found[1])

    if run.cache is not None and run.cache.place is not None:
        return hybrid_states.resume_mamba1(run.cache, step, x, dt, A, B, C, gate, **kw)
    return _scan_shard(run, scan, [x.mT, dt.mT, gate.mT, B.mT[:, :, None], C.mT[:, :, None]]).mT


def _scan_shard(run: ShardRun, scan: Callable[..., Any], inputs: list[Tensor]) -> Tensor:
    """In `generate`, `scan` returns its last state too."""
    if run.cache is None:
        return scan_by_heads(scan, inputs, run.ring)
    return hybrid_states.scan_prompt(run.cache, scan, inputs)


def _unfused(*_: Any, **__: Any) -> None:
    """`None` from a fused convolution and scan makes the mixer call them one by one."""


# Each is called as `on_ring(step, run, stock, ...)`, where `step` is the scan for a single token.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
    "mamba2_split_conv1d_scan_combined": _unfused,
    "mamba_inner_fn": _unfused,
}
_STEPS = {
    "torch_chunk_gated_delta_rule": "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention": "recurrent_kimi_delta_attention",
    "mamba2_chunk_scan": "mamba2_selective_state_update",
    "mamba_selective_scan": "mamba_selective_state_update",
}
