"""The ring of threads, on which the fuzzer and many tests rely."""

import pytest
import torch

from support.stand_ins import run_threads


@pytest.mark.gpu
def test_a_message_that_is_posted_on_a_late_stream_arrives():
    """The ring strategy posts a pass's first exchange on a stream of its own."""

    def on_rank(transport):
        peer, side = 1 - transport.rank, torch.cuda.Stream()
        sent, received = torch.full((2, 8), 5 + transport.rank, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with side:
            torch.cuda._sleep(50_000_000)
            wait = transport.exchange([(peer, sent)], [(peer, received)])
        wait()
        sent.zero_()
        return received.tolist()

    assert run_threads(2, on_rank) == [[6] * 8, [5] * 8]
