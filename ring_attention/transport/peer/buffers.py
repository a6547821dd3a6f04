"""The memory that the ranks of a node write into, and how it grows."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ring_attention.transport.check.agreement import Checker
from ring_attention.transport.peer.copy_engine import CopyEngine

_GRANULE = 2 * 2**20  # Bytes. The driver shares memory in whole pages of this size.
_HEADROOM = 1.25  # A buffer grows at least so many times, since growing waits for the GPUs.


class SharedBuffers:
    """This rank's buffers by name, and where its peers' buffers of the same names lie."""

    def __init__(self, engine: CopyEngine, node: Checker, ranks: Sequence[int]) -> None:
        self._engine, self._node, self._ranks = engine, node, ranks
        self.own: dict[Hashable, Tensor] = {}
        self.addresses: dict[tuple[Hashable, int], int] = {}  # By name and the peer's place.

    def holds(self, name: Hashable, nbytes: int) -> bool:
        return name in self.own and len(self.own[name]) >= nbytes

    def grow(self, name: Hashable, nbytes: int, growing: Sequence[int]) -> None:
        """Replace the buffers of the ranks at the places `growing`. The whole node calls this."""
        engine, place = self._engine, self._node.rank
        peers = [other for other in growing if other != place]

        def let_go() -> None:
            engine.synchronize()
            for peer in peers:
                if (name, peer) in self.addresses:
                    engine.detach(self.addresses.pop((name, peer)))

        def replace() -> str | None:
            if place not in growing:
                return None
            size = max(nbytes, 1)
            if (old := self.own.pop(name, None)) is not None:
                size = max(size, int(_HEADROOM * len(old)))
                engine.free(old)
            self.own[name] = engine.allocate(-(-size // _GRANULE) * _GRANULE)
            return engine.export(self.own[name])

        def attach() -> None:
            for peer in peers:
                self.addresses[name, peer] = engine.attach(exported[peer])

        together(self._node, self._ranks, "let go of its peers' memory", let_go)
        exported = together(self._node, self._ranks, "allocate memory for its peers", replace)
        together(self._node, self._ranks, "attach its peers' memory", attach)

    def detach_all(self) -> None:
        while self.addresses:
            self._engine.detach(self.addresses.popitem()[1])

    def free_all(self) -> None:
        while self.own:
            self._engine.free(self.own.popitem()[1])


class StepFailedError(RuntimeError):
    """Some rank failed in a step that all take together, and all of them raise this."""


def together(hosts: Checker, ranks: Sequence[int], what: str, step: Callable[[], Any]) -> list[Any]:
    """The result of `step` on each of `ranks`, which `hosts` connects."""
    try:
        outcome = {"result": step()}
    except StepFailedError as error:
        outcome = {"problem": str(error)}
    except Exception as error:
        outcome = {"problem": f"Rank {ranks[hosts.rank]} could not {what}: {error}"}
    outcomes = hosts.gather(f"peer memory's step to {what}", outcome)
    for theirs in outcomes:
        if "problem" in theirs:
            raise StepFailedError(theirs["problem"])
    return [theirs["result"] for theirs in outcomes]
