"""diffusers' models on a ring against the same models, stock and unsharded."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradients import assert_same, gradients
from oracle import error, upstream_gradients
from ring_attention import diffusion
from ring_attention.diffusion.plans import RECIPES
from support.stand_ins import run_threads

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2}
WAN = {"out_channels": 4, "text_dim": 6, "freq_dim": 8, "ffn_dim": 16}
JOINT = {"joint_attention_dim": 6, "axes_dims_rope": (4, 4, 8)}


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def make(name, **config):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**HEADS | config).double()


def wan(tokens=11, text=5, name="WanTransformer3DModel", **config):
    return make(name, **WAN, **config), {
        "hidden_states": noise(2, 4, 1, 2, 2 * tokens),
        "timestep": torch.tensor([10, 500]),
        "encoder_hidden_states": noise(2, text, 6),
    }


def wan_from_an_image():
    model, inputs = wan(text=512, image_dim=6, added_kv_proj_dim=32)
    return model, inputs | {"encoder_hidden_states_image": noise(2, 3, 6)}


def timed_by_token(model, inputs):
    return model, inputs | {"timestep": torch.randint(1000, (2, 11))}


def flux(tokens=11, text=5, name="FluxTransformer2DModel", **config):
    pooled = {"pooled_projections": noise(2, 6)} if name == "FluxTransformer2DModel" else {}
    config |= {"pooled_projection_dim": 6} if pooled else {"guidance_embeds": False}
    return make(name, num_single_layers=1, **JOINT | config), {
        "hidden_states": noise(2, tokens, 4),
        "encoder_hidden_states": noise(2, text, 6),
        **pooled,
        "timestep": torch.tensor([0.1, 0.5]),
        "img_ids": torch.randint(9, (tokens, 3)),
        "txt_ids": torch.randint(9, (1, text, 3)),
    }


def flux_with_controls():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    model, inputs = flux()
    for block in model.transformer_blocks:
        block.attn.set_processor(FluxIPAdapterAttnProcessor(32, 6).double())
    return model, inputs | {
        "joint_attention_kwargs": {"ip_hidden_states": [noise(2, 4, 6)]},
        "controlnet_block_samples": [noise(2, 11, 32), noise(2, 11, 32)],
        "controlnet_single_block_samples": (noise(2, 11, 32),),
    }


def qwen(text=5):
    return make("QwenImageTransformer2DModel", zero_cond_t=True, **JOINT), {
        "hidden_states": noise(2, 11, 4),
        "encoder_hidden_states": noise(2, text, 6),
        "encoder_hidden_states_mask": torch.arange(text) < torch.tensor([[text], [1]]),
        "timestep": torch.tensor([0.1, 0.5]),
        "img_shapes": [[(1, 2, 4), (1, 1, 3)]] * 2,
        "controlnet_block_samples": [noise(2, 11, 32)],
    }


def ltx():
    model = make("LTXVideoTransformer3DModel", cross_attention_dim=32, caption_channels=6)
    return model, {
        "hidden_states": noise(2, 11, 4),
        "encoder_hidden_states": noise(2, 5, 6),
        "timestep": torch.tensor([[10], [500]]),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[5], [2]]),
        "num_frames": 1,
        "height": 1,
        "width": 11,
    }


def pan(text=5):
    config = {"num_refiner_layers": 1, "text_embed_dim": 6, "rope_axes_dim": (4, 4, 8)}
    return make("PAN2Transformer3DModel", **config), wan(text=text)[1]


CASES = {
    "Wan": wan,
    "Wan from an image": wan_from_an_image,
    "Wan, timed by token": lambda: timed_by_token(*wan()),
    "Wan, two tokens": lambda: wan(tokens=2),
    "ChronoEdit": lambda: timed_by_token(*wan(name="ChronoEditTransformer3DModel")),
    "Flux": flux,
    "Flux, two tokens and one of text": lambda: flux(tokens=2, text=1),
    "Flux with ControlNet and IP-Adapter": flux_with_controls,
    "Flux 2": lambda: flux(name="Flux2Transformer2DModel"),
    "Qwen-Image": qwen,
    "Qwen-Image, two tokens of text": lambda: qwen(text=2),
    "LTX": ltx,
    "LTX, timed by token": lambda: timed_by_token(*ltx()),
    "PAN2, two tokens of text": lambda: pan(text=2),
}


def train(model, *calls):
    """The outputs of these calls, and all gradients from one backward pass over them."""
    names = ("hidden_states", "encoder_hidden_states")
    leaves = [{name: call[name].clone().requires_grad_() for name in names} for call in calls]
    outs = [model(**call | own).sample for call, own in zip(calls, leaves, strict=True)]
    torch.autograd.backward(outs, upstream_gradients(*outs))
    found = {f"d {name} {i}": x.grad for i, own in enumerate(leaves) for name, x in own.items()}
    return [out.detach() for out in outs], found | gradients(model)


def on_ranks(size, model, function, **options):
    """Each rank's result of `function`, on its own enabled copy of `model`."""
    return run_threads(
        size, lambda group: function(diffusion.enable(copy.deepcopy(model), group, **options))
    )


def check(model, *calls, size=3, prepare=lambda model: model, **options):
    """Every rank gets the stock outputs, and their mean gradients are the stock ones."""
    found = on_ranks(size, model, lambda own: train(prepare(own), *calls), **options)
    outs, expected = train(prepare(model), *calls)
    of_inputs = {name: x for name, x in expected.items() if name.startswith("d ")}
    for own, grads in found:
        assert_same({name: grads[name] for name in of_inputs}, of_inputs)
        assert max(map(error, own, outs)) < 1e-6  # The models take their norms in fp32.
    assert_same({name: sum(own[name] for _, own in found) / size for name in found[0][1]}, expected)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_a_model_matches_its_stock_self(case, size):
    check(*CASES[case](), size=size)


def test_every_supported_model_has_a_case():
    assert {type(build()[0]).__name__ for build in CASES.values()} == set(RECIPES)


@pytest.mark.parametrize("options", [{"size": 1}, {"size": 2, "head_split": 2}])
def test_a_ring_of_one_and_a_head_split_keep_the_result(options):
    check(*flux(), **options)


@pytest.mark.parametrize("build", [wan, flux])
def test_checkpointed_calls_of_two_lengths_share_a_backward_pass(build):
    model, inputs = build()
    model.enable_gradient_checkpointing()
    check(model, inputs, build(tokens=7, text=3)[1])


def test_lora_and_fused_projections_may_come_later():
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    check(*wan(), prepare=adapt)
    check(*flux(), prepare=lambda model: model.fuse_qkv_projections() or model)


def test_a_copy_of_the_model_takes_positional_arguments():
    model, inputs = flux()
    outs = on_ranks(2, model, lambda own: copy.deepcopy(own)(*inputs.values()).sample)
    assert max(error(out, model(**inputs).sample) for out in outs) < 1e-6


def test_a_model_that_has_sampled_can_be_trained_and_pickled():
    model, inputs = flux(text=1)

    def sample(own):
        with torch.inference_mode():
            own(**inputs)
        return own

    check(model, inputs, prepare=sample)
    loaded = pickle.loads(pickle.dumps(sample(diffusion.enable(copy.deepcopy(model)))))
    assert error(loaded(**inputs).sample, model(**inputs).sample) < 1e-6


def _sample(transformer, seed=0):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, transformer)
    pipeline.set_progress_bar_config(disable=True)
    prompts = {"prompt_embeds": noise(1, 5, 6), "negative_prompt_embeds": noise(1, 2, 6)}
    size = {"height": 16, "width": 112, "num_frames": 1, "num_inference_steps": 3}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**prompts, **size, generator=generator, output_type="latent").frames


def test_a_pipeline_needs_no_change_but_one_seed():
    pytest.importorskip("transformers")
    model, seeds = wan()[0].float(), iter(range(3))

    def run(enabled):
        with pytest.raises(
            ValueError, match=r"disagree on hidden_states: ranks 1, 2 had other.*seed"
        ):
            _sample(enabled, next(seeds))
        return _sample(enabled)

    expected = _sample(model)
    assert max(error(found, expected) for found in on_ranks(3, model, run)) < 1e-5


def _train_in_parallel():
    torch.manual_seed(0)
    model, inputs = flux()
    outs, expected = train(copy.deepcopy(model), inputs)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh)
    model.enable_gradient_checkpointing()
    (out,), found = train(diffusion.enable(model), inputs)
    assert error(out, outs[0]) < 1e-6
    assert_same(gradients(model), {name: expected[name] for name in found if name[:2] != "d "})


def test_fsdp_gives_the_exact_gradients_on_real_ranks(ranks):
    ranks.run(2, _train_in_parallel)


def test_compiled_blocks_stay_on_the_ring():
    model, inputs = wan(tokens=12)

    def run(enabled):
        enabled.compile_repeated_blocks(backend="eager")
        return enabled(**inputs).sample

    assert max(error(out, model(**inputs).sample) for out in on_ranks(2, model, run)) < 1e-6


@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "a break inside attention"])
def test_a_compiled_layer_trains_on_the_ring(whole):
    model, inputs = flux(tokens=12, text=4)
    torch.compiler.reset()

    def compiled(own):
        for block in () if whole else own.transformer_blocks:
            block.attn.to_k.register_forward_hook(torch.compiler.disable(lambda *_: None))
        own.compile_repeated_blocks(backend="eager", fullgraph=whole)
        return own

    check(model, inputs, size=2, prepare=compiled)


@pytest.mark.parametrize("way", ["for the model", "for the process"])
def test_the_ring_stands_in_only_for_pytorchs_own_backends(monkeypatch, way):
    dispatch = diffusers.models.attention_dispatch
    registry, (model, inputs) = dispatch._AttentionBackendRegistry, wan()
    expected = model(**inputs).sample
    # This stands for any library's kernel, which would attend within a shard.
    monkeypatch.setitem(registry._backends, dispatch.AttentionBackendName.FLEX, _other_backend)
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)

    def choose(name):
        if way == "for the model":
            model.set_attention_backend(name)
        registry.set_active_backend(
            dispatch.AttentionBackendName("native" if way == "for the model" else name)
        )

    def run(enabled):
        with pytest.raises(RuntimeError, match="attended within its own shard"):
            enabled(**inputs)

    choose("_native_math")
    outs = on_ranks(2, model, lambda own: own(**inputs).sample)
    assert max(error(out, expected) for out in outs) < 1e-6
    choose("flex")
    on_ranks(2, model, run)


def _other_backend(query, **_):
    return query


@pytest.mark.parametrize("patched", ["pytorch", "dispatcher", "backend"])
def test_a_patch_that_the_ring_would_skip_is_refused(monkeypatch, patched):
    dispatch, (model, inputs) = diffusers.models.attention_dispatch, wan()
    expected, backends = model(**inputs).sample, dispatch._AttentionBackendRegistry._backends
    diffusion.enable(model)
    with monkeypatch.context() as patch:
        if patched == "pytorch":
            patch.setattr("torch.nn.functional.scaled_dot_product_attention", _other_backend)
        elif patched == "dispatcher":
            patch.setattr(f"{type(model).__module__}.dispatch_attention_fn", _other_backend)
        else:
            patch.setitem(backends, dispatch.AttentionBackendName.NATIVE, _other_backend)
        for call in (lambda: model(**inputs), lambda: diffusion.enable(wan()[0])):
            with pytest.raises(ValueError, match="would skip that replacement"):
                call()
    assert error(model(**inputs).sample, expected) < 1e-6


def test_a_layer_that_raised_leaves_other_models_off_the_ring():
    model, inputs = wan()
    expected = model(**inputs).sample

    def interrupt(*_):
        raise KeyboardInterrupt

    def run(enabled):
        enabled.blocks[0].attn1.to_k.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            enabled(**inputs)
        return model(**inputs).sample

    assert all(torch.equal(out, expected) for out in on_ranks(2, model, run))


def test_a_model_that_another_process_pickled_attends_on_the_ring(monkeypatch):
    model, inputs = wan()
    expected, pickled = model(**inputs).sample, pickle.dumps(diffusion.enable(model))
    stock = diffusers.models.attention_dispatch.dispatch_attention_fn
    monkeypatch.setattr(f"{type(model).__module__}.dispatch_attention_fn", stock)
    assert error(pickle.loads(pickled)(**inputs).sample, expected) < 1e-6


def test_other_models_are_refused_by_name():
    class Mine(diffusers.WanTransformer3DModel):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    with torch.device("meta"):
        models = {
            "SD3Transformer2DModel has no sharding plan": make("SD3Transformer2DModel"),
            "HeliosTransformer3DModel has a sharding plan that": make("HeliosTransformer3DModel"),
            "Mine has a forward of its own": Mine(num_layers=1),
        }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            diffusion.enable(model)
    for other in (None, torch.nn.Linear(1, 1), torch.nn.ModuleList(models.values())):
        with pytest.raises(TypeError, match=r"Pass one model, such as pipeline\.transformer"):
            diffusion.enable(other)


class OwnProcessor:
    pass


def _lose_a_layer(model, inputs):
    del model.transformer_blocks[1].attn.forward


def _skip(model, blocks, **what):
    diffusers.hooks.apply_layer_skip(model, diffusers.hooks.LayerSkipConfig([1], blocks, **what))
    return model


def test_a_whole_block_may_be_skipped_but_not_its_attention_scores():
    model, inputs = wan()
    outs = on_ranks(2, model, lambda own: _skip(own, "blocks")(**inputs).sample)
    assert (
        max(error(out, _skip(copy.deepcopy(model), "blocks")(**inputs).sample) for out in outs)
        < 1e-6
    )

    model, inputs = qwen()
    only_scores = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}

    def run(enabled):
        with pytest.raises(ValueError, match="has diffusers' AttentionProcessorSkipHook"):
            _skip(enabled, "transformer_blocks", **only_scores)(**inputs)

    on_ranks(2, model, run)


def _change_a_residual(model, inputs):
    first, second = inputs["controlnet_block_samples"]
    inputs["controlnet_block_samples"] = [first, second.flip(1)]


DIFFERENCES = {
    "controlnet_block_samples": _change_a_residual,
    "which tensors the model got": lambda _, inputs: inputs.pop("controlnet_block_samples"),
    "joint_attention_kwargs": lambda _, inputs: inputs.update(
        joint_attention_kwargs={"ip_hidden_states": [noise(2, 4, 6)]}
    ),
    "timestep": lambda _, inputs: inputs.update(timestep=inputs["timestep"] * 1.001),
    "the weights": lambda model, _: model.transformer_blocks[0].attn.to_q.reset_parameters(),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_differ_all_raise(name):
    model, shared = flux_with_controls()

    def on_rank(group):
        own, inputs = diffusion.enable(copy.deepcopy(model), group), dict(shared)
        if group.rank == 1:
            DIFFERENCES[name](own, inputs)
        with pytest.raises(ValueError, match=f"disagree on {name}: rank 1"):
            own(**inputs)

    run_threads(2, on_rank)


def _train_with_dropout():
    import peft

    model, _ = wan()
    config = peft.LoraConfig(r=2, target_modules=["to_q"], lora_dropout=0.1)
    model = diffusion.enable(peft.get_peft_model(model, config).train())
    for _ in range(2):
        inputs = {"hidden_states": noise(2, 4, 1, 2, 26), "encoder_hidden_states": noise(2, 5, 6)}
        model(**inputs, timestep=torch.tensor([10, 500])).sample.sum().backward()
    return torch.rand(()).item()


def test_dropout_on_uneven_shards_leaves_the_ranks_generators_alike(ranks):
    pytest.importorskip("peft")
    assert len(set(ranks.run(2, _train_with_dropout))) == 1


SLIPS = {
    "has a cache enabled": lambda model, _: model.enable_cache(diffusers.FirstBlockCacheConfig()),
    "processor OwnProcessor": lambda model, _: model.set_attn_processor(OwnProcessor()),
    "attended within its own shard": _lose_a_layer,
    r"cannot take joint_attention_kwargs\['attention_mask'\]": lambda _, inputs: inputs.update(
        joint_attention_kwargs={"attention_mask": torch.ones(2, 16, dtype=torch.bool)}
    ),
    "has diffusers' FBCHeadBlockHook": lambda model, _: diffusers.hooks.apply_first_block_cache(
        model, diffusers.FirstBlockCacheConfig()
    ),
    "img_ids has 12 tokens": lambda _, inputs: inputs.update(img_ids=torch.zeros(12, 3)),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_call_that_would_be_wrong_is_refused_on_every_rank(message):
    model, inputs = flux()

    def run(enabled):
        SLIPS[message](enabled, inputs)
        with pytest.raises((ValueError, RuntimeError), match=message):
            enabled(**inputs)

    on_ranks(2, model, run)


def test_a_call_past_the_hooks_is_refused():
    model, inputs = qwen()

    def run(enabled):
        with pytest.raises(RuntimeError, match=r"not model\.forward"):
            enabled.forward(**inputs | {"controlnet_block_samples": None})

    on_ranks(2, model, run)


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "config"), [(wan, {}), (flux, {"axes_dims_rope": (16, 56, 56)})])
def test_a_ring_in_bf16_is_as_exact_as_the_stock_model(build, config):
    model, inputs = build(tokens=701, text=77, attention_head_dim=128, **config)
    model.cuda().bfloat16()

    def run(model):
        dtype = model.proj_out.weight.dtype
        moved = {name: x.cuda() for name, x in inputs.items()}
        moved |= {
            name: x.bfloat16().to(dtype) for name, x in moved.items() if x.is_floating_point()
        }
        (out,), found = train(model, moved)
        return out, torch.cat([x.flatten().double() for x in found.values()])

    ranks = on_ranks(3, model, run)
    found = ranks[0][0], sum(grads for _, grads in ranks) / 3
    exact = run(copy.deepcopy(model).float())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # PyTorch's default gave Flux NaN gradients.
        stock = run(model)
    for ours, theirs, true in zip(found, stock, exact, strict=True):
        assert error(ours, true) <= 1.5 * error(theirs, true) < 0.5
