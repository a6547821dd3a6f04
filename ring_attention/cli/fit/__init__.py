"""Whether a run of `ring-attention finetune` will fit. Only `job` is free of transformers."""
