/* All the kernels. structs.py defines the constants in capitals that no header does, and describes
 * the fields of the kernels' parameters. */
#include "warps.cuh"
#include "buffer.cuh"
#include "updating.cuh"
#include "writing.cuh"
#include "drawing.cuh"
#include "reading.cuh"
#include "sampling.cuh"
