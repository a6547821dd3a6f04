"""The fine-tuning example and the model benchmark, at a tiny size."""

import gzip
import json
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file

from gradients import assert_same
from ring_attention import hf
from tiny_models import make_model, make_tokenizer

SCRIPTS = Path(__file__).parents[2] / "scripts"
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
    assert "3 rows of 25 tokens; 2 of 3 steps are done" in outputs[0]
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
    for name in ("save_memory", "shard_batch"):
        monkeypatch.setattr(hf, name, mock.Mock(wraps=getattr(hf, name)))
    _finetune(folder, "out", "--steps=1", "--save-memory", "--mlp-tiles=3", "--peer-memory")
    assert hf.save_memory.call_args.kwargs == {"offload": True, "mlp_tiles": 3}
    assert hf.shard_batch.call_args.kwargs == {"peer_memory": True}


def test_names_what_is_wrong(folder):
    assert "97 tokens" in _finetune(folder, "out", "--seq-len=100", "--steps=1", exit_code=1)
    assert "absent.txt" in _finetune(folder, "out", folder / "absent.txt", exit_code=1)
    _finetune(folder, "out", "--steps=1")
    assert "another --out" in _finetune(folder, "out", "--seq-len=20", exit_code=1)
    (folder / "old").mkdir()
    torch.save(print, folder / "old" / "checkpoint.pt")
    assert "was not loaded" in _finetune(folder, "old", exit_code=1)
    assert "1,024" in _finetune(folder, "out", "--seq-len=1k", exit_code=1)
    assert "path is empty" in _finetune(folder, "out", "", exit_code=1)
    for option in ("--lr=nan", "--lr=inf", "--out="):
        assert "Invalid value" in _finetune(folder, "out", option, exit_code=2)


def test_the_benchmark_compares_contenders():
    sizes = ["--tokens=64", "--layers=2", "--heads=2", "--vocabulary=50"]
    rows = ["--case=causal/sdpa", "--case=causal/ring", "--case=causal/ring+keep"]
    assert _run("bench_model.py", *sizes, *rows).count("its peer") == 2
