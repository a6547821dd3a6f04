"""The fine-tuning example and the model benchmark, at a tiny size."""

import gzip
import json
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file, save_file

from gradients import assert_same
from ring_attention import hf
from tiny_models import make_model, make_tokenizer

SCRIPTS = Path(__file__).parents[2] / "scripts"
RECORDS = "checkpoint.json", "export.json"
ROLES = "user", "assistant"
TEMPLATE = (
    "{% for m in messages %}{{ 48 if m.role == 'user' else 49 }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}49 {% endif %}"
)


def _run(script, *arguments, exit_code=0):
    main = runpy.run_path(str(SCRIPTS / script))["main"]
    result = CliRunner().invoke(
        main, ["--device=cpu", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result.output


def _finetune(folder, out, *more, exit_code=0):
    options = ["--seq-len=25", "--batch-size=2", "--lr=0.01", "--warmup=2", "--out", folder / out]
    options.append("--too-long=split")
    paths = folder / "model", folder / "my texts"
    return _run("finetune.py", *paths, *options, *more, exit_code=exit_code)


def _losses(*arguments):
    with mock.patch("tqdm.tqdm.set_postfix") as shown:
        _finetune(*arguments)
    return [float(call.kwargs["loss"]) for call in shown.call_args_list]


def _weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def folder(tmp_path):
    """A model that knows the numbers below its vocabulary's size, and three texts of them."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    make_model(tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    (tmp_path / "my texts").mkdir()
    for end, encoding in ((19, "utf-8-sig"), (31, "utf-16"), (50, "utf-8")):
        text = "\r\n".join(map(str, range(2, end)))
        (tmp_path / "my texts" / f"up to {end}.txt").write_bytes(text.encode(encoding))
    return tmp_path


def test_resuming_on_other_rings_follows_one_uninterrupted_process(ranks, folder):
    _finetune(folder, "straight", "--steps=4")
    ranks.run(2, _finetune, folder, "resumed", "--steps=2")
    outputs = ranks.run(4, _finetune, folder, "resumed", "--steps=3", "--ring-size=2")
    assert "4 rows of 25 tokens; 2 of 3 steps are done" in outputs[0]
    _finetune(folder, "resumed", "--steps=4")

    start = _weights(folder / "model")
    found, expected = (
        {name: x - start[name] for name, x in _weights(folder / out).items()}
        for out in ("resumed", "straight")
    )
    assert_same(found, expected, limit=1e-3)  # Adam magnifies the rounding of small gradients.


def _files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("rate", ["1e30", "1e12"])
def test_a_step_that_spoils_the_weights_is_not_saved(folder, rate):
    _finetune(folder, "out", "--steps=1")
    before = _files(folder / "out")
    assert "not finite" in _finetune(folder, "out", "--steps=2", f"--lr={rate}", exit_code=1)
    assert _files(folder / "out") == before


@pytest.mark.parametrize("lora", [[], ["--lora-rank=2"]])
@pytest.mark.parametrize("out", ["model", "link", "other"])
def test_no_model_is_overwritten(folder, out, lora):
    (folder / "link").symlink_to(folder / "model")
    make_model().save_pretrained(folder / "other")
    before = _files(folder)
    assert "would be overwritten" in _finetune(folder, out, "--steps=1", *lora, exit_code=1)
    assert _files(folder) == before


def test_a_tuned_model_is_not_tuned_into_its_own_folder(folder):
    _finetune(folder, "out", "--steps=1")
    again = folder / "out", folder / "my texts", "--seq-len=25", "--out", folder / "out"
    assert "own folder" in _run("finetune.py", *again, exit_code=1)


def _exported(folder):
    return {p.name: p.read_bytes() for p in folder.glob("*.*") if p.name not in RECORDS}


@pytest.mark.parametrize(
    "writer", ["modeling_utils.safe_save_file", "PreTrainedTokenizerFast.save_pretrained"]
)
def test_a_full_disk_leaves_the_earlier_export(folder, writer):
    def fill_the_disk(_, path, **options):
        path = Path(path)
        (path / "tokenizer.json" if path.is_dir() else path).write_bytes(b"cut short")
        raise Exception("No space left on device (os error 28)")

    _finetune(folder, "straight", "--steps=2")
    _finetune(folder, "out", "--steps=1")
    before = _exported(folder / "out")
    with mock.patch(f"transformers.{writer}", fill_the_disk):
        assert "No space left" in _finetune(folder, "out", "--steps=2", exit_code=1)
    assert _exported(folder / "out") == before

    (folder / "out/export.partial").mkdir()  # A killed export leaves this.
    for stale in ("export.partial/x.json", "model.safetensors.index.json"):
        (folder / "out" / stale).write_text("{}")
    _finetune(folder, "out", "--steps=2")
    assert _exported(folder / "out") == _exported(folder / "straight") != before


def _replace_weights(model, weights):
    save_file(weights, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")


def test_no_untrained_weight_is_exported_under_an_older_name(folder):
    make_model("gpt2").save_pretrained(folder / "model")
    weights = load_file(folder / "model/model.safetensors")
    short = {key.removeprefix("transformer."): x for key, x in weights.items()}  # As on the Hub.
    _replace_weights(folder / "model", short)
    _finetune(folder, "out", "--steps=1")
    assert len(load_file(folder / "out/model.safetensors")) == len(weights)


def _qwen_with_a_tower():
    text = make_model().config.to_diff_dict()
    text = {key: x for key, x in text.items() if key not in ("model_type", "rope_parameters")}
    text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text["layer_types"] = ["linear_attention", "full_attention"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize("has_tower", [False, True])
def test_the_export_has_the_dtype_and_the_parts_of_the_model(ranks, folder, has_tower):
    base, out = folder / "model", folder / "out"
    model = _qwen_with_a_tower() if has_tower else make_model(tie_word_embeddings=True)
    model.bfloat16().save_pretrained(base)
    before = load_file(base / "model.safetensors")
    if has_tower:
        before["mtp.fc.weight"] = torch.randn(4, 4).bfloat16()
        before |= {key: x.float() for key, x in before.items() if key.endswith("A_log")}
        _replace_weights(base, before)
        (base / "preprocessor_config.json").write_text('{"patch_size": 2}')
    ranks.run(2, _finetune, folder, "out", "--steps=2")

    after = load_file(out / "model.safetensors")
    assert {k: x.dtype for k, x in after.items()} == {k: x.dtype for k, x in before.items()}
    assert _exported(out).keys() == _exported(base).keys()
    assert _exported(out)["config.json"] == _exported(base)["config.json"]
    untrained = [key for key in before if "visual" in key or "mtp" in key]
    assert bool(untrained) == has_tower
    assert all(after[key].equal(before[key]) for key in untrained)
    found = _weights(out)
    trained = {key: torch.empty_like(x, dtype=torch.float32) for key, x in found.items()}
    dcp.load({"model": trained}, checkpoint_id=out / "shards-2", no_dist=True)
    assert all(x.equal(trained[key].to(x.dtype)) for key, x in found.items())


@pytest.mark.parametrize("lora", [[], ["--lora-rank=2"]])
def test_a_run_resumes_on_the_same_model_alone_whatever_its_name(folder, lora):
    if lora:
        pytest.importorskip("peft")
    _finetune(folder, "out", "--steps=1", *lora)
    moved, before = shutil.copytree(folder / "model", folder / "moved"), _files(folder / "out")

    def resume(name, exit_code=0):
        options = "--seq-len=25", "--batch-size=2", "--steps=2", "--out", folder / "out", *lora
        return _run(
            "finetune.py",
            name,
            folder / "my texts",
            "--too-long=split",
            *options,
            exit_code=exit_code,
        )

    model = make_model(tie_word_embeddings=True)
    model.model.norm.weight.data[-1] += 1e-3
    model.save_pretrained(folder / "model")
    assert "has other weights" in resume(folder / "model", exit_code=1)
    rope = {"rope_type": "default", "rope_theta": 5e5}
    make_model(tie_word_embeddings=True, rope_parameters=rope).save_pretrained(folder / "model")
    assert "rope_theta was 10000.0 and is 500000.0" in resume(folder / "model", exit_code=1)
    assert _files(folder / "out") == before
    assert "1 of 2 steps are done" in resume(f"{moved}/")


@pytest.mark.parametrize("size", [1, 2])
def test_a_resumed_run_with_dropout_equals_an_unbroken_one(ranks, folder, size):
    def run(*arguments):
        ranks.run(size, _finetune, folder, *arguments)

    dropout = {"attention_dropout": 0.3, "resid_pdrop": 0.3}
    make_model("phi3", **dropout).save_pretrained(folder / "model")
    run("straight", "--steps=3")
    run("resumed", "--steps=2", "--save-every=1")
    run("resumed", "--steps=3")
    assert _exported(folder / "resumed") == _exported(folder / "straight")


def test_chats_give_the_loss_of_the_stock_model_on_the_answers(folder):
    chats = [["2 3 4", "5 6", "7", "8 9 10"], ["11 12", "13"]]
    records = [
        {"messages": [{"role": ROLES[i % 2], "content": text} for i, text in enumerate(chat)]}
        for chat in chats
    ]
    (folder / "chats.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, records)).encode())
    )
    paths = folder / "model", folder / "chats.jsonl.gz"
    output = _run("finetune.py", *paths, "--seq-len=32", "--steps=1", "--out", folder / "out")

    model, losses = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), []
    for ids, answers in (
        ([48, 2, 3, 4, 1, 49, 5, 6, 1, 48, 7, 1, 49, 8, 9, 10, 1], [6, 7, 8, 13, 14, 15, 16]),
        ([48, 11, 12, 1, 49, 13, 1], [5, 6]),
    ):
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        losses += [-log_probs[place - 1, ids[place]].item() for place in answers]
    shown = float(re.search(r"loss=([\d.]+)", output)[1])
    assert shown == pytest.approx(sum(losses) / len(losses), abs=1.5e-4)


def test_lora_resumes_on_a_ring_and_saves_only_adapters(ranks, folder):
    pytest.importorskip("peft")
    _finetune(folder, "straight", "--steps=3", "--lora-rank=2")
    saving = "--lora-rank=2", "--save-memory", "--mlp-tiles=2"
    ranks.run(2, _finetune, folder, "resumed", "--steps=1", *saving)
    ranks.run(2, _finetune, folder, "resumed", "--steps=3", *saving)

    found, expected = (
        load_file(folder / out / "adapter_model.safetensors") for out in ("resumed", "straight")
    )
    assert_same(found, expected, limit=1e-3)
    assert all("lora_" in name and x.any() for name, x in found.items())
    loaded = _weights(folder / "resumed")
    assert all(
        x.equal(
            loaded[name.removeprefix("base_model.model.").replace(".weight", ".default.weight")]
        )
        for name, x in found.items()
    )
    stored = dcp.FileSystemReader(folder / "resumed/shards-3").read_metadata().state_dict_metadata
    assert all("lora_" in name for name in stored if name.startswith("model."))
    assert "another --out" in _finetune(folder, "resumed", "--steps=4", exit_code=1)
    again = folder / "resumed", folder / "my texts", "--seq-len=25", "--lora-rank=2"
    assert "holds adapters" in _run("finetune.py", *again, "--out", folder / "new", exit_code=1)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--lora-rank=2", "--save-memory", "--peer-memory"]])
def test_resuming_on_gpus_gives_the_losses_of_the_cpu(nccl_ranks, folder, options):
    if options:
        pytest.importorskip("peft")
    expected = _losses(folder, "cpu", "--steps=4", *options[:1])
    on_gpu = folder, "gpu", "--device=cuda", *options
    found = nccl_ranks.run(2, _losses, *on_gpu, "--steps=2")[0]
    found += nccl_ranks.run(2, _losses, *on_gpu, "--steps=3")[0] + _losses(*on_gpu, "--steps=4")
    assert found == pytest.approx(expected, abs=0.05)  # The GPU computes in bf16.


def test_memory_flags_reach_the_library(folder, monkeypatch):
    for name in ("save_memory", "shard_batches"):
        monkeypatch.setattr(hf, name, mock.Mock(wraps=getattr(hf, name)))
    _finetune(folder, "out", "--steps=1", "--save-memory", "--mlp-tiles=3", "--peer-memory")
    assert hf.save_memory.call_args.kwargs == {"offload": True, "mlp_tiles": 3}
    assert hf.shard_batches.call_args.kwargs == {"peer_memory": True}


def test_names_what_is_wrong(folder):
    assert "31.txt' has a document of 30" in _finetune(
        folder, "out", "--too-long=stop", exit_code=1
    )
    assert "absent.txt" in _finetune(folder, "out", folder / "absent.txt", exit_code=1)
    _finetune(folder, "out", "--steps=1")
    assert "another --out" in _finetune(folder, "out", "--seq-len=20", exit_code=1)
    (folder / "old").mkdir()
    torch.save(print, folder / "old" / "checkpoint.pt")
    assert "was not loaded" in _finetune(folder, "old", exit_code=1)
    assert "'--seq-len 25'" in _finetune(folder, "out", "--seq-len=1k", exit_code=1)
    assert "multiple of 3" in _finetune(folder, "out", "--accumulate=3", exit_code=1)
    assert "path is empty" in _finetune(folder, "out", "", exit_code=1)
    for option in ("--lr=nan", "--lr=inf", "--out=", "--rope=nan", "--rope=ntk"):
        assert "Invalid value" in _finetune(folder, "out", option, exit_code=2)


def test_the_benchmark_compares_contenders():
    sizes = ["--tokens=64", "--layers=2", "--heads=2", "--vocabulary=50"]
    rows = ["--case=causal/sdpa", "--case=causal/ring", "--case=causal/ring+keep"]
    assert _run("bench_model.py", *sizes, *rows).count("its peer") == 2
