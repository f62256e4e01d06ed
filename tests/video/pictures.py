"""Frames that show their own number, so that a wrong or torn one is seen after a lossy codec."""

import numpy as np

from alfbuf import CompressedSpec, TensorSpec

HEIGHT = 16
WIDTH = 64
SQUARE = 8
SHAPE = (HEIGHT, WIDTH, 3)
BITS = 1 << np.arange(HEIGHT * WIDTH // SQUARE**2)
DARK = 40
LIGHT = 210


def video(block=4, shape=SHAPE, **settings):
    return CompressedSpec(TensorSpec(shape, "uint8"), "h264", block=block, **settings)


def pictures(numbers):
    """uint8 [*numbers.shape, 16, 64, 3]. Each square is one bit."""
    bits = (np.asarray(numbers)[..., None] & BITS > 0).reshape(*np.shape(numbers), 2, 8)
    gray = np.where(bits, LIGHT, DARK).astype(np.uint8).repeat(SQUARE, -1).repeat(SQUARE, -2)
    return gray[..., None].repeat(3, -1)


def numbers_in(frames):
    """As nested lists. A frame of zeros is -1. Any other must be close to its number's picture."""
    frames = np.asarray(frames)
    outer = frames.shape[:-3]
    means = frames.reshape(*outer, 2, SQUARE, 8, SQUARE, 3).mean((-1, -2, -4))
    numbers = (means > 128).reshape(*outer, len(BITS)) @ BITS
    is_blank = ~frames.any((-1, -2, -3))
    errors = np.abs(frames.astype(int) - pictures(numbers)).mean((-1, -2, -3))
    assert (errors[~is_blank] < 12).all(), "a frame is no number's picture"
    return np.where(is_blank, -1, numbers).tolist()
