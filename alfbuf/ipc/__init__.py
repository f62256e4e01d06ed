"""Memory and synchronization that processes share, and that outlive a killed process."""

from alfbuf.ipc.locks import Event, RLock
from alfbuf.ipc.memory import SharedMemory

__all__ = ["Event", "RLock", "SharedMemory"]
