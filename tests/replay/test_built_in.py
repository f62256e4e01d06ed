"""Only registered parts count as built in, and only those are ever built from a file."""

import dataclasses
import inspect

import gin
import pytest

import alfbuf
import alfbuf.experiments  # which registers the parts with gin
from alfbuf import ReplayBuffer, TensorSpec, replay
from alfbuf.errors import FieldError
from alfbuf.replay import Chunk, FrameStack, NStep, Prioritized, part
from alfbuf.replay.part import Part, describe, is_built_in, rebuild

EXPORTED = [getattr(replay, name) for name in replay.__all__]
EXPORTED_PARTS = {cls for cls in EXPORTED if issubclass(cls, Part) and not inspect.isabstract(cls)}


def test_the_exported_parts_are_those_that_are_registered():
    assert set(part._BUILT_IN_PARTS.values()) == EXPORTED_PARTS
    assert all(dataclasses.is_dataclass(cls) for cls in EXPORTED_PARTS)


@pytest.mark.parametrize("selector", ["alfbuf.NStep", "some_scope/alfbuf.NStep"])
def test_gins_subclass_counts_as_the_part(selector):
    generated = gin.get_configurable(selector)
    assert generated is not NStep
    assert is_built_in(generated)
    assert describe(generated(3, 0.5)) == {"part": "NStep", "with": {"n": 3, "gamma": 0.5}}


@pytest.mark.parametrize("module", [__name__, Prioritized.__module__])
@pytest.mark.parametrize("name", ["Mine", "Prioritized"])
@pytest.mark.parametrize("is_over_gins", [False, True])
def test_a_users_subclass_is_code_whatever_its_name(module, name, is_over_gins, tmp_path):
    base = gin.get_configurable("alfbuf.Prioritized") if is_over_gins else Prioritized
    mine = type(base)(name, (base,), {"__module__": module, "note": None})
    assert not is_built_in(mine)

    selector = mine.__new__(mine)  # Calling it would let gin's metaclass choose the class.
    selector.__init__()
    selector.note = "A built-in part would refuse this attribute."
    ReplayBuffer(TensorSpec(()), 1, 4, selector=selector).save(tmp_path / "file")
    with pytest.raises(ValueError, match=r"your own code.*pass selector="):
        alfbuf.load(tmp_path / "file")


def test_gins_subclass_of_a_users_part_is_not_built_in():
    class MyNStep(NStep):
        pass

    assert not is_built_in(gin.external_configurable(MyNStep, module="tests.replay"))


@pytest.mark.parametrize("name", ["Part", "Wrapper", "EngineSelector", "Scaler", "Unregistered"])
def test_no_other_class_is_rebuilt(name):
    class Unregistered(Prioritized):
        pass

    with pytest.raises(KeyError, match=name):
        rebuild({"part": name, "with": {}})


@pytest.mark.parametrize("field", [None, "", 3])
@pytest.mark.parametrize("make", [lambda f: FrameStack(f, 2), lambda f: Chunk(f, [0])])
def test_a_field_must_be_a_path(make, field):
    with pytest.raises(FieldError, match="field: expected a path"):
        make(field)
