"""TCP connections from this host to the few that it exchanges announcements with.

gloo would be the obvious choice, but it takes several times as long (scripts/bench_check.py times
both), since each of its messages needs a handshake and a hand-over between two threads. It also
needs a network interface that an NCCL-only cluster may not have named.
"""

import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch.distributed as dist

from ring_attention.transport.check.rendezvous import Member

_LENGTH_BYTES = 8  # Each packet follows its length.
_READ_BYTES = 1 << 16
_KEY_BYTES = 16
_GREETING_BYTES = _KEY_BYTES + _LENGTH_BYTES  # The key, and the caller's rank.
_MOST_UNKNOWN = 128  # So many connections may be open before they have greeted.
_LONGEST_CONNECTING = 30.0  # Seconds. All ranks are present by then.
_KEEPALIVE = 60  # Seconds of silence before a probe.
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.
_SPIN, _LONGEST_NAP = 3e-4, 2e-3  # Seconds.


class _Wire:
    """One connection that never blocks, with the bytes that are on their way in and out."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Wires may idle for hours, and a firewall forgets a silent connection within minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # macOS lacks it.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE)
        self.connection = connection
        self.incoming, self.outgoing = bytearray(), bytearray()

    def push(self) -> None:
        """Write as much as the connection takes now."""
        try:
            del self.outgoing[: self.connection.send(self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # The peer is gone, which matters only if a packet is missing from it.
            self.outgoing.clear()

    def pull(self) -> bytes | None:
        """The next packet, if all of it has arrived."""
        while True:
            end = _LENGTH_BYTES + int.from_bytes(self.incoming[:_LENGTH_BYTES], "little")
            if len(self.incoming) >= end:
                packet = bytes(self.incoming[_LENGTH_BYTES:end])
                del self.incoming[:end]
                return packet
            try:
                data = self.connection.recv(_READ_BYTES)
            except BlockingIOError:
                return None
            if not data:
                raise ConnectionError("The connection was closed")
            self.incoming += data


class Wires:
    """This rank's connections. Packets between two ranks arrive in order.

    A deadline is a reading of `time.monotonic`. All errors are `OSError`s.
    """

    def __init__(self) -> None:
        self._wires: dict[int, _Wire] = {}

    def __del__(self) -> None:
        for wire in self._wires.values():
            wire.connection.close()

    def send(self, peers: Sequence[int], packet: bytes) -> None:
        """Start sending. `receive` and `flush` send whatever does not fit at once."""
        framed = len(packet).to_bytes(_LENGTH_BYTES, "little") + packet
        for peer in peers:
            wire = self._wires[peer]
            wire.outgoing += framed
            wire.push()

    def receive(self, peer: int, deadline: float) -> bytes:
        """The next packet from `peer`."""
        wire, began = self._wires[peer], time.monotonic()
        while (packet := wire.pull()) is None:
            self._pause(began, deadline)
        return packet

    def flush(self, deadline: float) -> None:
        """Wait until all packets have left, or else until `deadline`."""
        began = time.monotonic()
        with suppress(TimeoutError):  # The peer that does not read is missed in the next check.
            while any(wire.outgoing for wire in self._wires.values()):
                self._pause(began, deadline)

    def cut(self) -> None:
        """End all connections, so that any thread that waits on them raises, here or at a peer."""
        for wire in self._wires.values():
            with suppress(OSError):
                wire.connection.shutdown(socket.SHUT_RDWR)

    def connect(self, store: dist.Store, member: Member, peers: Collection[int]) -> None:
        """Connect to `peers`, which do likewise. No one else may have used `store` for this.

        A rank calls the higher ranks, and is called by the lower. That way round, it does no harm
        if the first node knows its own name only as a loopback address. The port is open only
        until all have called, and a caller must give a key that it read from the store.
        """
        deadline = time.monotonic() + min(member.timeout / 4, _LONGEST_CONNECTING)
        key = secrets.token_bytes(_KEY_BYTES)
        callers = {peer for peer in peers if peer < member.rank}
        family, host = _own_address(store)
        with socket.create_server((host, 0), family=family, backlog=64) as server:
            port = server.getsockname()[1]
            store.set(f"address/{member.rank}", json.dumps([host, port, key.hex()]))
            for peer in set(peers) - callers:
                self._call(store, member.rank, peer, deadline)
            self._answer(server, callers, key, deadline)

    def _call(self, store: dist.Store, rank: int, peer: int, deadline: float) -> None:
        while not store.check([f"address/{peer}"]):
            time.sleep(min(0.002, _remaining(deadline)))
        host, port, key = json.loads(store.get(f"address/{peer}"))
        connection = socket.create_connection((host, port), _remaining(deadline))
        connection.sendall(bytes.fromhex(key) + rank.to_bytes(_LENGTH_BYTES, "little"))
        self._wires[peer] = _Wire(connection)

    def _answer(
        self, server: socket.socket, callers: set[int], key: bytes, deadline: float
    ) -> None:
        """Accept `callers`. No other connection, such as a port scanner's, holds them up."""
        greetings: dict[socket.socket, bytes] = {}  # As much of each as has arrived.
        server.setblocking(False)
        try:
            while not callers <= self._wires.keys():
                time.sleep(min(0.001, _remaining(deadline)))
                with suppress(BlockingIOError, ConnectionError):
                    while len(greetings) < _MOST_UNKNOWN:
                        greetings[server.accept()[0]] = b""
                for connection in list(greetings):
                    self._read_greeting(connection, greetings, key)
                if len(greetings) == _MOST_UNKNOWN:  # Make room. A peer greets as soon as it calls.
                    del greetings[oldest := next(iter(greetings))]
                    oldest.close()
        finally:
            for connection in greetings:
                connection.close()

    def _read_greeting(
        self, connection: socket.socket, greetings: dict[socket.socket, bytes], key: bytes
    ) -> None:
        """Read what has arrived. Once that is whole, keep `connection` as a wire, or close it."""
        try:
            connection.setblocking(False)
            data = connection.recv(_GREETING_BYTES - len(greetings[connection]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        greetings[connection] += data
        if data and len(greetings[connection]) < _GREETING_BYTES:
            return
        greeting = greetings.pop(connection)
        if data and secrets.compare_digest(greeting[:_KEY_BYTES], key):
            self._wires[int.from_bytes(greeting[_KEY_BYTES:], "little")] = _Wire(connection)
        else:
            connection.close()

    def _pause(self, began: float, deadline: float) -> None:
        """Let a little time pass in a wait that started at `began`, and write what is unsent.

        This spins and then naps, and never blocks on a socket. Linux tends to wake a blocked
        reader on the writer's core, and there the writer, which goes on launching kernels, can
        keep it waiting for a whole scheduler tick of several milliseconds.
        """
        remaining, waited = _remaining(deadline), time.monotonic() - began
        if waited > _SPIN:
            time.sleep(min(waited / 16, _LONGEST_NAP, remaining))
        for wire in self._wires.values():
            if wire.outgoing:
                wire.push()


def _remaining(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("Timed out")
    return seconds


def _own_address(store: dist.Store) -> tuple[socket.AddressFamily, str]:
    """The address by which this host reaches the store's server, as every host must somehow."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    server = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")
    if not server and (host := _address_of_nccls_interface()):  # A host name may mean loopback.
        return socket.AF_INET, host
    routes = socket.getaddrinfo(server or socket.gethostname(), 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in routes:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # This only chooses a route. It sends nothing.
            return family, probe.getsockname()[0]
    raise OSError(f"No route to {server}")


def _address_of_nccls_interface() -> str | None:
    """`NCCL_SOCKET_IFNAME` lists prefixes: whole names after `=`, and those to avoid after `^`."""
    listed = os.environ.get("NCCL_SOCKET_IFNAME")
    if not listed or sys.platform != "linux":
        return None
    import fcntl  # Windows has none.

    avoids, names = listed.startswith("^"), tuple(listed.lstrip("^=").split(","))
    for _, name in socket.if_nameindex():
        matches = name in names if "=" in listed else name.startswith(names)
        if matches != avoids and name != "lo":
            with suppress(OSError), socket.socket() as probe:  # It may have no IPv4 address.
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, name.encode().ljust(40, b"\0"))
                return socket.inet_ntoa(answer[20:24])  # After the name, the family and the port.
    return None
