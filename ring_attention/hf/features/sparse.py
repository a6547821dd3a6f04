"""Sparse attention: layers whose indexer picks each query's keys, or that pool their keys."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ring_attention.hf.batch import asks_for_cache
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, divert
from ring_attention.hf.features.feature import Forward, LayerFeature
from ring_attention.hf.features.positions import count_real
from ring_attention.hf.features.rotary import scales_by_length
from ring_attention.hf.sparse import hooks
from ring_attention.hf.sparse.dense import refuse_packing
from ring_attention.hf.structure import language_model, tokens_in
from ring_attention.patching import has_pre_hook, is_wrapped, source_of, wrap_method
from ring_attention.torch_helpers import untraced

_TYPES = """
    axk2 deepseek_v32 deepseek_v4 dots3_note_text glm5_next_text glm_moe_dsa hy_v4 hy_v4_vl_text
    minimax_m3_vl_text mistral_large4_text qwen4_exp_text qwen4_moe_text qwen4_text
"""
_LAYERS = ("indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention")
# These are claimed too, so that the refusal names the version of transformers that works.
_OLDER_LAYERS = ("deepseek_sparse_attention", "minimax_m3_sparse", "qwen_sparse_attention")


class Sparse(LayerFeature):
    """While a shard runs, `select_keys` picks the keys, and no scores or dense masks are formed."""

    model_types = frozenset(_TYPES.split())
    layer_types = (*_LAYERS, *_OLDER_LAYERS)

    def applies(self, model: Any) -> bool:
        is_listed = model.config.get_text_config().model_type in self.model_types
        return is_listed and bool(sparse_modules(model))

    def unsupported(self, model: Any) -> str | None:
        config, first = model.config.get_text_config(), sparse_modules(model)[0]
        if not hasattr(source_of(first), "create_compression_mask"):
            return (
                f"in transformers {transformers.__version__}, its sparse layers form dense masks "
                "that a ring cannot replace. Install transformers 5.27"
            )
        if hasattr(first, "compressor") and scales_by_length(config):
            return (
                "it would scale the rotary positions of its compressed entries by a shard's "
                "length. Use a fixed rope_type, such as 'yarn'"
            )
        return None

    def install(self, model: Any) -> None:
        super().install(model)
        self.modules = sparse_modules(model)
        source = source_of(self.modules[0])
        for name, on_ring in hooks.FUNCTIONS.items():
            if hasattr(source, name):
                divert(source, name, untraced(on_ring))
        if not has_pre_hook(text := language_model(model), refuse_packing):
            text.register_forward_pre_hook(refuse_packing, with_kwargs=True)
        for module in self.modules:
            wrap_method(module, "forward", hooks.run_attention)
            if hasattr(module, "expand_kv"):
                wrap_method(module, "expand_kv", hooks.keep_latents)
        for indexer in _new_indexers(model):
            wrap_method(indexer, "forward", hooks.run_indexer)
            indexer.requires_grad_(False)  # It has no loss, and DDP would wait for it.

    def check_wrapper(self, model: Any, wrapper: nn.Module) -> None:
        weights = (x for indexer in _new_indexers(model) for x in indexer.parameters())
        if isinstance(wrapper, DistributedDataParallel) and any(x.requires_grad for x in weights):
            raise ValueError(
                f"hf.enable freezes the indexers of {type(model).__name__}, which get no gradient, "
                "but DDP already waits for theirs. Call hf.enable() first, and then wrap the model."
            )

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        with run.ring.checked():
            self._check(model, run)
        config = model.config.get_text_config()
        if hasattr(config, "compress_rates") and set(config.layer_types) & set(_LAYERS):
            _number_real_tokens(run)
        return super().around_forward(model, run, forward)

    def _check(self, model: Any, run: ShardRun) -> None:
        """Unlike those of `check`, these refusals hold on a ring of one too."""
        name, inputs = type(model).__name__, run.inputs
        if run.ring.mask is not None:
            raise ValueError(
                f"{name} picks its own keys among all earlier ones, and so cannot follow the "
                "ring's mask. Leave out mask, and mark documents by position_ids or cu_seq_lens_q."
            )
        if asks_for_cache(inputs):
            raise ValueError(
                f"{name} got a shard with a cache or with use_cache=True, but its sparse layers "
                "fill none. Use hf.generate, or run without shard_batch."
            )
        if run.cache is None or run.cache.place is None:
            for module in self.modules:
                _check_module(module)

    def before_attention(
        self, module: nn.Module, arguments: dict[str, Any], options: dict[str, Any]
    ) -> None:
        if (layer := hooks.running_layer()) is not None and layer.entries is None:
            layer.selected = options.pop("indices" if "indices" in options else "block_indices")

    def attend(self, module: nn.Module, arguments: dict[str, Any]) -> Tensor | None:
        if (layer := hooks.running_layer()) is None:
            return None
        out, indexer = layer.attend(arguments), hooks.indexer_of(module)
        trained = [] if indexer is None else [x for x in indexer.parameters() if x.requires_grad]
        return _WithoutGradients.apply(out, *trained) if trained else out


def sparse_modules(model: Any) -> list[Any]:
    """The attention modules that select, that share a selection, or that may have a compressor."""

    def is_sparse(module: nn.Module) -> bool:
        selects = hooks.indexer_of(module) is not None or getattr(module, "skip_topk", False)
        return hasattr(module, "attention_dropout") and (selects or hasattr(module, "compressor"))

    return list(filter(is_sparse, language_model(model).modules()))


def _new_indexers(model: Any) -> list[nn.Module]:
    """Those that `enable` has yet to see."""
    indexers = map(hooks.indexer_of, sparse_modules(model))
    return [x for x in indexers if x is not None and not is_wrapped(x, "forward")]


def _check_module(module: Any) -> None:
    if module.training and module.attention_dropout:
        raise ValueError(
            f"{type(module).__name__} has dropout, which sparse attention lacks. Load the model "
            "with attention_dropout=0.0."
        )
    for part in module.kv_b_proj.modules() if hasattr(module, "expand_kv") else ():
        drops = isinstance(part, nn.Dropout) and part.training and part.p > 0
        if drops or (isinstance(part, nn.Linear) and part.bias is not None):
            raise ValueError(
                f"The kv_b_proj of {type(module).__name__} has {'dropout' if drops else 'a bias'}, "
                "but sparse attention applies it to the queries, as one matrix for all tokens. "
                "Give LoraConfig exclude_modules=['kv_b_proj'], or "
                f"{'lora_dropout=0.0' if drops else 'lora_bias=False'}."
            )


@untraced
def _number_real_tokens(run: ShardRun) -> None:
    """DeepSeek V4 gives padding no position, so that its tokens' positions suit its entries'."""
    inputs, ring = run.inputs, run.ring
    if inputs.get("position_ids") is None:  # Only a ring of one takes a shard without them.
        inputs["position_ids"] = ring.positions[None].to(tokens_in(inputs).device)
    elif "position_ids" in notes_of(ring).given:
        return
    if (real := inputs.get("attention_mask")) is not None:
        counts = count_real(real, inputs["position_ids"].expand(real.shape), ring)
        inputs["position_ids"] = (counts - 1).clamp(min=0)


class _WithoutGradients(torch.autograd.Function):
    """Tells DDP that weights get no gradient: those that LoRA gave an indexer after `enable`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *weights: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
