"""Running `ring-attention train` inside a test's own process, or one of its ranks."""

import re

from click.testing import CliRunner

from ring_attention.cli import main

TINY = ["--device", "cpu", "--seq-len", 37, "--batch-size", 3, "--dim", 32, "--steps", 8]


def train(*arguments):
    """The exit code and the output for a tiny model. Later options override earlier ones."""
    result = CliRunner().invoke(
        main, ["train", *map(str, [*TINY, *arguments])], catch_exceptions=False
    )
    return result.exit_code, result.output


def losses(code, output):
    assert code == 0, output
    return [float(loss) for loss in re.findall(r"^step \S+  loss (\S+)", output, re.MULTILINE)]
