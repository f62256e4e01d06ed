"""The largest nests and shapes that are accepted. The Limits table of the docs states them."""

# The most containers inside one another. Code that walks a nest may use only one Python frame for
# each level, or it would reach Python's recursion limit first.
MAX_DEPTH = 500

# The most leaves of one nest. Each inner container counts as a leaf too, because otherwise there
# would be no limit to a walk over empty containers.
MAX_LEAVES = 2**20

# The most axes of one array, including the env, batch and time axes that a buffer adds. These are
# NumPy's own limits.
MAX_AXES = 64
MAX_AXES_ON_NUMPY_1 = 32

# The most bytes of one array. A size of 0 counts as 1 here, because even an empty array's strides
# must fit 64 bits.
MAX_BYTES = 2**63 - 1

# The most rows in one frame stack or chunk. Without this limit, a file could ask for a transform
# with which a single sample fills the memory.
MAX_FRAMES = 2**16
