/* The CUDA kernels on the host, a thread at a time, with blocks, warps and lanes shuffled. */
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline

static struct {
    unsigned x, y;
} blockIdx, threadIdx, blockDim, gridDim;

static void __threadfence() {}

template <typename T> static T atomicExch(T *word, T value) {
    std::swap(*word, value);
    return value;
}

template <typename T> static T atomicCAS(T *word, T expected, T value) {
    return atomicExch(word, *word == expected ? value : *word);
}

template <typename T> static T atomicMax(T *word, T value) {
    return atomicExch(word, std::max(*word, value));
}

template <typename T> static T atomicMin(T *word, T value) {
    return atomicExch(word, std::min(*word, value));
}

static unsigned atomicInc(unsigned *word, unsigned last) {
    return atomicExch(word, *word >= last ? 0 : *word + 1);
}

#include "kernels.cuh"

static std::vector<unsigned> shuffled(unsigned count) {
    static std::mt19937 random;
    std::vector<unsigned> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::shuffle(numbers.begin(), numbers.end(), random);
    return numbers;
}

template <typename Call>
static void run(void (*kernel)(Call, i64), unsigned blocks, unsigned layers, unsigned threads,
                void **parameters) {
    const Call call = *(Call *)parameters[0];
    const std::vector<unsigned> lanes = shuffled(32);
    blockDim.x = threads, gridDim.x = blocks;
    for (unsigned warp : shuffled(blocks * layers * threads / 32)) {
        unsigned block = warp * 32 / threads;
        blockIdx.x = block % blocks, blockIdx.y = block / blocks;
        for (unsigned lane : lanes)
            threadIdx.x = warp * 32 % threads + lane, kernel(call, *(i64 *)parameters[1]);
    }
}

#define LAUNCHER(name)                                                                             \
    extern "C" void launch_##name(unsigned blocks, unsigned layers, unsigned threads, void **at) { \
        run(name, blocks, layers, threads, at);                                                    \
    }
LAUNCHER(check_write)
LAUNCHER(copy_write)
LAUNCHER(commit_write)
LAUNCHER(survey)
LAUNCHER(draw)
LAUNCHER(fill)
LAUNCHER(check_update)
LAUNCHER(set_priorities)
LAUNCHER(add_up_level)
