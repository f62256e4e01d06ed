/* Basic definitions, and the work that the 32 lanes of a warp do together.
 *
 * If one lane calls a function that sums or chooses across the warp, every lane must call it. */

typedef long long i64;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
/* Every kernel has two parameters: `buffer`, and `call`, whose type is given. */
#define KERNEL(name, Call)                                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, 4)                                       \
        name(const __grid_constant__ Buffer buffer, const __grid_constant__ Call call)

constexpr int LANES = 32;
constexpr int WARPS = THREADS / LANES;
constexpr unsigned ALL_LANES = ~0u;

DEVICE int lane() {
    return threadIdx.x % LANES;
}
DEVICE i64 thread_in_grid() {
    return (i64)blockIdx.x * THREADS + threadIdx.x;
}
DEVICE i64 warp_in_grid() {
    return thread_in_grid() / LANES;
}

DEVICE i64 smaller(i64 one, i64 other) {
    return one < other ? one : other;
}
DEVICE i64 larger(i64 one, i64 other) {
    return one > other ? one : other;
}

/* The lanes that share one job: a single lane, or a whole warp. */
struct Team {
    int rank; /* the index of this lane in the team */
    int size;
};

DEVICE Team single_lane() {
    return {0, 1};
}
DEVICE Team whole_warp() {
    return {lane(), LANES};
}

struct alignas(16) Bytes16 {
    u64 low;
    u64 high;
};

template <typename Word>
DEVICE void copy_words(char *__restrict__ to, const char *__restrict__ from, int bytes, Team team) {
    const int count = bytes / sizeof(Word);
#pragma unroll 4
    for (int word = team.rank; word < count; word += team.size)
        ((Word *)to)[word] = from ? ((const Word *)from)[word] : Word{};
}

/* Copies in the widest words that the addresses and the size allow. A null `from` gives zeros. */
DEVICE void copy(char *to, const char *from, int bytes, Team team) {
    const u64 bits = (u64)to | (u64)from | bytes;
    if (bits % 16 == 0)
        copy_words<Bytes16>(to, from, bytes, team);
    else if (bits % 4 == 0)
        copy_words<unsigned>(to, from, bytes, team);
    else
        copy_words<char>(to, from, bytes, team);
}

/* Returns the sum of the values of this lane and all the lanes before it. */
DEVICE double running_sum(double value) {
    for (int distance = 1; distance < LANES; distance *= 2) {
        const double earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

DEVICE double of_last_lane(double value) {
    return __shfl_sync(ALL_LANES, value, LANES - 1);
}
DEVICE double warp_sum(double value) {
    return of_last_lane(running_sum(value));
}

/* The generator SplitMix64 of Steele, Lea and Flood. Each `stream` of a seed gives different
 * numbers. */
struct Random {
    u64 state;

    __device__ Random(u64 seed, u64 stream) : state(mixed(mixed(seed) + stream)) {
    }

    __device__ u64 word() {
        state += 0x9E3779B97F4A7C15ull;
        return mixed(state);
    }

    /* Returns a number that is at least 0 and less than 1. */
    __device__ double fraction() {
        return (word() >> 11) * 0x1p-53;
    }

    static __device__ u64 mixed(u64 bits) {
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
        return bits ^ (bits >> 31);
    }
};

/* Chooses a lane in proportion to the lanes' weights, given a random fraction that they all share.
 * Even with rounding, it never chooses a lane that weighs 0. */
DEVICE int choose_lane(double weight, double fraction) {
    const double running = running_sum(weight);
    const double target = fraction * of_last_lane(running);
    const unsigned with_weight = __ballot_sync(ALL_LANES, weight > 0);
    const unsigned past_target = __ballot_sync(ALL_LANES, running > target) & with_weight;
    if (past_target) return __ffs(past_target) - 1;
    return LANES - 1 -
           __clz(with_weight); /* After rounding, the last lane with weight takes the rest. */
}

/* Chooses one of the items first, first + stride, ... below `stop`, in proportion to its weight.
 * Some weight must be positive. Each turn of the loop deals the items out among the lanes, chooses
 * a lane, and goes on with only that lane's items. */
template <typename Weights>
DEVICE i64 choose(i64 first, i64 stride, i64 stop, Random &random, Weights weight_of) {
    for (; first + stride < stop; stride *= LANES) {
        double weight = 0;
        for (i64 item = first + lane() * stride; item < stop; item += LANES * stride)
            weight += weight_of(item);
        first += stride * choose_lane(weight, random.fraction());
    }
    return first;
}
