"""A model reaches the ranks with the values of `from_pretrained` in fp32, and is never whole."""

import hashlib
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file, save_file

from ring_attention.cli import finetune_model
from ring_attention.launch import launch
from tiny_models import make_model

OPTIONS = {"lora_rank": None, "save_memory": False, "mlp_tiles": 1, "compile": None}


def _load(world, path):
    args = SimpleNamespace(name=str(path), **OPTIONS)
    model = finetune_model.build(args.name, finetune_model.read_config(args.name))
    return finetune_model.load(world, model, args)


def _compare_with_stock(path):
    stock = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with launch("cpu") as world:
        model, base, *_ = _load(world, path)
    found = dict(finetune_model.whole_weights(model, only_trained=False))
    torch.testing.assert_close(found, dict(stock.state_dict()), atol=0, rtol=0)
    buffers = dict(model.named_buffers()), dict(stock.named_buffers())
    torch.testing.assert_close(*buffers, atol=0, rtol=0)
    assert len(list(model.parameters())) == len(list(stock.parameters()))  # They are tied alike.

    # This is how stored checkpoints hash their model.
    lines = (f"{k} {hashlib.sha256(x.numpy().tobytes()).hexdigest()}" for k, x in found.items())
    assert base["weights"] == hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "gpt2"])
def test_the_model_is_that_of_from_pretrained_in_fp32(ranks, tmp_path, family):
    """Gemma's scale is a buffer that bf16 would round, and Mixtral's experts are converted."""
    make_model(family).bfloat16().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    exact = [key for key in weights if any(x in key for x in ("norm", "embed", "wte"))]
    weights |= {key: torch.randn(weights[key].shape) for key in exact}
    weights = {key.removeprefix("transformer."): x.clone() for key, x in weights.items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    _compare_with_stock(tmp_path)
    ranks.run(2, _compare_with_stock, tmp_path)


def _most_held_whole(path):
    """The dtypes that this rank loads files in, and the most fp32 numbers that it has unsharded."""
    args = SimpleNamespace(name=str(path), **OPTIONS)
    model = finetune_model.build(args.name, finetune_model.read_config(args.name))
    auto, shard = transformers.AutoModelForCausalLM, finetune_model.fully_shard
    from_pretrained, dtypes, held = auto.from_pretrained, set(), []

    def watch_loading(*arguments, **options):
        loaded = from_pretrained(*arguments, **options)
        dtypes.update(x.dtype for x in loaded.parameters())
        return loaded

    def watch_sharding(part, mesh):
        whole = [x for x in model.parameters() if not isinstance(x, DTensor)]
        held.append(sum(x.untyped_storage().nbytes() // 4 for x in whole))
        shard(part, mesh=mesh)

    with (
        mock.patch.object(auto, "from_pretrained", watch_loading),
        mock.patch.object(finetune_model, "fully_shard", watch_sharding),
        launch("cpu") as world,
    ):
        finetune_model.load(world, model, args)
    return dtypes, max(held)


def test_no_rank_holds_more_than_a_layer_in_fp32(ranks, tmp_path):
    model = make_model(num_hidden_layers=6).bfloat16()
    model.save_pretrained(tmp_path)
    dtypes, held = zip(*ranks.run(2, _most_held_whole, tmp_path), strict=True)
    assert dtypes == ({torch.bfloat16}, set())
    layer = sum(x.numel() for x in model.model.layers[0].parameters())
    assert layer <= max(held) < 1.1 * layer


def _fail_slowly():
    def download():
        time.sleep(0.3)
        raise OSError("No such model")

    with launch("cpu") as world, mock.patch.object(finetune_model, "_REPORT_SECONDS", 0.02):
        watched = mock.Mock(wraps=world, rank=world.rank)
        with pytest.raises(ValueError, match="No such model"):
            finetune_model._on_rank_0(watched, download)
    assert watched.gather.call_count > 1


def test_the_others_hear_from_rank_0_while_it_loads_and_when_it_fails(ranks):
    ranks.run(2, _fail_slowly)


def test_a_quantized_model_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    stored = finetune_model.load_stored(str(tmp_path))
    stored.tensors["lm_head.weight"] = stored.tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    with (
        mock.patch.object(finetune_model, "load_stored", return_value=stored),
        launch("cpu") as world,
        pytest.raises(ValueError, match=r"lm_head\.weight .* quantized"),
    ):
        _load(world, tmp_path)
