"""`ring-attention train`: the same losses on any ranks, resuming, and bad input."""

import contextlib
import io
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from command import TINY, losses, train
from ring_attention import Ring, checkpoint
from ring_attention.cli import main
from ring_attention.cli.loop import Trainer

PRINTED = 1.5e-4  # Equal losses may round to neighbours in the last printed digit.


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "times tables.txt"
    lines = (f"{a} times {b} is {a * b}.\n" for a in range(30) for b in range(30))
    path.write_text("".join(lines), encoding="utf-16")
    return path


@pytest.fixture(scope="module")
def alone(text):
    found = losses(*train(text))
    assert len(found) == 8
    assert found[-1] < found[0] - 0.3
    return found


def test_the_seed_changes_the_losses(text, alone):
    assert losses(*train(text, "--seed", 1)) != pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize(
    ("size", "options", "rings"),
    [
        (2, [], "1 ring(s) of 2"),
        (4, ["--layout", "striped"], "1 ring(s) of 4"),
        (4, ["--ring-size", 2, "--layout", "contiguous"], "2 ring(s) of 2"),
    ],
)
def test_losses_do_not_depend_on_the_ranks(ranks, text, alone, size, options, rings):
    first, *others = ranks.run(size, train, text, *options)
    assert losses(*first) == pytest.approx(alone, abs=PRINTED)
    assert rings in first[1]
    assert others == [(0, "")] * (size - 1)


def test_resuming_with_other_ring_sizes(ranks, text, alone, tmp_path):
    saving = text, "--checkpoint", tmp_path / "run.pt"
    found = losses(*train(*saving, "--steps", 2))
    found += losses(*ranks.run(4, train, *saving, "--steps", 4)[0])
    found += losses(*ranks.run(4, train, *saving, "--steps", 6, "--ring-size", 2)[0])
    found += losses(*train(*saving))
    assert found == pytest.approx(alone, abs=PRINTED)
    assert "already at step 8" in train(*saving)[1]


def _batches(text):
    with mock.patch.object(Trainer, "train", autospec=True, return_value=[]) as started:
        train(text, "--batch-size", 4, "--ring-size", 2)
    trainer = started.call_args.args[0]
    assert trainer.batch(2).tolist() != trainer.batch(1).tolist()
    return trainer.batch(1).tolist()


def test_batches_are_equal_within_a_ring_and_differ_between_rings(ranks, text):
    a, b, c, d = ranks.run(4, _batches, text)
    assert a == b != c == d


def _train_with_one_rank_astray(arguments, astray):
    return train(*(astray if dist.get_rank() == 3 else arguments))


def test_one_rank_astray_stops_them_all(ranks, text, tmp_path):
    saved = tmp_path / "run.pt"
    losses(*train(text, "--steps", 1, "--checkpoint", saved))
    for arguments, astray, cause in (
        ([text], [text, "--seed", 1], "seed: rank 0 has 0 and rank 3 has 1"),
        ([text], [__file__], "disagree on text"),
        ([text], [tmp_path / "absent"], "No such file"),
        ([text, "--checkpoint", saved], [text, "--checkpoint", tmp_path / "b"], "checkpoint_step"),
        ([text, "--ring-size", 1], [text, "--ring-size", 1], "4 rings without a sequence"),
    ):
        for code, output in ranks.run(4, _train_with_one_rank_astray, arguments, astray):
            assert code == 1
            assert cause in output


def test_an_interrupted_run_resumes_from_its_last_save(text, alone, tmp_path, monkeypatch):
    def advance(self, lr, original=Trainer._advance):
        if self.step == 5:
            raise KeyboardInterrupt
        return original(self, lr)

    saving = text, "--checkpoint", tmp_path / "run.pt", "--save-every", 2
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_advance", advance)
        assert train(*saving)[0] == 1
    assert losses(*train(*saving)) == alone[4:]


def test_a_checkpoint_of_another_run_is_refused_and_kept(text, tmp_path):
    path = tmp_path / "run.pt"
    losses(*train(text, "--checkpoint", path, "--steps", 1))
    before = path.read_bytes()
    for arguments, cause in (([text, "--dim", 16], "Pass --dim 32"), ([__file__], "other text")):
        code, output = train(*arguments, "--checkpoint", path)
        assert code == 1
        assert cause in output
    assert path.read_bytes() == before


def test_a_diverged_model_is_not_saved(text, tmp_path):
    path = tmp_path / "run.pt"
    losses(*train(text, "--checkpoint", path, "--steps", 1))
    state = checkpoint.load(path)
    state["model"]["norm.weight"].fill_(torch.inf)
    checkpoint.save(path, state)
    assert "not finite at step 2" in train(text, "--checkpoint", path, "--save-every", 1)[1]
    assert checkpoint.load(path)["step"] == 1


def test_a_step_that_spoils_the_weights_is_not_saved(text, tmp_path):
    path = tmp_path / "run.pt"
    losses(*train(text, "--checkpoint", path, "--steps", 1))
    state = checkpoint.load(path)
    state["optimizer"]["state"][0]["exp_avg"].fill_(torch.inf)
    checkpoint.save(path, state)
    assert "not finite after step 2" in train(text, "--checkpoint", path, "--steps", 2)[1]
    assert checkpoint.load(path)["step"] == 1


def test_bad_input_names_the_cause_before_any_step(text):
    for options, cause in (
        (["--seq-len", 100_000], "too short"),
        (["--ring-size", 2], "ring size of 2 does not divide"),
        (["--heads", 3], "multiple of the 3 heads"),
        (["--save-every", 2], "Add --checkpoint"),
        (["--checkpoint", text], "cannot be read as a checkpoint"),
        (["--checkpoint", text / "run.pt"], "cannot be written"),
        ([""], "path is empty"),
        (["--checkpoint", ""], "path is empty"),
        (["--seq-len", "64k"], "for --seq-len 65536"),
        (["--seq-len", "lots"], "no number of tokens"),
        (["--learning-rate", "nan"], "not a number"),
        (["--dim", 1_000_000], "Lower --dim"),
        (["--batch-size", 2**31], "Lower --dim"),
        (["--heads", 10**30], "heads"),
        (["--kv-heads", 10**30], "heads"),
        *(([name, 10**400], "not in the range") for name in ("--dim", "--layers", "--batch-size")),
    ):
        code, output = train(text, *options)
        assert code != 0
        assert cause in output
        assert "loss" not in output


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_lack_of_memory_names_what_to_lower(text, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "_advance", lambda self, lr: allocate(2**60))
    code, output = train(text)
    assert (code, "Out of memory. Lower --dim" in output) == (1, True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["model"].popitem(),
        lambda state: state["optimizer"].clear(),
        lambda state: state["optimizer"]["state"].popitem(),
        lambda state: state["optimizer"]["state"][0].update(exp_avg=torch.zeros(1)),
        lambda state: state["optimizer"]["state"][0].update(step=torch.zeros(2)),
        lambda state: state["optimizer"]["state"][0].update(step=torch.tensor(-1.0)),
        lambda state: state["optimizer"]["param_groups"][0].update(betas=None),
        lambda state: state["optimizer"]["param_groups"][0].update(amsgrad=True),
        lambda state: state["optimizer"]["param_groups"][0].pop("eps"),
        lambda state: state.update(step=-1),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(text, tmp_path, spoil):
    path = tmp_path / "run.pt"
    losses(*train(text, "--checkpoint", path, "--steps", 1))
    spoil(state := checkpoint.load(path))
    checkpoint.save(path, state)
    code, output = train(text, "--checkpoint", path)
    assert (code, "Restore it from a copy" in output) == (1, True)


def test_peer_memory_reaches_the_ring(text):
    with mock.patch.object(sys.modules["ring_attention.cli.train"], "Ring", wraps=Ring) as made:
        losses(*train(text, "--steps", 1, "--peer-memory"))
    assert made.call_args.kwargs["peer_memory"] is True


def test_speed_leaves_out_the_first_step(text, monkeypatch):
    def advance(self, lr, original=Trainer._advance):
        return original(self, lr)._replace(seconds=[100, 1, 5][self.step - 1])

    monkeypatch.setattr(Trainer, "_advance", advance)
    assert re.findall(r"(\S+) tokens/s", train(text, "--steps", 3)[1]) == ["-", "111", "37"]


def test_a_terminal_gets_a_progress_bar(text):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with contextlib.redirect_stdout(Terminal()) as screen:
        main(["train", str(text), *map(str, TINY)], standalone_mode=False)
    assert re.search(
        r"\r.*\[#+\] 00:00 left  step 8/8  loss \S+  \S+ tokens/s  peak \S+ GiB", screen.getvalue()
    )


@pytest.mark.parametrize(
    ("pool", "options", "tolerance"),
    [
        ("ranks", [], PRINTED),
        # bf16 keeps 8 bits, and the losses are below 6.
        pytest.param(
            "nccl_ranks", ["--device", "cuda", "--seq-len", 2048], 6 / 2**8, marks=pytest.mark.gpu
        ),
    ],
    ids=["gloo", "nccl"],
)
def test_two_ranks_follow_one_and_hand_over(request, text, tmp_path, pool, options, tolerance):
    arguments = text, "--dim", 256, "--learning-rate", 1e-3, *options
    expected = losses(*train(*arguments))
    assert expected[-1] < expected[0] - 1
    saving = *arguments, "--checkpoint", tmp_path / "run.pt"
    found = losses(*request.getfixturevalue(pool).run(2, train, *saving, "--steps", 6)[0])
    found += losses(*train(*saving))
    assert found == pytest.approx(expected, abs=tolerance)
