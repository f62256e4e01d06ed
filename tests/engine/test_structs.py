"""Python and the C headers agree on the layout of each struct, and on each shared constant."""

import dataclasses
import gc
import os
import shutil
import subprocess
import sysconfig
import weakref
from pathlib import Path

import numpy as np
import pytest

from alfbuf.engine import interface, plan
from alfbuf.engine.native import instructions, structs
from alfbuf.engine.native.preparing import NativePlan
from alfbuf.store import byte_ring, index, runtime, writers

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="there is no compiler")

MIRRORS = [
    *(value for value in vars(structs).values() if dataclasses.is_dataclass(value)),
    plan.AnchorRule,
    instructions.Instruction,
]

# The constants that have the same name in a Python module as in C.
CONSTANTS = {
    interface: """
        DONE REFUSED BUSY FULL EMPTY HELD_BACK ENDED BUSY_BUT_COUNTED
        LIMITED COUNTED TIME_AXIS NO_OVERWRITE CONVERTED WHOLE_EPISODE REDRAW MUST_FIT KEYED
        IS_REAL IS_LEARNED IS_FIRST IS_LAST ENDS_TERMINATED IS_CLOSED IS_RELABELLED STRATEGY_SHIFT
        LENGTHS FIRSTS
    """,
    plan: "MOST_SHARES FUTURE FINAL ANY_STEP BY_USER",
    instructions: "COPY SUM DISCOUNT IS_PAD SCALE FROM_HERE FROM_STEPS FROM_GOAL",
    structs: "MOST_LEVELS FIXED COMPRESSED RAGGED TEXT VIDEO BFLOAT16_KIND NO_SETTING",
    index: """
        OLDEST NEXT EPISODE OPENED_AT PHASE CURSORS CLOSED OPEN ENDING RESTART
        EPISODE_MASK DROPPED CUT START_MASK
    """,
    runtime: """
        STOPS QUEUE_CLOSED LOADS LEASES_IN_USE NEWEST_CLAIM LEASES_WITHHELD HAS_DROPS IS_INHERITED
        LEASES FANOUT WEIGHTED_CACHES UNWEIGHTED_CACHES CACHE_HEADER LOGGED_DROPS
    """,
    writers: "ANYONE",
    byte_ring: "STALE",
}


def compiler_errors(source, *options):
    """Returns what gcc says if it cannot compile some C, and else an empty string."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = ["gcc", "-xc", "-fsyntax-only", *options, "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, env=environment)
    return done.stderr if done.returncode else ""


def failures_of(conditions):
    """Returns the compiler's errors for those conditions that are false in the engine's C."""
    lines = [f'#include "{Path(structs.__file__).with_name("write.h")}"']
    lines += [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    return compiler_errors("\n".join(lines), f"-I{sysconfig.get_path('include')}")


def type_condition(field, dtype):
    """Returns the condition that a C expression has the type that `dtype` stands for."""
    if dtype == structs.ADDRESS:
        return f"__builtin_classify_type({field}) == __builtin_classify_type((void *)0)"
    if dtype.names:
        return f"sizeof {field} == {dtype.itemsize}"
    c_type = "double" if dtype.base == np.float64 else "i64"
    c_type += "".join(f"[{length}]" for length in dtype.shape)
    return f"__builtin_types_compatible_p(__typeof__({field}), {c_type})"


def layout_conditions(name, dtype):
    """Yields the conditions that the C struct `name` has the fields of a structured dtype."""
    yield f"sizeof({name}) == {dtype.itemsize}"
    for field, (field_dtype, offset) in dtype.fields.items():
        yield f"offsetof({name}, {field}) == {offset}"
        yield type_condition(f"(({name} *)0)->{field}", field_dtype)


@needs_gcc
def test_each_mirror_has_the_layout_of_its_struct():
    conditions = []
    for mirror in MIRRORS:
        conditions += layout_conditions(mirror.__name__, structs.dtype_of(mirror))
    assert structs.Store in MIRRORS
    assert failures_of(conditions) == ""


@needs_gcc
@pytest.mark.parametrize(
    "fields",
    [
        pytest.param([("high", "i8"), ("low", "i8")], id="swapped"),
        pytest.param([("low", "i8")], id="missing"),
        pytest.param([("low", "i8"), ("high", "f8")], id="a float"),
        pytest.param([("low", "i8"), ("high", structs.ADDRESS)], id="a pointer"),
    ],
)
def test_a_wrong_mirror_is_found(fields):
    errors = failures_of(layout_conditions("Interval", np.dtype(fields)))
    assert "static assertion failed" in errors


@needs_gcc
def test_constants_have_the_same_values():
    conditions = [
        f"{name} == {getattr(module, name)}"
        for module, names in CONSTANTS.items()
        for name in names.split()
    ]
    assert failures_of(conditions) == ""


@needs_gcc
def test_python_indexes_anchor_infos_and_row_infos_by_their_fields():
    word_offsets = {
        "sizeof(AnchorInfo)": interface.ANCHOR_INFO_WORDS,
        "offsetof(AnchorInfo, env)": interface.ENV,
        "offsetof(AnchorInfo, position)": interface.POSITION,
        "offsetof(AnchorInfo, probability)": interface.PROBABILITY,
        "offsetof(AnchorInfo, weight)": interface.WEIGHT,
        "offsetof(AnchorInfo, seed)": interface.SEED,
        "sizeof(RowInfo)": interface.ROW_INFO_WORDS,
        "offsetof(RowInfo, env)": interface.ENV,
        "offsetof(RowInfo, position)": interface.POSITION,
        "offsetof(RowInfo, to_first)": interface.TO_FIRST,
        "offsetof(RowInfo, to_last)": interface.TO_LAST,
        "offsetof(RowInfo, steps_left)": interface.STEPS_LEFT,
        "offsetof(RowInfo, flags)": interface.ROW_FLAGS,
        "offsetof(RowInfo, to_goal)": interface.TO_GOAL,
        "offsetof(RowInfo, edits)": interface.EDITS,
    }
    assert failures_of(f"{offset} == 8 * {word}" for offset, word in word_offsets.items()) == ""


@needs_gcc
def test_the_c_indexes_named_tuples_by_their_fields():
    indices = {
        "SETTING_OWNER": plan.Setting._fields.index("owner"),
        "SETTING_NAME": plan.Setting._fields.index("name"),
        "PREPARED_PLAN_CODE": interface.PreparedPlan._fields.index("code"),
        "NATIVE_PLAN_ADDRESS": NativePlan._fields.index("address"),
        "NATIVE_PLAN_SETTINGS": NativePlan._fields.index("settings"),
    }
    assert failures_of(f"{name} == {value}" for name, value in indices.items()) == ""


def test_a_packer_keeps_alive_what_its_structs_point_to():
    array = np.zeros(3)
    reference = weakref.ref(array)
    packer = structs.Packer()
    packed = packer.pack(structs.Column, [structs.Column(base=array, row_bytes=8)])
    assert packed.view(np.int64).tolist() == [array.ctypes.data, 0, 0, 8]
    del array
    gc.collect()
    assert reference() is not None
    del packer
    assert reference() is None
