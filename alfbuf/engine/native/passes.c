/* One pass over the valid anchors, in an order that takes no memory to remember. */
#include "batch.h"

enum { ROUNDS = 4, FEWEST_BITS = 10 };

/* As passes.py makes it. The rows of some runs are numbered from 0, one run after another. */
typedef struct {
    i64 is_shuffled;
    u64 key;
    i64 run_count;
    const i64 *envs, *first_positions;
    const i64 *first_numbers; /* of each run, and then the count of all rows */
    i64 next_turn;
} Pass;

/* A Feistel network, which permutes all numbers of so many bits. */
INLINE u64 permuted(u64 number, int bits, const u64 *salts) {
    for (int round = 0; round < ROUNDS; round++) {
        int width = (bits + round % 2) / 2;
        u64 low = number & ((1ull << width) - 1);
        u64 high = number >> width ^ scramble(low + salts[round]) >> (64 - bits + width);
        number = low << (bits - width) | high;
    }
    return number;
}

/* Gives the numbers of the next `wanted` rows, or fewer at the end of the pass. */
static i64 next_numbers(Pass *pass, i64 *numbers, i64 wanted) {
    i64 rows = pass->first_numbers[pass->run_count];
    int bits = FEWEST_BITS;
    while (1ll << bits < rows) bits++;
    u64 salts[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) salts[round] = subkey(pass->key, round);

    i64 turn = pass->next_turn;
    i64 count = 0;
    for (; count < wanted && turn < 1ll << bits; turn++) {
        i64 number = pass->is_shuffled ? (i64)permuted(turn, bits, salts) : turn;
        numbers[count] = number;
        count += number < rows;
    }
    pass->next_turn = turn;
    return count;
}

INLINE i64 run_of(const Pass *pass, i64 number) {
    i64 run = 0;
    for (i64 left = pass->run_count; left > 1; left -= left / 2)
        run += pass->first_numbers[run + left / 2] <= number ? left / 2 : 0;
    return run;
}

/* Under the lock: fills the env ids and positions of the next valid anchors. Gives their count. */
int continue_pass(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Index index = self->store.index;
    const View view = current_view(&self->store, array_data(arguments[0]), NULL);
    Pass *pass = array_data(arguments[1]);
    i64 *envs = array_data(arguments[2]);
    i64 *positions = array_data(arguments[3]);
    i64 wanted = least(array_size(arguments[3]), INT_MAX);
    i64 found = 0;
    for (i64 more; (more = next_numbers(pass, positions + found, wanted - found));) {
        for (i64 at = found, stop = found + more; at < stop; at++) {
            i64 number = positions[at];
            i64 run = run_of(pass, number);
            envs[found] = pass->envs[run];
            positions[found] = pass->first_positions[run] + number - pass->first_numbers[run];
            found += is_anchor(&view, &index, envs[found], positions[found]);
        }
    }
    return found;
}
