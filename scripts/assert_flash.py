"""Check `ring_flash_attn` in one process against dense attention in float64."""

from functools import partial
from types import SimpleNamespace

import torch

from ring_attention.compat import default_attention, ring_flash_attn, ring_flash_attn_cuda
from ring_attention.launch import World
from support import harness
from support.runner import count, switch

BATCH = 2


def check(options: SimpleNamespace, world: World) -> harness.Comparison:
    """Check the output and the gradients of flash attention on one device."""
    shape = (BATCH, options.seq_len, options.heads, options.dim_head)
    inputs = {name: torch.randn(shape).to(world.device, options.dtype) for name in "qkv"}
    mask = (torch.rand(shape[:2]) < 0.5).to(world.device) if options.rand_key_pad_mask else None
    shared = {"mask": mask, "causal": options.causal, "softclamp_qk_sim": options.softclamp_qk_sim}
    flash = ring_flash_attn_cuda if options.use_cuda else ring_flash_attn
    flash = partial(flash, **shared, bucket_size=options.bucket_size, backend=options.backend)
    exact = {name: x.double() for name, x in inputs.items()}
    return harness.Comparison(
        found=harness.differentiate(flash, **inputs),
        expected=harness.differentiate(partial(default_attention, **shared), **exact),
    )


main = harness.command(
    check,
    count("--seq-len", default=62, help="The length of the sequence."),
    count("--dim-head", default=16, help="The head size."),
    count("--heads", default=2, help="The number of heads."),
    count(
        "--bucket-size", "--bucket_size", default=4, help="The reference backend's block length."
    ),
    switch("--causal", help="Hide later tokens."),
    switch("--rand-key-pad-mask", help="Hide a random half of the keys."),
    switch("--softclamp-qk-sim", help="Clamp the scores softly to 50."),
    switch("--cuda-kernel", "use_cuda", help="Run ring_flash_attn_cuda on a GPU."),
)

if __name__ == "__main__":
    main()
