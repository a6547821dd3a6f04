"""Whether a kernel that follows an exchange finds all that peers have copied, and nothing older.

A copy goes to the peer and its counter to the host, and only real GPUs can show that the two keep
their order. So this runs as passes do: at a size that takes all lanes, round after round without a
wait on the host, with kernels that read at once.
"""

import threading
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from ring_attention.planning.machine import COPY_LANES
from ring_attention.planning.program import Bytes, Exchange, Traffic
from ring_attention.transport.check.agreement import no_wait
from ring_attention.transport.peer.memory import PeerMemory

BYTES, ROUNDS = 64 * 2**20, 200  # What each rank sends to its node, and how often.
DEADLINE = 60.0  # Seconds, or the group's timeout if that is less.
_TAIL = 512  # The words at the end of a copy, which arrive last and so are read first.
_WORD = torch.int64.itemsize


class SelfTest:
    """All ranks of a node `run` it together. It leaves a buffer of twice `BYTES` on each."""

    def __init__(self, memory: PeerMemory) -> None:
        self._memory = memory
        self._peers = [x for x in memory.node.ranks if x != memory.rank for _ in range(COPY_LANES)]
        self._words = BYTES // _WORD // max(len(self._peers), 1)  # Of each copy.
        self.hangs = False  # If so, any wait for this GPU may never end.

    def run(self) -> None:
        """Raise unless every round brought the right bytes."""
        if not self._peers:
            return
        try:
            wrong = self._under_a_deadline(self._register())
        except Exception:
            self._memory.abort()  # So that no peer waits for it.
            raise
        self._memory.raise_if_lost()
        if wrong:
            raise RuntimeError(f"other bytes arrived than were sent, in {wrong} of {ROUNDS} rounds")

    def _register(self) -> Traffic:
        """This waits for the node's hosts and for all earlier work on their GPUs."""
        memory, size, count = self._memory, self._words * _WORD, len(self._peers)
        sends, receives = (
            [Bytes(peer, (first + index) * size, size) for index, peer in enumerate(self._peers)]
            for first in (0, count)
        )
        traffic = Traffic("self-test", 2 * count * size, [Exchange(sends, receives)])
        with memory.engine.context:
            memory.begin_pass("the self-test")
            memory.workspace(traffic, no_wait)
        return traffic

    def _under_a_deadline(self, traffic: Traffic) -> int:
        """A stuck copy blocks whichever thread calls the driver next, so that is not this one."""
        outcome: Future[int] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._wrong_rounds(traffic))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="ring_attention self-test", daemon=True).start()
        seconds = min(DEADLINE, self._memory.node.timeout)
        self.hangs = not wait([outcome], seconds).done
        if self.hangs:
            raise TimeoutError(
                f"the copies did not end in {seconds:g} s, as under an IOMMU or ACS. Only the end "
                "of a process frees its GPU from them, so restart the job"
            )
        return outcome.result()

    def _wrong_rounds(self, traffic: Traffic) -> int:
        memory, rank = self._memory, self._memory.rank
        with memory.engine.context:  # Not `running`, whose assertion would end the use of the GPU.
            memory.begin_pass("the self-test")
            words = memory.workspace(traffic, no_wait).memory.data.view(torch.int64)
            sent, received = words.view(2, len(self._peers), self._words)
            sent.copy_(self._patterns([(rank, peer) for peer in self._peers]))
            expected = self._patterns([(peer, rank) for peer in self._peers])
            wrong = expected.new_zeros(())
            for _ in range(ROUNDS):
                workspace = memory.workspace(traffic, no_wait)
                workspace.await_check()
                workspace.post(0)()
                late = (received[:, -_TAIL:] != expected[:, -_TAIL:]).any()
                wrong += late | (received != expected).any()
                sent += self._words
                expected += self._words
            return int(wrong)

    def _patterns(self, pairs: list[tuple[int, int]]) -> Tensor:
        """For each copy, words that tell its sender, receiver, lane and offset from any other."""
        node, device = self._memory.node.ranks, self._memory.engine.device
        names = [
            (node.index(sender) * len(node) + node.index(receiver)) * COPY_LANES + i % COPY_LANES
            for i, (sender, receiver) in enumerate(pairs)
        ]
        offsets = torch.arange(self._words, device=device)
        return torch.tensor(names, device=device)[:, None] * 2**40 + offsets
