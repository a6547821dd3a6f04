"""The example of DPO and GRPO on a ring, against both steps written out for one process."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

pytest.importorskip("transformers")

from gradients import assert_same, gradients
from tiny_models import make_model, make_tokenizer

SCRIPT = Path(__file__).parents[2] / "scripts" / "dpo_grpo.py"
PROMPT, CHOSEN, REJECTED = list(range(2, 40)), list(range(3, 50, 3)), [7, 8]
RATE, SAMPLES, LENGTH = 1e-3, 6, 20


def _run(folder, path="prompt.txt"):
    """The exit code, the output, and the gradients of each step."""
    steps, stock = [], torch.nn.utils.clip_grad_norm_

    def clip(weights, limit):
        weights = list(weights)
        steps.append({i: x.grad.clone() for i, x in enumerate(weights)})
        return stock(weights, limit)

    answers = (" ".join(map(str, ids)) for ids in (CHOSEN, REJECTED))
    options = f"--device=cpu --lr={RATE} --samples={SAMPLES} --length={LENGTH}".split()
    arguments = [str(folder / "model"), str(folder / path), *answers, *options]
    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", clip):
        main = runpy.run_path(str(SCRIPT))["main"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result.exit_code, result.output, steps


def _log_probs(model, answer):
    logits = model(torch.tensor([PROMPT + answer])).logits[0, len(PROMPT) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(answer), reduction="none")


def _expected():
    policy = make_model()
    reference = copy.deepcopy(policy).requires_grad_(False)
    chosen, rejected = (
        (_log_probs(policy, x) - _log_probs(reference, x)).sum() for x in (CHOSEN, REJECTED)
    )
    F.softplus(0.1 * (rejected - chosen)).backward()
    yield {i: x.clone() for i, x in enumerate(gradients(policy).values())}

    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    torch.optim.AdamW(policy.parameters(), RATE, weight_decay=0).step()
    policy.zero_grad()
    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES, "eos_token_id": 1}
    rows = policy.generate(torch.tensor([PROMPT]), max_new_tokens=LENGTH, **options)
    answers = [x[: x.index(1) + 1] if 1 in x else x for x in rows[:, len(PROMPT) :].tolist()]
    assert len({len(answer) for answer in answers}) > 1
    rewards = torch.tensor([sum(x in answer for x in CHOSEN) for answer in answers]).float()
    for answer, reward in zip(answers, rewards, strict=True):
        own, fixed = _log_probs(policy, answer), _log_probs(reference, answer)
        advantage = (reward - rewards.mean()) / (rewards.std() + 1e-4)
        divergence = (fixed - own).exp() - (fixed - own) - 1
        ((0.04 * divergence - advantage * own).mean() / SAMPLES).backward()
    yield dict(enumerate(gradients(policy).values()))


def test_both_steps_have_the_gradients_of_one_process(ranks, tmp_path):
    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "prompt.txt").write_text(" ".join(map(str, PROMPT)), encoding="utf-16")
    expected = list(_expected())
    results = [_run(tmp_path), *ranks.run(2, _run, tmp_path)]
    assert "DPO: loss 0.6931" in results[1][1]
    for code, output, steps in results:
        assert code == 0, output
        for found, true in zip(steps, expected, strict=True):
            assert_same(found, true, 1e-4)
    for code, output, _ in ranks.run(2, _run, tmp_path, "absent.txt"):
        assert code == 1
        assert "absent.txt" in output
