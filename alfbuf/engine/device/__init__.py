"""The engine in plain torch, for buffers whose rows lie on a GPU.

No shape and no branch here depends on a tensor's value. So a call never has to wait for the GPU,
a CUDA graph can capture it, and the same code runs on "cpu" and on "meta". Each torch operation
is one launch on a GPU, so the tests limit how many of them a call makes.

To learn the rules of a buffer, read these files in order:

1. index.py: what is kept for each env, row and episode.
2. calls.py: how a call checks its inputs, and makes its changes all at once.
3. phases.py: how flags end episodes.
4. writing.py: what an add does.
5. anchors.py: which rows are valid anchors.
6. drawing.py and selection.py: how anchors are drawn.
7. windows.py: which rows make up a sample.
8. reading.py and goals.py: how the values at those rows are computed.
9. priorities.py: what an update of priorities does.

sampling.py joins the steps of a sample, and engine.py and batch_maker.py offer all this to the
buffer. host_copy.py serves the rarer calls, such as saving, which run on the host.
"""
