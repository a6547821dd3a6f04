"""DeepSpeed, which `make test` installs in a folder of its own.

Among the environment's packages, accelerate would import it in every test that unwraps a model.
"""

import os
import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "deepspeed"


def use(rank):
    """Set a process up to run DeepSpeed on the CPU."""
    sys.path.append(str(FOLDER))
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    import accelerate
    import deepspeed

    # It would compile an all-reduce that only its inference uses, and so need a C++ compiler.
    deepspeed.ops.__compatible_ops__ = {}
    # With DeepSpeed and no GPU, accelerate would take each rank for a job of its own.
    accelerate.PartialState._prepare_backend = lambda *_: (
        "gloo",
        accelerate.DistributedType.MULTI_CPU,
    )
