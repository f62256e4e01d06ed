/* All the kernels. The names in capitals that no header defines come from structs.py. */
#include "warps.cuh"
#include "buffer.cuh"
#include "updating.cuh"
#include "writing.cuh"
#include "drawing.cuh"
#include "reading.cuh"
#include "sampling.cuh"
