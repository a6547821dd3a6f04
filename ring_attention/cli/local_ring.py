"""Comparing architectures with their unsharded runs, on a ring of local CPU processes."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import transformers

from ring_attention.hf.verify.compare import Verdict, compare
from ring_attention.local_ranks import LocalRanks, RankError

_START = 120  # Seconds for processes to start and import, beside those for their first model.


def compare_all(configs: Sequence[Any], size: int, timeout: float) -> Iterator[Verdict]:
    """A verdict for each of `configs`. After a crash, the next one gets new processes."""
    with LocalRanks(setup=_prepare, timeout=timeout + _START) as ranks:
        for config in configs:
            deadline = timeout if ranks.size else timeout + _START
            try:
                verdicts = ranks.run(size, compare, config, deadline=deadline)
            except RankError as error:
                verdicts = [Verdict("crashes", str(error))]
            yield max(verdicts, key=lambda verdict: verdict.error)


def _prepare(rank: int) -> None:
    # transformers 5.17 would call these packages' GPU kernels on the CPU. `None` fails an import.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d", "mamba_ssm")))  # type: ignore[arg-type]
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
