"""diffusers' transformers on a ring: `enable(pipeline.transformer)`, and nothing else changes."""

from ring_attention.diffusion.models import enable

__all__ = ["enable"]
