"""Whether a run of `ring-attention finetune` will fit.

`bound` is the lower bound by which `finetune` refuses a run. The estimate of `plan --model` goes
from `rehearsal` and its `recorder` through `phases`, `estimate` and `advice` to `report`. Both take
a `job`, which must import without transformers.
"""
