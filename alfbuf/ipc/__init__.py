"""A lock and an event that processes share, and that outlive a killed process."""

from alfbuf.ipc.locks import Event, RLock

__all__ = ["Event", "RLock"]
