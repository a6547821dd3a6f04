"""Small multimodal models, batches for them, and the comparison of their steps."""

import torch

import sweep_models
from ring_attention.hf.verify.compare_media import padded
from ring_attention.hf.verify.samples import Sample, sample
from ring_attention.hf.verify.tiny_encoders import tiny_multimodal_model


def media_config(name):
    return sweep_models.default_config(name, "media")


def media_model(name):
    return tiny_multimodal_model(media_config(name)).train()


def assert_same_step(found, expected, limit=1e-4):
    """A gradient that is zero but for rounding, as a key's bias has, is held to the others'."""
    assert found.keys() == expected.keys()
    least = 1e-3 * max(x.norm() for name, x in expected.items() if name != "loss")
    assert least > 0
    errors = {
        name: (found[name] - x).norm() / x.norm().clamp(least) for name, x in expected.items()
    }
    assert not {name: error for name, error in errors.items() if not error <= limit}


def first_document(model, *kinds):
    """A batch with all the media of `kinds` in one row."""
    drawn = sample(model, *kinds)
    first, _, last = drawn.documents
    return padded(Sample(drawn.media, [{x: torch.cat([first[x], last[x]]) for x in first}]))
