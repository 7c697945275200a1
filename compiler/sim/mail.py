"""Keeps `Send` and `Receive` to their rules. A GPU hangs or faults on any breach of them."""

from __future__ import annotations

import numpy as np

from klc.compiler.lane.ops import Shared
from klc.compiler.sim.interpreter import FaultError
from klc.lang.ir.arithmetic import Array


class Mailbox:
    """One shared memory that is received, in every block of a batch."""

    def __init__(self, memory: Shared, block_of_thread: Array) -> None:
        self._name = repr(memory.name)
        self._block = block_of_thread
        self._sent = np.zeros((block_of_thread[-1] + 1, memory.size), np.int64)
        self._has_received = np.zeros(len(block_of_thread), bool)

    def send(self, blocks: Array, offsets: Array, size: int) -> None:
        np.add.at(self._sent, (blocks[:, None], offsets[:, None] + np.arange(size)), 1)
        if size < 4 or self._sent.max() > 1:
            raise FaultError(f"a Send to {self._name} is too narrow, or repeats another")

    def receive(self, active: Array) -> None:
        if not self.is_full(active):
            raise FaultError(f"a Receive waits for bytes of {self._name} that were never sent")
        self._has_received |= active

    def is_full(self, threads: Array) -> bool:
        return bool(self._sent[np.unique(self._block[threads])].all())

    def check_read(self, threads: Array) -> None:
        if not self._has_received[threads].all():
            raise FaultError(f"a thread touches {self._name} before it has received it")

    def close(self) -> None:
        has_mail = self._sent.sum(axis=1)
        has_mail[self._block[self._has_received]] = 0
        if has_mail.any():
            raise FaultError(f"a block may end while {self._name} is still being sent to it")
