"""Comparing architectures with their unsharded runs, on a ring of local CPU processes."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import transformers

from ring_attention.hf.verify.compare import Verdict, compare
from ring_attention.hf.verify.compare_media import compare_media
from ring_attention.local_ranks import LocalRanks, RankError

_START = 120  # Seconds for processes to start and import, beside those for their first model.


def compare_all(
    configs: Sequence[Any], size: int, timeout: float, subjects: Sequence[str] = ("text",)
) -> Iterator[dict[str, Verdict]]:
    """For each of `configs`, the verdicts on "text", and for "media" on each kind that it takes.

    After a crash, the next comparison gets new processes.
    """
    with LocalRanks(setup=_prepare, timeout=timeout + _START) as ranks:
        for config in configs:
            verdicts = {}
            for subject in subjects:
                deadline = timeout if ranks.size else timeout + _START
                try:
                    found = ranks.run(size, _compare, subject, config, deadline=deadline)
                except RankError as error:
                    found = [{subject: Verdict("crashes", str(error))}]
                for name in found[0]:
                    verdicts[name] = max((x[name] for x in found), key=lambda x: x.error)
            yield verdicts


def _compare(subject: str, config: Any) -> dict[str, Verdict]:
    return {"text": compare(config)} if subject == "text" else compare_media(config)


def _prepare(rank: int) -> None:
    # transformers 5.17 would call these packages' GPU kernels on the CPU. `None` fails an import.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d", "mamba_ssm")))  # type: ignore[arg-type]
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
