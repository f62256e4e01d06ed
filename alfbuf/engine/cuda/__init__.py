"""CUDA kernels that take the place of the device engine's add, sample and update.

They work on that engine's tensors and keep nothing between calls, so any call may go to either.
engine/device states the rules, and each header here names the files whose rules it follows.

- structs.py has the kernels' parameters. The headers declare the same structs.
- engine.py launches adds and updates, whose kernels are in writing.cuh and updating.cuh.
- batch_maker.py launches samples, whose kernels are in sampling.cuh. Those use drawing.cuh to
  choose the anchors, and reading.cuh to run the instructions that instructions.py makes.
- inputs.py finds the addresses of a caller's tensors.
- buffer.cuh and warps.cuh have what all the kernels share.
"""
