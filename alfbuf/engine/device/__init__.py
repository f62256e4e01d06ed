"""The engine in plain torch, for buffers whose rows lie on a GPU.

No shape and no branch here depends on a tensor's value. So a call never has to wait for the GPU,
a CUDA graph can capture it, and the same code runs on "cpu" and on "meta".

To learn the rules of a buffer, read these in order:

- index.py: what is kept for each env, row and episode.
- phases.py: how flags end episodes.
- writing.py: an add.
- anchors.py: which rows are valid anchors.
- drawing.py: how anchors are drawn.
- windows.py: the rows of a sample.
- reading.py: the values at those rows.
- priorities.py: an update.

engine.py and batches.py join them. host_copy.py serves the rarer calls, which run on the host.
"""
