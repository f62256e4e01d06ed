from alfbuf.extras import needs_extra

__all__ = ["needs_extra"]
