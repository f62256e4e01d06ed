"""The largest nests and shapes that are accepted. The Limits table of the docs states them."""

# Containers inside one another. Code that walks a nest may use one Python frame for each.
MAX_DEPTH = 500

# Of one nest. Each inner container counts as one too, or a walk over empty ones would not end.
MAX_LEAVES = 2**20

# Of one array, with the env, batch and time axes that a buffer adds. They are NumPy's own limits.
MAX_AXES = 64
MAX_AXES_ON_NUMPY_1 = 32

# Of one array, with each size of 0 taken as 1: its strides must fit 64 bits even if it is empty.
MAX_BYTES = 2**63 - 1

# The rows in one stack or chunk. A file that asked for more could make one sample fill the memory.
MAX_FRAMES = 2**16
