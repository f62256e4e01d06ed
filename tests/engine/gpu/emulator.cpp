/* The CUDA kernels on the host. Blocks run one after another, in a shuffled order. Each thread of a
 * block has a stack of its own, and runs until it has to wait for others, also in a shuffled order.
 */
#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static

static struct {
    unsigned x;
} blockIdx, threadIdx, gridDim;

enum State { AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

static struct Thread {
    jmp_buf registers;
    State state;
    unsigned exchanges;
    /* Two, since a lane may offer its next value before another has taken this one. */
    unsigned long long offers[2];
} threads[THREADS];

static jmp_buf scheduler;
static std::function<void()> kernel_call;

static void pause_as(State state) {
    Thread &thread = threads[threadIdx.x];
    thread.state = state;
    if (!_setjmp(thread.registers)) _longjmp(scheduler, 1);
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(threads[thread].registers, 1);
}

static void serve() {
    for (;;) {
        pause_as(FINISHED);
        kernel_call();
    }
}

/* Later switches go through longjmp, which makes no system call. */
static void start(unsigned thread) {
    constexpr size_t STACK_BYTES = 1 << 16;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void __threadfence() {}
static void __syncwarp() { pause_as(AT_WARP_BARRIER); }
static void __syncthreads() { pause_as(AT_BLOCK_BARRIER); }

/* Offers a value to the warp. Gives a function that takes any lane's. */
template <typename T> static auto exchange(T value) {
    Thread *warp = threads + threadIdx.x / 32 * 32;
    const unsigned turn = threads[threadIdx.x].exchanges++ % 2;
    memcpy(&threads[threadIdx.x].offers[turn], &value, sizeof value);
    __syncwarp();
    return [=](int lane) {
        T offered;
        memcpy(&offered, &warp[lane].offers[turn], sizeof offered);
        return offered;
    };
}

template <typename T> static T __shfl_sync(unsigned, T value, int lane) {
    return exchange(value)(lane);
}

template <typename T> static T __shfl_up_sync(unsigned, T value, int distance) {
    const int lane = threadIdx.x % 32;
    return exchange(value)(lane >= distance ? lane - distance : lane);
}

static unsigned __ballot_sync(unsigned, bool vote) {
    const auto vote_of = exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)vote_of(lane) << lane;
    return bits;
}

static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

static long long __double_as_longlong(double value) {
    long long bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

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

static unsigned atomicOr(unsigned *word, unsigned bits) { return atomicExch(word, *word | bits); }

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

/* A GPU might hang where threads wait at different barriers. */
static State common_state(const Thread *first, int count) {
    for (int each = 1; each < count; each++)
        if (first[each].state != first->state) {
            fputs("some threads wait at a barrier that others never reach\n", stderr);
            abort();
        }
    return first->state;
}

static void run_block() {
    for (Thread &thread : threads) thread.exchanges = 0;
    do {
        for (unsigned warp : shuffled(WARPS)) {
            const std::vector<unsigned> lanes = shuffled(LANES);
            do {
                for (unsigned lane : lanes) resume(warp * LANES + lane);
            } while (common_state(threads + warp * LANES, LANES) == AT_WARP_BARRIER);
        }
    } while (common_state(threads, THREADS) == AT_BLOCK_BARRIER);
}

template <typename Call>
static void run(void (*kernel)(Buffer, Call), unsigned blocks, const char *first,
                const char *second) {
    if (!kernel_call)
        for (unsigned thread = 0; thread < THREADS; thread++) start(thread);
    Buffer buffer;
    Call call;
    memcpy(&buffer, first, sizeof buffer);
    memcpy(&call, second, sizeof call);
    kernel_call = [&] { kernel(buffer, call); };
    gridDim.x = blocks;
    for (unsigned block : shuffled(blocks)) {
        blockIdx.x = block;
        run_block();
    }
}

#define LAUNCHER(name, Call)                                                                       \
    i64 sizes_##name[] = {sizeof(Buffer), sizeof(Call)};                                           \
    extern "C" void launch_##name(unsigned blocks, const char *first, const char *second) {        \
        run(name, blocks, first, second);                                                          \
    }
LAUNCHER(check_write, Write)
LAUNCHER(make_write, Write)
LAUNCHER(check_update, Update)
LAUNCHER(make_update, Update)
LAUNCHER(sum_chunks, Sample)
LAUNCHER(make_sample, Sample)
LAUNCHER(weigh_sample, Sample)
