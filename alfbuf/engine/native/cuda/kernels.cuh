/* All the kernels. */
#include "append.cuh"
#include "sample.cuh"
#include "update.cuh"
