"""A Unix socket between every two ranks, read and written by the calling thread.

Gloo hands each message through two threads of its own, which costs a scheduler's time slice whenever ranks fill the
cores. Here there is no other thread. Messages are not queued either, so all ranks must exchange in the same order; each
one says what it is, and a rank that gets another than it expects stops them all.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from autoshard.errors import AutoshardError

_MOST_RANKS = 64  # each holds a descriptor for every other
_HEADER = struct.Struct("16sQQ")  # the kind of exchange, the bytes of the whole, and the bytes that follow
_GREETING = struct.Struct("I")
_BUFFER_BYTES = 2**20  # the system may grant less
_SPIN_SECONDS = 0.002  # waking from sleep takes longer than a small exchange
_CONNECT_SECONDS = 60.0
_SAME_ORDER = "Every rank must call the model and backward, in the same order."
_REMEDY = "Parameters are unharmed: save them with autoshard.save if every rank is alive, and start again."

Gather = Callable[[Any], list[Any]]  # every rank's object
_Pending = dict[int, list[memoryview]]


class Wires:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.timeout = _CONNECT_SECONDS
        self._sockets: dict[int, socket.socket] = {}
        self._busy = threading.Lock()
        weakref.finalize(self, _close, self._sockets)

    def connect(self, gather: Gather) -> bool:
        """Whether all ranks are connected, which they cannot be across hosts. All call this, and get one answer."""
        if not (1 < self.size <= _MOST_RANKS) or not all(gather(hasattr(socket, "AF_UNIX"))):
            return False
        if all(gather(bool(self._sockets))):
            return True
        _close(self._sockets)
        with contextlib.ExitStack() as stack:
            address, listener = "", None
            with contextlib.suppress(OSError):
                # Only this user can enter the folder, and it is gone once the ranks have met.
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="autoshard")), "s")
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.settimeout(_CONNECT_SECONDS)
                listener.bind(path)
                listener.listen(self.size)
                address = path
            addresses = gather(address)
            met = all(addresses) and all(gather(self._dial(addresses))) and all(gather(self._answer(listener)))
        if not met:
            _close(self._sockets)
        return met

    def _dial(self, addresses: list[str]) -> bool:
        try:
            for peer in range(self.rank):
                self._sockets[peer] = line = socket.socket(socket.AF_UNIX)
                line.settimeout(_CONNECT_SECONDS)
                line.connect(addresses[peer])
                line.sendall(_GREETING.pack(self.rank))
        except OSError:
            return False
        return True

    def _answer(self, listener: Any) -> bool:
        try:
            for _ in range(self.rank + 1, self.size):
                line = listener.accept()[0]
                line.setblocking(True)
                self._sockets[_GREETING.unpack(line.recv(_GREETING.size, socket.MSG_WAITALL))[0]] = line
            for line in self._sockets.values():
                line.setblocking(False)
                line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        except (OSError, struct.error):
            return False
        return True

    def exchange(
        self, kind: str, total: int, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]
    ) -> None:
        """Send to and receive from the given ranks at once. They must name the same `kind` and `total` of bytes."""
        if not self._sockets:
            raise AutoshardError(f"The ranks were disconnected by an earlier error. {_REMEDY}")
        name = kind.encode()
        sends = {peer: [memoryview(_HEADER.pack(name, total, len(data))), data] for peer, data in outgoing.items()}
        headers = {peer: bytearray(_HEADER.size) for peer in incoming}
        receives = {peer: [memoryview(headers[peer]), data] for peer, data in incoming.items()}
        idle_since = time.monotonic()
        alone = self._busy.acquire(blocking=False)
        try:
            if not alone:
                raise AutoshardError(
                    f"Two threads used one mesh at once. Give each a mesh of its own groups. {_REMEDY}"
                )
            while sends or receives:
                moved = self._move(sends, socket.socket.sendmsg) | self._move(receives, _receive)
                for peer in [peer for peer in headers if len(receives.get(peer, ())) < 2]:
                    if (header := headers.pop(peer)) != _HEADER.pack(name, total, len(incoming[peer])):
                        raise self._out_of_step(peer, header, kind, total)
                if moved:
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    self._sleep(sends, receives, kind)
        except BaseException:  # whatever comes next would be read from the middle of a message
            for line in list(self._sockets.values()):
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)  # closing is not enough while a forked data loader holds a copy
            _close(self._sockets)
            raise
        finally:
            if alone:
                self._busy.release()

    def _move(self, pending: _Pending, call: Callable[[socket.socket, list[memoryview]], int]) -> bool:
        """Transfer what can be without waiting, and say whether that was anything."""
        moved = False
        for peer, views in list(pending.items()):
            try:
                count = call(self._sockets[peer], views)
            except BlockingIOError:
                continue
            except ConnectionError:
                count = 0
            if not count:
                raise AutoshardError(f"Rank {peer} of the mesh has exited or failed; see its own error. {_REMEDY}")
            moved = True
            while views and count >= len(views[0]):
                count -= len(views.pop(0))
            if views:
                views[0] = views[0][count:]
            else:
                del pending[peer]
        return moved

    def _sleep(self, sends: _Pending, receives: _Pending, kind: str) -> None:
        poll, peers = select.poll(), sorted({*sends, *receives})
        for peer in peers:
            poll.register(self._sockets[peer], select.POLLOUT * (peer in sends) | select.POLLIN * (peer in receives))
        if not poll.poll(min(1e3 * self.timeout, 2**31 - 1)):
            raise AutoshardError(
                f"Timed out after {self.timeout:g} s in {kind}, waiting for rank {', '.join(map(str, peers))} of the "
                f"mesh. {_SAME_ORDER}"
            )

    def _out_of_step(self, peer: int, header: bytearray, kind: str, total: int) -> AutoshardError:
        name, size, _ = _HEADER.unpack(header)
        theirs = name.rstrip(bytes(1)).decode(errors="replace")
        return AutoshardError(
            f"The ranks are out of step: rank {self.rank} of the mesh is in {kind} of {total} bytes, and rank {peer} "
            f"in {theirs} of {size} bytes. {_SAME_ORDER} {_REMEDY}"
        )


def _receive(line: socket.socket, views: list[memoryview]) -> int:
    return line.recvmsg_into(views)[0]


def _close(sockets: dict[int, socket.socket]) -> None:
    while sockets:
        sockets.popitem()[1].close()
