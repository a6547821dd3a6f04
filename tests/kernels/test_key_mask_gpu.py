"""The CUDA backend's clipping of a band to a key mask, against its specification."""

import pytest
import torch

from gpu_backends import require
from ring_kernels.band import Band, clip, key_ranges, query_ranges

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("m", [1, 1025, 16384, 16385, 50001])
@pytest.mark.parametrize("side", [key_ranges, query_ranges])
def test_padding_of_any_length_is_found_at_both_ends(side, m):
    require("cuda:long")  # The kernel is compiled for Hopper below.
    from ring_kernels.cuda.driver import context_of, stream_handle
    from ring_kernels.cuda.launches import Clipper
    from ring_kernels.cuda.sm90.variants import ARCHITECTURE

    n, keys = 70, torch.arange(m)
    runs = [(0, m), (0, 0), (0, 1), (m - 1, m), (m // 3, m // 3 + 1), (m // 2, m - m // 7)]
    mask = torch.stack([(first <= keys) & (keys < stop) for first, stop in runs])
    mask = torch.cat([mask, mask & (keys % 1024 == 5)])
    band = Band(torch.tensor([[[0] * n, [m] * n]], dtype=torch.int32), m)
    expected = side(clip(band, mask))

    sizes = {"batch": len(mask), "n": n, "m": m, "by_key": side is query_ranges}
    stream = stream_handle(torch.cuda.current_stream().cuda_stream)
    with context_of(0) as context:
        clipper = Clipper(context, ARCHITECTURE, side(band).cuda(), **sizes)
        for laid_out in (mask.cuda(), mask.cuda().T.contiguous().T):
            memory = clipper.start(laid_out, stream).memory.cpu()
            ranges, unpadded, kept = memory.tensor_split([expected.nbytes, -mask.numel()])
            for row, (first, stop) in zip(
                mask, unpadded.view(torch.int32).view(-1, 2), strict=True
            ):
                real = keys[row]
                assert (first, stop) == (real[0], real[-1] + 1) if len(real) else stop == 0
            assert torch.equal(ranges.view(torch.int32).view_as(expected), expected)
            assert torch.equal(kept.view_as(mask).bool(), mask)
