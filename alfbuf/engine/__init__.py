"""Plans, and what runs them: the native engine in C, or the array engine in NumPy."""

import importlib.util
import os

from alfbuf.engine.array import ArrayEngine
from alfbuf.engine.byte_engine import ByteEngine
from alfbuf.engine.interface import Engine
from alfbuf.engine.native.cuda.driver import CudaEngine
from alfbuf.engine.pace import Pace
from alfbuf.engine.plan import Weighting
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.store.store import Store


def _choose() -> tuple[str, bool]:
    """The engine for the host, and whether the CUDA driver serves every buffer that it can."""
    is_built = importlib.util.find_spec("alfbuf.engine.native._host") is not None
    wanted = os.environ.get("ALFBUF_KERNELS") or None
    if wanted not in (None, "c", "plain", "cuda"):
        raise InvalidValueError(f"ALFBUF_KERNELS must be 'c', 'plain' or 'cuda', got {wanted!r}")
    if wanted == "c" and not is_built:
        raise UnsupportedError("ALFBUF_KERNELS is 'c', but the C core was not built at install")
    return "c" if is_built and wanted != "plain" else "plain", wanted == "cuda"


NAME, PREFERS_DRIVER = _choose()


def engine_for(
    store: Store, weighting: Weighting | None = None, pace: Pace | None = None
) -> Engine:
    if store.gpu:
        return CudaEngine(store, weighting, pace)
    if NAME == "plain" or not store.on_host:
        engine: Engine = ArrayEngine(store, weighting, pace)
    else:
        from alfbuf.engine.native.host import HostEngine  # which needs the compiled module

        engine = HostEngine(store, weighting, pace)
    return ByteEngine(engine) if store.schema.byte_leaves else engine
