/* Sum trees, one for each env, laid out as protocol.tree_levels says.
 *
 * A parent is always added up again from its children, so rounding errors never pile up. A batch
 * moves one level at a time, so that its cache misses overlap. */
#include "core.h"

enum { FANOUT = 8, MAX_LEVELS = 24 };

typedef struct {
    double *nodes;
    int64_t envs, max_length, size; /* size: nodes in one env's tree */
    int64_t offsets[MAX_LEVELS];    /* of each level, from the leaves to the root */
    int root_level;
} Forest;

static bool open_forest(Forest *forest, Loans *loans, PyObject *array, int64_t max_length) {
    Py_ssize_t count;
    if (!(forest->nodes = borrow(loans, array, 'f', WRITE, &count))) return false;
    if (1 <= max_length && max_length <= count) {
        int level = 0;
        int64_t offset = 0;
        for (int64_t width = max_length; width > 1; level++) {
            forest->offsets[level] = offset;
            width = (width + FANOUT - 1) / FANOUT;
            offset += width * FANOUT;
        }
        forest->offsets[forest->root_level = level] = offset;
        forest->size = offset + FANOUT;
        forest->envs = count / forest->size;
        forest->max_length = max_length;
        if (count % forest->size == 0) return true;
    }
    PyErr_SetString(PyExc_ValueError, "the trees do not have the size that max_length needs");
    return false;
}

static double *node(const Forest *forest, int64_t env, int level, int64_t index) {
    return forest->nodes + env * forest->size + forest->offsets[level] + index;
}

typedef struct {
    int64_t env, index;
    double target;
} Walk;

static void set_all(const Forest *forest, Walk *walks, const double *weights, Py_ssize_t count) {
    for (Py_ssize_t at = 0; at < count; at++)
        *node(forest, walks[at].env, 0, walks[at].index) = weights[at];
    for (int level = 0; level < forest->root_level; level++) {
        Py_ssize_t kept = 0;
        for (Py_ssize_t at = 0; at < count; at++) {
            Walk parent = {walks[at].env, walks[at].index / FANOUT};
            if (kept && walks[kept - 1].env == parent.env && walks[kept - 1].index == parent.index)
                continue;
            walks[kept++] = parent;
            const double *children = node(forest, parent.env, level, parent.index * FANOUT);
            double sum = 0;
            for (int child = 0; child < FANOUT; child++) sum += children[child];
            *node(forest, parent.env, level + 1, parent.index) = sum;
        }
        count = kept;
    }
}

PyObject *tree_set(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tree_array, *row_array, *weight_array;
    long long max_length;
    if (!PyArg_ParseTuple(args, "OLOO", &tree_array, &max_length, &row_array, &weight_array))
        return NULL;
    Loans loans = {.count = 0};
    Forest forest;
    Py_ssize_t count, weight_count;
    const int64_t *rows;
    const double *weights;
    if (open_forest(&forest, &loans, tree_array, max_length) &&
        (rows = borrow(&loans, row_array, 'i', READ, &count)) &&
        (weights = borrow(&loans, weight_array, 'f', READ, &weight_count))) {
        Walk *walks = PyMem_Malloc(count * sizeof *walks);
        bool fits = walks && count == weight_count;
        for (Py_ssize_t at = 0; fits && at < count; at++) {
            uint64_t row = rows[at], env = quotient(row, max_length);
            walks[at] = (Walk){env, row - env * max_length};
            fits = env < (uint64_t)forest.envs;
        }
        if (fits)
            set_all(&forest, walks, weights, count);
        else if (walks)
            PyErr_SetString(PyExc_IndexError, "expected rows in range, with one weight each");
        else
            PyErr_NoMemory();
        PyMem_Free(walks);
    }
    give_back(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Moves a walk to the child that holds its target. Rounding can carry the target past them all;
 * it then takes the last child that has weight, so that an empty slot is never found. */
static void descend(const Forest *forest, int level, Walk *walk) {
    const double *children = node(forest, walk->env, level, walk->index * FANOUT);
    double before[FANOUT + 1] = {0};
    int chosen = 0;
    for (int child = 0; child < FANOUT; child++) {
        before[child + 1] = before[child] + children[child];
        chosen += before[child + 1] <= walk->target;
    }
    while (chosen == FANOUT || (chosen > 0 && !(children[chosen] > 0))) chosen--;
    walk->target -= before[chosen];
    walk->index = walk->index * FANOUT + chosen;
    /* Only a damaged tree has weight in the padding at the end of a level. */
    if (walk->index > (forest->max_length - 1) >> (3 * level)) walk->index = 0;
    if (level) __builtin_prefetch(node(forest, walk->env, level - 1, walk->index * FANOUT));
}

/* Takes one walk to a leaf for each fraction. Returns the total weight. */
static double find_all(const Forest *forest, const double *fractions, Py_ssize_t count, Walk *walks,
                       double *before) {
    double total = 0;
    int64_t envs = 0; /* up to the last that has weight */
    for (int64_t env = 0; env < forest->envs; env++) {
        double weight = *node(forest, env, forest->root_level, 0);
        before[env] = total;
        total += weight;
        if (weight > 0) envs = env + 1;
    }
    if (!envs) return 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        double target = fractions[at] * total;
        int64_t env = 0;
        for (int64_t left = envs; left > 1; left -= left / 2)
            env += before[env + left / 2] <= target ? left / 2 : 0;
        walks[at] = (Walk){env, 0, target - before[env]};
    }
    for (int level = forest->root_level - 1; level >= 0; level--)
        for (Py_ssize_t at = 0; at < count; at++) descend(forest, level, &walks[at]);
    return total;
}

PyObject *tree_find(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tree_array, *low_array, *fraction_array, *out_array, *share_array, *result = NULL;
    long long first_env, max_length;
    if (!PyArg_ParseTuple(args, "OOLLOOO", &tree_array, &low_array, &first_env, &max_length,
                          &fraction_array, &out_array, &share_array))
        return NULL;
    Loans loans = {.count = 0};
    Forest forest;
    Py_ssize_t envs, count, out_count, share_count;
    const int64_t *low;
    const double *fractions;
    int64_t *out;
    double *shares;
    if (open_forest(&forest, &loans, tree_array, max_length) &&
        (low = borrow(&loans, low_array, 'i', READ, &envs)) &&
        (fractions = borrow(&loans, fraction_array, 'f', READ, &count)) &&
        (out = borrow(&loans, out_array, 'i', WRITE, &out_count)) &&
        (shares = borrow(&loans, share_array, 'f', WRITE, &share_count))) {
        Walk *walks = PyMem_Malloc(count * sizeof *walks);
        double *before = PyMem_Malloc(forest.envs * sizeof *before);
        if (!walks || !before) {
            PyErr_NoMemory();
        } else if (envs != forest.envs || out_count != 3 * count || share_count != count) {
            PyErr_SetString(PyExc_ValueError, "the sizes do not match");
        } else {
            double total = find_all(&forest, fractions, count, walks, before);
            for (Py_ssize_t at = 0; total != 0 && at < count; at++) {
                uint64_t env = walks[at].env, slot = walks[at].index;
                uint64_t ahead = slot - modulo(low[env], max_length);
                out[at] = env + first_env;
                out[count + at] = low[env] + ahead + (ahead > slot ? max_length : 0);
                out[2 * count + at] = (env + first_env) * max_length + slot;
                shares[at] = *node(&forest, env, 0, slot) / total;
            }
            result = PyFloat_FromDouble(total);
        }
        PyMem_Free(walks);
        PyMem_Free(before);
    }
    give_back(&loans);
    return result;
}
