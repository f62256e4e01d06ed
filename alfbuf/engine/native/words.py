"""The size of a stored row, which the host engine and the CUDA kernels both need."""

from alfbuf.specs import TensorSpec


def row_bytes(spec: TensorSpec) -> int:
    """Returns the bytes that a leaf of this spec takes in one row."""
    return spec.numel * spec.dtype.itemsize
