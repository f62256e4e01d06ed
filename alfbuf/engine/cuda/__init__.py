"""CUDA kernels that stand in for the torch engine's add, sample and update.

They work on that engine's tensors and keep nothing between calls, so any call may go to either.
The rules are stated in engine/device. Each header here names the files whose rules it follows.

- structs.py: what the kernels are given. buffer.cuh and the others declare the same structs.
- engine.py: adds and updates, with writing.cuh and updating.cuh.
- batches.py and instructions.py: samples, with drawing.cuh and reading.cuh.
"""
