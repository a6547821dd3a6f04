"""A run's length, learning rate, context, held-out loss, logs and compiled layers."""

import gc
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("transformers")

import transformers

from ring_attention.cli import finetune_model, main
from ring_attention.cli.loop import Schedule, Trainer
from ring_attention.runtime import passes
from ring_attention.text import Corpus
from tiny_models import make_model, make_tokenizer, tokens, unpacked

STORED = Path(__file__).parents[1] / "released/data"
LENGTHS = [39, 30, 5, 22, 17, 9, 35, 3, 12]  # With their end tokens, they fill five rows of 40.


def _write(path, lengths):
    texts = (" ".join(map(str, tokens(1, n, seed=n)[0].tolist())) for n in lengths)
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))


@pytest.fixture
def folder(tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    make_model().save_pretrained(tmp_path / "model")
    _write(tmp_path / "data.jsonl", LENGTHS)
    return tmp_path


def _invoke(*arguments, exit_code=0):
    """The command's output, and the report of each step."""
    reports, advance = [], Trainer._advance

    def watched(self, lr):
        reports.append(advance(self, lr))
        return reports[-1]

    with mock.patch.object(Trainer, "_advance", watched):
        command = ["finetune", "--device=cpu", *map(str, arguments)]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output, reports


def _run(folder, *more, exit_code=0):
    options = "--seq-len=40", "--lr=0.01", "--out", folder / "out"
    return _invoke(folder / "model", folder / "data.jsonl", *options, *more, exit_code=exit_code)


def _losses(folder, *more):
    return [report.loss for report in _run(folder, *more)[1]]


def _stock_losses(model, folder, steps, batch_size):
    """One process with stock attention, and a row for each document."""
    rows, losses = Corpus(make_tokenizer(), [folder / "data.jsonl"], 40), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for step in range(1, steps + 1):
        loss = model(**unpacked(rows.batches(step, batch_size)[0])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_by_default_every_row_is_learnt_once_at_a_falling_rate(folder):
    output, reports = _run(folder)
    assert "9 documents, 181 tokens, 172 labels" in output
    assert "5 rows of 40 tokens; 0 of 5 steps" in output
    expected = [0.01, 0.01, 0.00853553, 0.005, 0.00146447]
    assert [report.lr for report in reports] == pytest.approx(expected, rel=1e-5)


def test_steps_stop_a_run_of_epochs_and_leave_its_rates(folder):
    options = "--epochs=2", "--batch-size=2", "--decay=linear", "--warmup=2"
    output, first = _run(folder, *options, "--steps=2")
    assert "before it has seen every row, which takes 3" in output
    rates = [report.lr for report in first + _run(folder, *options)[1]]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])


def test_a_schedule_is_that_of_transformers_after_its_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (stock,) = transformers.get_cosine_schedule_with_warmup(optimizer, 5, 30).lr_lambdas
    found = [Schedule(1, 5, "cosine", 30).at(step) for step in range(6, 31)]
    assert found == pytest.approx([stock(done) for done in range(5, 30)])


@pytest.mark.parametrize("ring_size", [1, 2])
def test_accumulation_follows_one_stock_process(ranks, folder, ring_size):
    """In the step that an epoch leaves short, some passes have only padding."""
    options = "--batch-size=4", "--accumulate=2", "--steps=3", "--warmup=1"
    found = ranks.run(2, _losses, folder, *options, f"--ring-size={ring_size}")[0]
    assert found == pytest.approx(_stock_losses(make_model(), folder, 3, 4), abs=1e-4)


def _stock_loss_with_routers(model, folder):
    """Each document has a row, and transformers masks the padding."""
    rows = Corpus(make_tokenizer(), [folder / "data.jsonl"], 40)
    ids = unpacked(rows[0])["input_ids"][: rows.documents_in(0)]
    return model(ids, attention_mask=ids > 0, labels=ids.masked_fill(ids == 0, -100)).loss.item()


@pytest.mark.filterwarnings("error:position_ids start again")
@pytest.mark.parametrize("more", [["--batch-size=2"], ["--ring-size=1"], ["--accumulate=2"]])
def test_padding_has_no_part_in_a_router_loss(ranks, folder, more):
    """The data fills half of one row, and the step has two."""
    model = make_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model.save_pretrained(folder / "model")
    _write(folder / "data.jsonl", [11, 7])
    found = ranks.run(2, _losses, folder, *more)[0]
    assert found == pytest.approx([_stock_loss_with_routers(model, folder)], abs=1e-4)


def test_a_model_tuned_past_its_limit_with_yarn_follows_one_stock_process(ranks, folder):
    make_model(max_position_embeddings=10).save_pretrained(folder / "model")
    tokenizer = make_tokenizer()
    tokenizer.model_max_length = 10
    tokenizer.save_pretrained(folder / "model")
    assert "limit is 10 tokens" in _run(folder, exit_code=1)[0]
    options = "--batch-size=2", "--warmup=1", "--rope=yarn"
    found = ranks.run(2, _losses, folder, *options, "--steps=2")[0]
    for other in ([], ["--rope=keep"], ["--rope=1e6"]):
        assert "began with '--rope yarn'" in _run(folder, *options[:2], *other, exit_code=1)[0]
    found += _losses(folder, *options, "--steps=4")

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10}
    stock = make_model(max_position_embeddings=40, rope_parameters=yarn)
    assert found == pytest.approx(_stock_losses(stock, folder, 4, 2), abs=1e-4)
    assert abs(found[0] - _stock_losses(make_model(), folder, 1, 2)[0]) > 1e-3
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
    assert tuned.config.max_position_embeddings == 40
    assert transformers.AutoTokenizer.from_pretrained(folder / "out").model_max_length == 40
    ids = tokens(1, 40)
    torch.testing.assert_close(tuned(ids).logits, stock(ids).logits, atol=2e-3, rtol=0)


def _held_out_losses(folder, *more):
    output, _ = _run(folder, "--held-out", folder / "held.jsonl", *more)
    return {int(step): float(x) for step, x in re.findall(r"after step (\d+): ([\d.]+)", output)}


def _stock_held_out_loss(model, folder):
    rows = Corpus(make_tokenizer(), [folder / "held.jsonl"], 200)
    return model.eval()(**unpacked(rows.batch([0]))).loss.item()


def test_adapters_load_with_the_rope_that_they_were_trained_with(folder):
    peft = pytest.importorskip("peft")
    _write(folder / "held.jsonl", [38, 31])
    make_model(max_position_embeddings=10).save_pretrained(folder / "model")
    shown = _held_out_losses(folder, "--lora-rank=2", "--rope=50", "--steps=2", "--warmup=1")
    shutil.rmtree(folder / "model")
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        tuned = loader.from_pretrained(folder / "out")
        assert tuned.config.rope_parameters["rope_theta"] == 50
        assert _stock_held_out_loss(tuned, folder) == pytest.approx(shown[2], abs=1.5e-4)
    assert abs(shown[2] - shown[0]) > 1e-3


def test_no_document_goes_past_a_table_of_positions(folder):
    make_model("gpt2", max_position_embeddings=32).save_pretrained(folder / "model")
    assert "learnt only 32 positions" in _run(folder, "--rope=keep", exit_code=1)[0]
    _write(folder / "data.jsonl", [31, 3, 30])
    assert len(_losses(folder, "--rope=keep", "--seq-len=200")) == 1


@pytest.mark.parametrize("ring_size", [1, 2])
def test_held_out_loss_is_the_stock_models_and_changes_no_step(ranks, folder, ring_size):
    _write(folder / "held.jsonl", [38, 4, 31, 27])
    make_model("phi3", resid_pdrop=0.3).save_pretrained(folder / "model")
    options = "--steps=3", "--warmup=1", "--save-every=1", f"--ring-size={ring_size}"
    shown = ranks.run(2, _held_out_losses, folder, *options, "--eval-every=2")[0]
    before, after = (
        _stock_held_out_loss(transformers.Phi3ForCausalLM.from_pretrained(folder / name), folder)
        for name in ("model", "out")
    )
    assert shown == pytest.approx({0: before, 2: shown[2], 3: after}, abs=1.5e-4)
    ranks.run(2, _run, folder, *options, "--out", folder / "plain")
    weights = [(folder / name / "model.safetensors").read_bytes() for name in ("out", "plain")]
    assert weights[0] == weights[1]


def test_held_out_data_that_is_also_learnt_is_refused(folder):
    for path in (folder, folder / "model/../data.jsonl"):
        assert "overlaps" in _run(folder, "--held-out", path, exit_code=1)[0]


def test_held_out_documents_are_known_by_their_content(folder):
    options = "--held-out", folder / "held.jsonl", "--show-rows=1"
    _write(folder / "held.jsonl", [30, 5, 5])
    assert "Every held-out document" in _run(folder, *options, exit_code=1)[0]
    _write(folder / "held.jsonl", [30, 5, 6])
    with (folder / "held.jsonl").open("a") as file:
        file.write('\n{"text": "2 2 2"}')  # It is as long as one that is learnt.
    assert "2 of the held-out documents" in _run(folder, *options)[0]


@pytest.mark.parametrize("option", ["--out", "--tensorboard"])
def test_what_a_run_writes_is_never_taken_for_data(folder, option):
    if option == "--tensorboard":
        pytest.importorskip("tensorboard")
    (data := folder / "data").mkdir()
    _write(data / "more.jsonl", [7])
    for inside in (data, data / "runs/first"):
        assert "taken for data" in _run(folder, data, option, inside, exit_code=1)[0]
    for steps in (1, 2):
        assert len(_losses(folder, data, option, data / ".hidden", f"--steps={steps}")) == 1


def test_changed_settings_are_named_before_the_data_is_read(folder):
    _run(folder, "--steps=1", "--batch-size=2")
    (folder / "data.jsonl").unlink()
    output, _ = _run(folder, "--seq-len=50", "--lora-rank=2", exit_code=1)
    assert "began with '--seq-len 40' and '--batch-size 2' and no --lora-rank." in output


@pytest.mark.parametrize("family", ["gemma2", "qwen2"])
def test_a_model_without_its_tokenizer_is_refused(folder, family):
    """Gemma's would read every text as `<unk>`, and Qwen's as nothing."""
    shutil.rmtree(folder / "model")
    make_model(family).save_pretrained(folder / "model")
    assert "tokenizer" in _run(folder, exit_code=1)[0].partition("Error:")[2].replace(
        str(folder), ""
    )


def test_a_token_that_the_model_lacks_stops_the_run_before_its_first_step(folder):
    make_model(vocab_size=49).save_pretrained(folder / "model")
    output, reports = _run(folder, exit_code=1)
    assert "the token '49'" in output
    assert not reports


def test_settings_for_generating_are_exported_though_transformers_would_not_save_them(folder):
    settings = {"temperature": 0.9, "top_p": 0.6, "eos_token_id": [1, 7]}
    (folder / "model/generation_config.json").write_text(json.dumps(settings))
    _run(folder, "--steps=1")
    exported = json.loads((folder / "out/generation_config.json").read_text())
    assert exported.items() >= settings.items()


def _norms(folder, *more):
    return [report.norm for report in _run(folder, "--steps=2", "--batch-size=2", *more)[1]]


def test_the_reported_norm_is_that_of_the_whole_gradient(ranks, folder):
    expected = _norms(folder, "--out", folder / "alone")
    assert ranks.run(2, _norms, folder, "--ring-size=1") == [pytest.approx(expected, rel=1e-4)] * 2


def test_the_seed_decides_a_run_and_may_not_change(folder):
    first, again, other = (
        _losses(folder, "--steps=3", f"--seed={seed}", "--out", folder / name)
        for seed, name in ((1, "out"), (1, "again"), (2, "other"))
    )
    assert first == again != other
    assert "began with '--seed 1'" in _run(folder, "--steps=4", exit_code=1)[0]


def test_tensorboard_reads_the_logs_of_a_resumed_run(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _write(folder / "held.jsonl", [7])
    options = "--tensorboard", folder / "logs", "--held-out", folder / "held.jsonl"
    reports = _run(folder, *options, "--steps=2")[1] + _run(folder, *options, "--steps=3")[1]
    logs = events.EventAccumulator(str(folder / "logs")).Reload()
    for tag, field in (("loss", "loss"), ("learning_rate", "lr"), ("gradient_norm", "norm")):
        found = {event.step: event.value for event in logs.Scalars(f"train/{tag}")}
        assert found == pytest.approx({x.step: getattr(x, field) for x in reports})
    assert {event.step for event in logs.Scalars("held_out/loss")} == {0, 2, 3}


def test_rows_are_shown_with_their_labels_and_nothing_is_trained(folder):
    (folder / "data.jsonl").write_text('{"prompt": "2 3 ", "completion": "4"}\n{"text": "5 6"}')
    output, reports = _run(folder, "--show-rows=3")
    assert not reports
    assert output.splitlines()[1:] == [
        "Row 1 of 1",
        "  Document 1",
        "    context '2 3'",
        "    LEARNT  '4 <end>'",
        "  Document 2",
        "    context '5'",
        "    LEARNT  '6 <end>'",
        "  33 tokens of padding",
    ]


def _compiled_run(folder, *options):
    """The losses, and how many graphs were made and how often attention ran forward."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with (
        mock.patch(
            "torch.compile", lambda f, _stock=torch.compile, **o: _stock(f, backend=backend, **o)
        ),
        mock.patch.object(passes, "forward", wraps=passes.forward) as forward,
    ):
        return _losses(folder, *options), len(graphs), forward.call_count


@pytest.mark.parametrize("more", [[], ["--save-memory", "--lora-rank=2"]])
def test_compiled_layers_share_one_graph_over_all_steps(ranks, folder, more):
    """Each step has other documents, in rows that two ranks cannot halve in equal chunks."""
    if more:
        pytest.importorskip("peft")
    _write(folder / "data.jsonl", [148, 100, 40, 77, 9, 61, 120, 13, 5])
    options = "--seq-len=150", "--steps=4", "--warmup=1", *more
    expected = _compiled_run(folder, *options, "--out", folder / "eager")
    for losses, graphs, attentions in ranks.run(2, _compiled_run, folder, *options, "--compile"):
        assert losses == pytest.approx(expected[0], abs=1e-4)
        assert (graphs, attentions) == (1, 2 * 5)  # Two layers, in four steps and a save's trial.
    assert expected[1:] == (0, 2 * 5)


def test_layers_that_pass_keys_on_are_not_compiled():
    sizes = {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8}
    model = make_model("gemma4_text", layer_types=["full_attention"] * 2, **sizes)
    assert not finetune_model.compiled_layers(model, torch.device("cuda"), mlp_tiles=1)


def test_a_compiler_that_fails_names_the_option(folder):
    def backend(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        output, _ = _run(folder, "--compile", exit_code=1)
    gc.collect()  # In PyTorch 2.11, a checkpoint that raised keeps its hooks until it is collected.
    assert re.search("Pass --no-compile.*C compiler", output, re.DOTALL)


def _run_as_on_a_gpu(folder, broken_rank):
    """Whether the output names the cause, and whether layers were compiled."""

    def backend(graph, inputs):
        if torch.distributed.get_rank() == broken_rank:
            raise RuntimeError("Failed to find C compiler")
        return graph

    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend=backend),
        mock.patch.object(finetune_model, "compiled_layers", lambda model, *_: model.model.layers),
        mock.patch.object(finetune_model, "compile_layers") as compile_layers,
    ):
        output, _ = _run(folder, "--steps=1")
    return "C compiler" in output, compile_layers.called


def test_by_default_layers_are_compiled_only_if_every_rank_can(ranks, folder):
    assert ranks.run(2, _run_as_on_a_gpu, folder, None) == [(False, True)] * 2
    assert ranks.run(2, _run_as_on_a_gpu, folder, 1) == [(True, False), (False, False)]


def test_what_surely_cannot_fit_is_refused_before_the_data_is_read(folder):
    (folder / "data.jsonl").unlink()
    output, _ = _run(folder, "--seq-len=1000000M", "--rope=keep", exit_code=1)
    assert "This run needs at least" in output


def test_on_too_small_a_machine_a_run_can_export_but_not_go_on(folder):
    _run(folder, "--steps=1")
    tiny = mock.Mock(return_value=mock.Mock(total=1))
    with mock.patch.multiple("psutil", virtual_memory=tiny, swap_memory=tiny):
        assert "Saved the model" in _run(folder, "--steps=1")[0]
        assert "This run needs at least" in _run(folder, "--steps=2", exit_code=1)[0]


@pytest.mark.parametrize("has_record", [True, False])
def test_a_model_that_was_put_beside_a_checkpoint_is_kept(folder, has_record):
    out = folder / "out"
    for steps in (1, 2):
        _run(folder, f"--steps={steps}")
    assert not list(out.glob("earlier-*"))  # Its own export is replaced.
    (out / "model.safetensors").unlink()
    make_model("mistral").save_pretrained(out, max_shard_size=20_000)
    if not has_record:
        (out / "export.json").unlink()
    before = {
        x.name: x.read_bytes() for x in out.glob("*.*") if x.stem not in ("checkpoint", "export")
    }
    assert "earlier-model-1" in _run(folder, "--steps=3")[0]
    assert {x.name: x.read_bytes() for x in (out / "earlier-model-1").iterdir()} == before
    assert not list(out.glob("model-*"))
    assert transformers.AutoModelForCausalLM.from_pretrained(out).config.model_type == "llama"


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_run_of_format_2_keeps_its_rows_in_format_3(tmp_path, monkeypatch, name):
    """Its rows are also past the model's limit here, which its release allowed."""
    if name == "lora":
        pytest.importorskip("peft")
    for stored in ("format-1", "format-2"):
        shutil.copytree(STORED / stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    config, index = Path("model/config.json"), Path(name, "checkpoint.json")
    config.write_text(config.read_text().replace("2048", "16"))
    data = ["text.txt"] if name == "full" else ["records.jsonl", "--lora-rank=2"]
    options = "model", *data, "--seq-len=25", "--batch-size=2", "--lr=0.05", "--warmup=2"
    output, reports = _invoke(*options, "--out", name, "--steps=4")
    assert "keeps the rows of version 0.1.0" in output
    saved = json.loads(index.read_text())
    assert (saved["version"], saved["run"]["packing"]) == (3, 1)
    reports += _invoke(*options, "--out", name, "--steps=6", "--rope=keep", "--accumulate=2")[1]
    expected = json.loads(Path("losses.json").read_text())[name]
    assert [report.loss for report in reports] == pytest.approx(expected, abs=1.5e-4)

    for change in ({"version": 4}, {"run": saved["run"] | {"packing": 3}}):
        index.write_text(json.dumps(saved | change))
        assert "release that saved it" in _invoke(*options, "--out", name, exit_code=1)[0]
