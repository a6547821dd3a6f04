"""Time our backends beside cuDNN, FlashAttention-2 and -4 and FlexAttention on one GPU.

FlashAttention-4 takes part if `flash-attn-4` is installed. Our cudnn backend ("ours:cudnn") and
the kernels under it ("cudnn-flex") take part if they are named. `speed_chart.py` draws the report
that `--json` writes.
"""

import functools
import importlib.metadata
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import click
import torch
from torch import Tensor

from ring_kernels.choice import STAND_INS, unsupported_reason
from ring_kernels.contract import Features, LoadFailure, Modifiers
from support.kernel_cases import CASES, CUDNN_FLEX, OURS, OVER_CUDNN, SDPA, Case, contender
from support.runner import Run, benchmark, seconds_option, several

# A result that is right to its dtype's rounding lies well below these relative errors.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}
# Every contender takes its delta from a rounded output. Beyond this spread of the logits, that
# error outweighs the others in dQ and dK, and grows in proportion.
SHARP_SPREAD = 6
PASSES = {"forward": 1.0, "backward": 2.5}  # FLOPs, relative to forward.
BACKENDS = (*OURS, *STAND_INS, OVER_CUDNN)
CONTENDERS = (*BACKENDS, "flash4", CUDNN_FLEX, *SDPA, "flex")
# Each of our backends, and the contender that its speed is given over.
RIVALS = {"cuda": "flash4", OVER_CUDNN: CUDNN_FLEX}


@benchmark(__doc__, CASES, devices=["cuda"])
@several("--contender", "wanted", of=CONTENDERS, default=(), help="Default: most of them.")
@seconds_option(0.25)
def main(run: Run, wanted: tuple[str, ...], seconds: float) -> None:
    os.environ.setdefault("FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # cuDNN reads it at import.
    wanted = _installed(wanted)
    entries = {name: _able(CASES[name], wanted) for name in run.selected}
    _compile_in_parallel(entries)
    columns = [name for name in CONTENDERS if any(name in names for names in entries.values())]
    rows = run.report["cases"]

    def measure(name: str) -> None:
        rows[name] = _run_case(run, CASES[name], entries[name], seconds)
        run.print_row("", {column: _cell(rows[name].get(column)) for column in columns})
        _hold_to_targets(run, CASES[name], rows[name])

    run.say("TFLOP/s, forward / backward.")
    run.each(measure)
    for line in (*_comparisons(rows), *_leads(rows)):
        run.say(line)


def _installed(wanted: tuple[str, ...]) -> tuple[str, ...]:
    has_flash4 = any(importlib.metadata.distributions(name="flash-attn-4"))
    if "flash4" in wanted and not has_flash4:
        raise click.ClickException("FlashAttention-4 is missing. Run `pip install flash-attn-4`.")
    left_out = *STAND_INS, OVER_CUDNN, CUDNN_FLEX, *["flash4"] * (not has_flash4)
    return wanted or tuple(name for name in CONTENDERS if name not in left_out)


def _able(case: Case, wanted: tuple[str, ...]) -> list[str]:
    gpu = torch.device("cuda", 0)
    modifiers: Modifiers = ("dropout",) if case.dropout else ()
    features = Features(
        case.dtype, case.d, case.d, case.softcap is not None, False, case.deterministic, modifiers
    )
    able = []
    for name in (name for name in (*case.contenders, *STAND_INS, OVER_CUDNN) if name in wanted):
        reason = name in BACKENDS and unsupported_reason(name.removeprefix("ours:"), gpu, features)
        if isinstance(reason, LoadFailure):
            raise click.ClickException(f"The backend {name} cannot run: {reason}.")
        if not reason:
            able.append(name)
    return able


def _compile_in_parallel(entries: dict[str, list[str]]) -> None:
    """Fill the compilers' caches on disk. A failure here shows again when its case runs."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    compiled = "flex", "flash4", *BACKENDS
    slow = [(case, name) for name in compiled for case in entries if name in entries[case]]
    workers = min(12, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for case, name in slow:
            pool.submit(_compile, case, name)


def _compile(case: str, name: str) -> None:
    _prepare(name, CASES[case], CASES[case].inputs("cuda"))
    torch.cuda.empty_cache()


def _prepare(
    name: str, case: Case, inputs: list[Tensor]
) -> tuple[dict[str, Callable[[], object]], list[Tensor]]:
    """Each pass as a call to time, and the output and gradients."""
    *qkv, dout = inputs
    leaves = [x.detach().requires_grad_() for x in qkv]
    forward = functools.partial(contender(name, case, "cuda"), *leaves)
    out = forward()
    backward = functools.partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)
    return {"forward": forward, "backward": backward}, [out.detach(), *backward()]


def _run_case(run: Run, case: Case, names: list[str], seconds: float) -> dict[str, dict[str, Any]]:
    inputs = case.inputs("cuda")
    flops = case.forward_flops("cuda")
    exact = functools.cache(lambda checked: checked.exact(inputs))
    results: dict[str, dict[str, Any]] = {}
    calls = {}
    for name in names:
        try:
            passes, found = _prepare(name, case, inputs)
            # Another library drops other weights, so its result is checked without dropout.
            checked = case if name in BACKENDS else replace(case, dropout=0.0)
            if checked != case:
                _, found = _prepare(name, checked, inputs)
        except RuntimeError as error:
            click.echo(f"{name}: {error}", err=True)
            results[name] = {"failure": "raised"}
            run.fail(f"{name} raised")
            continue
        errors = [
            float((case.last_group(x) - ref).norm() / ref.norm())
            for x, ref in zip(found, exact(checked), strict=True)
        ]
        results[name] = {"errors": dict(zip(("out", "dq", "dk", "dv"), errors, strict=True))}
        tolerance = TOLERANCE[case.dtype] * max(1, case.spread / SHARP_SPREAD)
        if all(error <= tolerance for error in errors):
            calls.update({(name, direction): call for direction, call in passes.items()})
        else:
            results[name]["failure"] = f"wrong by {max(errors):.1e}"
            run.fail(f"{name} is wrong")

    for (name, direction), time in run.time(calls, seconds).items():
        rate = flops * PASSES[direction] / time / 1e12
        results[name][direction] = {"seconds": time, "tflops": rate}
    return results


def _hold_to_targets(run: Run, case: Case, row: dict[str, dict[str, Any]]) -> None:
    ours, theirs = row.get("cuda", {}), row.get("flash4", {})
    for direction, target in zip(PASSES, case.targets, strict=True):
        if target is not None and direction in ours and direction in theirs:
            lead = ours[direction]["tflops"] / theirs[direction]["tflops"]
            name = f"{direction} over flash4"
            run.require(name, lead, at_least=target)
            # A row of the report has contenders only.
            ours[direction]["over_flash4"] = row.pop(name)


def _comparisons(rows: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    """Each of our backends on a case, over the same on the case beside it, if both were timed."""
    for (name, row), backend in itertools.product(rows.items(), BACKENDS):
        beside = CASES[name].beside
        own, other = row.get(backend, {}), rows.get(beside or "", {}).get(backend, {})
        if "forward" in own and "forward" in other:
            time, rate = (
                " / ".join(f"{own[x][unit] / other[x][unit]:.3f}" for x in PASSES)
                for unit in ("seconds", "tflops")
            )
            yield f"{backend}, {name} over {beside}: time {time}, rate {rate}"


def _leads(rows: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    """A backend's speed over its rival's, where both were timed."""
    for (name, row), (backend, rival) in itertools.product(rows.items(), RIVALS.items()):
        ours, theirs = row.get(backend, {}), row.get(rival, {})
        if "forward" in ours and "forward" in theirs:
            lead = " / ".join(f"{ours[x]['tflops'] / theirs[x]['tflops']:.3f}" for x in PASSES)
            yield f"{backend} over {rival}, {name}: {lead}"


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    return result.get("failure") or " / ".join(f"{result[name]['tflops']:.0f}" for name in PASSES)


if __name__ == "__main__":
    main()
