import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alfbuf import BoundedTensorSpec, ReplayBuffer, TensorSpec
from alfbuf.envs import spec_from_space, step_spec
from alfbuf.errors import DTypeError, FieldError, InvalidValueError


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Box(0, 255, (8, 8), np.uint8), BoundedTensorSpec((8, 8), torch.uint8, 0, 255)),
        (spaces.Box(0, 1, (2,), bool), BoundedTensorSpec((2,), torch.bool, False, True)),
        (spaces.Box(-1, 1, (), np.float16), BoundedTensorSpec((), torch.float16, -1, 1)),
        (
            spaces.Box(np.array([0, -np.inf]), np.array([1, 2.0]), dtype=np.float64),
            BoundedTensorSpec((2,), torch.float64, [0, -np.inf], [1, 2]),
        ),
        (spaces.Discrete(3, start=-1), BoundedTensorSpec((), torch.int64, -1, 1)),
        (
            spaces.MultiDiscrete([2, 5], np.int32, start=[0, 10]),
            BoundedTensorSpec((2,), torch.int32, [0, 10], [1, 14]),
        ),
        (spaces.MultiBinary([2, 3]), BoundedTensorSpec((2, 3), torch.int8, 0, 1)),
    ],
)
def test_a_leaf_keeps_its_shape_dtype_and_bounds(space, spec):
    assert spec_from_space(space) == spec


def test_containers_become_dicts_and_tuples():
    coin = spaces.Discrete(2)
    spec = BoundedTensorSpec((), torch.int64, 0, 1)
    space = spaces.Dict(a=coin, b=spaces.Tuple([coin, spaces.Dict(c=coin)]))
    assert spec_from_space(space) == {"a": spec, "b": (spec, {"c": spec})}


@pytest.mark.parametrize(
    "space",
    [spaces.Graph(spaces.Discrete(2), None), spaces.OneOf([spaces.Discrete(2)])],
)
def test_a_space_without_a_fixed_shape_is_refused_by_name(space):
    with pytest.raises(InvalidValueError, match=rf"'goal\.1' is {type(space).__name__}"):
        spec_from_space(spaces.Dict(goal=spaces.Tuple([spaces.Discrete(2), space])))


def test_a_single_and_a_vector_env_have_the_same_step_spec():
    expected = {
        "observation": BoundedTensorSpec((), torch.int64, 0, 15),
        "action": BoundedTensorSpec((), torch.int64, 0, 3),
        "reward": TensorSpec((), torch.float32),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }
    assert step_spec(gymnasium.make("FrozenLake-v1")) == expected
    assert step_spec(gymnasium.make_vec("FrozenLake-v1", 3)) == expected


def test_step_spec_refuses_what_is_not_an_env():
    with pytest.raises(InvalidValueError, match="got 'CartPole-v1'"):
        step_spec("CartPole-v1")


class Mission(gymnasium.Env):
    action_space = spaces.Tuple([spaces.Text(3), spaces.Discrete(2)])
    observation_space = spaces.Dict(
        {
            "pose": spaces.Box(-1e300, 2, (2,), np.float64),
            "goal": spaces.Dict(text=spaces.Text(5), cell=spaces.Discrete(3)),
            "camera.left": spaces.Box(0, 9, (4,), np.uint8),
            "cameras": spaces.Discrete(2),
        }
    )


def test_step_spec_leaves_fields_out_and_retypes_floats():
    exclude = ["observation.goal.text", "observation.camera", "action.0", "truncated"]
    spec = step_spec(Mission(), np.float16, exclude)
    coin = BoundedTensorSpec((), torch.int64, 0, 1)
    assert spec == {
        "observation": {
            "pose": BoundedTensorSpec((2,), torch.float16, -np.inf, 2),
            "goal": {"cell": BoundedTensorSpec((), torch.int64, 0, 2)},
            "cameras": coin,
        },
        "action": (coin,),
        "reward": TensorSpec((), torch.float16),
        "terminated": TensorSpec((), torch.bool),
    }
    ReplayBuffer(spec, 1)
    assert "action" not in step_spec(gymnasium.make("FrozenLake-v1"), exclude="action")


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"exclude": ["observation.gaol"]}, FieldError, r"observation\.gaol.*observation\.goal"),
        ({"exclude": [""]}, FieldError, "path"),
        ({"exclude": ["action", "observation"], "float_dtype": "int8"}, DTypeError, "floating"),
    ],
)
def test_step_spec_refuses_bad_options(options, error, match):
    with pytest.raises(error, match=match):
        step_spec(Mission(), **options)
