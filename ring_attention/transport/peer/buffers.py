"""The memory that the ranks of a node write into, and how it grows."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from ring_attention.planning.program import Exchange, Traffic
from ring_attention.transport.check.agreement import Checker
from ring_attention.transport.peer.copy_engine import CopyEngine
from ring_attention.transport.peer.registration import Landing, Landings

_GRANULE = 2 * 2**20  # Bytes. The driver shares memory in whole pages of this size.
_HEADROOM = 1.25  # A buffer grows at least so many times, since growing waits for the GPUs.


class SharedBuffers:
    """This rank's buffers by name, and where its peers' buffers of the same names lie."""

    def __init__(self, engine: CopyEngine, node: Checker, ranks: Sequence[int]) -> None:
        self.engine, self._node, self._ranks = engine, node, ranks
        self.own: dict[Hashable, Tensor] = {}
        self.addresses: dict[tuple[Hashable, int], int] = {}  # By name and the peer's place.
        self.generations: Counter[Hashable] = Counter()  # How often any rank's has grown.

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.own.values()))

    def register(
        self, purpose: str, traffic: Traffic, exchanges: Sequence[Exchange]
    ) -> tuple[Tensor, list[Landings]]:
        """This rank's buffer for `traffic`, and where peers expect its messages of `exchanges`.

        This waits for the node's hosts, and if some rank's buffer must grow, for its GPUs too.
        """
        name, rank = traffic.name, self._ranks[self._node.rank]
        grows = name not in self.own or len(self.own[name]) < traffic.nbytes
        own = {"grows": grows, "receives": [exchange.receives for exchange in exchanges]}
        notices = self._node.gather(f"registering {purpose}", own)
        if growing := [place for place, notice in enumerate(notices) if notice["grows"]]:
            self.generations[name] += 1
            self._grow(name, traffic.nbytes, growing)
        landings: list[dict[int, list[Landing]]] = [{} for _ in exchanges]
        for place, notice in enumerate(notices):
            for found, messages in zip(landings, notice["receives"], strict=True):
                for peer, offset, nbytes in messages:
                    if peer == rank:
                        landing = Landing(self.addresses[name, place] + offset, nbytes)
                        found.setdefault(self._ranks[place], []).append(landing)
        return self.own[name][: traffic.nbytes], list(landings)

    def _grow(self, name: Hashable, nbytes: int, growing: Sequence[int]) -> None:
        """Replace the buffers of the ranks at the places `growing`. The whole node calls this."""
        engine, place = self.engine, self._node.rank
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
            self.engine.detach(self.addresses.popitem()[1])

    def free_all(self) -> None:
        while self.own:
            self.engine.free(self.own.popitem()[1])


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
