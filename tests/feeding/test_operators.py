"""ALFBUF_TEST_BACKEND=inductor runs these through torch's default compiler, which takes longer."""

import collections
import copy
import dataclasses
import os

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from alfbuf import DataBuffer, Queue, ReplayBuffer, TensorSpec, errors, nest
from alfbuf.data import compilable
from alfbuf.replay import NStep, Prioritized
from tests.feeding.steps import SPEC, STEP, counting

BACKEND = os.environ.get("ALFBUF_TEST_BACKEND", "aot_eager")

Pair = collections.namedtuple("Pair", "right left")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": BACKEND} | options)


def test_each_draw_is_new_and_none_is_merged_or_dropped():
    def step(buffer):
        first = buffer.get_batch(8)[0]["x"]
        buffer.get_batch(8)
        return first + 1, buffer.get_batch(8)[0]["x"] + 1

    view = compilable(counting(99, seed=0))
    twin = counting(99, seed=0)
    fast = compiled(step)
    drawn = [tuple(x.tolist()) for _ in range(3) for x in fast(view)]
    assert drawn == [tuple(x.tolist()) for _ in range(3) for x in step(twin)]
    assert len(set(drawn)) == 6


def test_adds_and_draws_keep_their_order_across_views():
    buffer = counting(0, max_length=1)
    writer = compilable(buffer)
    reader = compilable(buffer)

    @compiled
    def step(x):
        writer.add_batch({"x": x})
        first = reader.get_batch(1)[0]["x"]
        x += 1
        writer.add_batch({"x": x})
        writer.add_batch({"x": x})
        second = reader.get_batch(1)[0]["x"]
        writer.extend({"x": x[None] * 100})
        return second, first

    for start in (1, 5):
        assert [x.item() for x in step(torch.tensor([start]))] == [start + 1, start]
    assert (buffer.get_current_position().item(), buffer.get_field("x", 0, 7).item()) == (8, 600)


def test_a_whole_training_step_is_one_graph():
    def step(buffer, weight, x):
        buffer.add_batch({"x": x})
        batch, info = buffer.get_batch(8)
        weight -= 0.01 * torch.func.grad(lambda w: (w * batch["x"] - 1).square().mean())(weight)
        buffer.update_priority(info.env_ids, info.positions, (weight * batch["x"] - 1).abs())

    ours, twin = (counting(0, selector=Prioritized(), seed=0) for _ in range(2))
    view = compilable(ours)
    fast = compiled(step)
    weights = [torch.zeros(()), torch.zeros(())]
    for x in range(1, 6):
        fast(view, weights[0], torch.tensor([x]))
        step(twin, weights[1], torch.tensor([x]))
    assert weights[0] > 0
    torch.testing.assert_close([weights[0], ours.state_dict()], [weights[1], twin.state_dict()])


def test_backward_uses_the_batch_of_the_forward_pass_and_draws_no_other():
    def loss(buffer, weight):
        batch, info = buffer.get_batch(8)
        error = (weight * batch["x"]).sin()
        buffer.update_priority(info.env_ids, info.positions, error.abs())
        return (info.importance_weights * error).sum()

    ours, twin = (counting(20, selector=Prioritized(), seed=0) for _ in range(2))
    view = compilable(ours)
    fast = compiled(loss)
    weight = torch.tensor(0.1, requires_grad=True)
    for _ in range(3):
        gradients = [
            torch.autograd.grad(run(on, weight) + run(on, weight), weight)
            for run, on in [(fast, view), (loss, twin)]
        ]
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"batch_length": 3, "boundary": "pad", "burn_in": 1, "groups": 2}]
)
def test_episodes_transforms_and_every_container(options):
    observation = {"b": Pair(TensorSpec((2,)), TensorSpec((), torch.uint8)), "a": [SPEC["x"]]}

    def make():
        parts = {"selector": Prioritized(), "transforms": [NStep(2, 0.5)], "episodes": "same_step"}
        return ReplayBuffer(STEP | {"observation": observation}, 2, 16, seed=0, **parts)

    def step(buffer, row, final):
        ids = torch.tensor([1, 0])
        buffer.add_batch(row, ids, final_observation=final, priorities=row["reward"].abs())
        batch, info = buffer.get_batch(4, **options)
        return with_traced_shape(batch), info

    def with_traced_shape(batch):
        # The compiler computes these shapes from what the operator promised.
        return {**batch, "reward": batch["reward"] + torch.zeros(batch["reward"].shape)}

    def filled(spec, value):
        return nest.map_structure(lambda leaf: leaf.constant(value, (2,)), spec)

    view = compilable(make())
    twin = make()
    fast = compiled(step)
    for time in range(1, 6):
        row = filled(twin.data_spec, 0) | {"observation": filled(observation, time)}
        row |= {"reward": torch.tensor([time, -2.0]), "truncated": torch.tensor([True, time == 1])}
        ours, theirs = (
            run(on, row, filled(observation, 50)) for run, on in [(fast, view), (step, twin)]
        )
        nest.assert_same_structure(ours[0], theirs[0])
        torch.testing.assert_close(ours[0], theirs[0])
        torch.testing.assert_close(dataclasses.asdict(ours[1]), dataclasses.asdict(theirs[1]))


@pytest.mark.parametrize("window", [(None, "cross", 0, None), (2, "cross", 1, 2)])
def test_the_traced_outputs_are_those_of_a_real_draw(window):
    view = compilable(counting(8, 2))
    arguments = (torch.zeros(1), view._buffer_number, view._format_json, 4, *window)
    torch.library.opcheck(view._get_batch, arguments, test_utils="test_faketensor")


def test_one_graph_serves_other_buffers_and_batch_sizes():
    counter = CompileCounterWithBackend(BACKEND)
    draw = compiled(lambda view, n: view.get_batch(n)[0]["x"] + 1, backend=counter, dynamic=True)
    for size in (2, 3, 4):
        assert draw(compilable(counting(1, base=size)), size).tolist() == [size + 1] * size
    assert counter.frame_count == 1


def test_a_model_with_a_data_buffer_and_its_copy():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.buffer = DataBuffer(TensorSpec(()), 1)
            self.view = compilable(self.buffer)

        def forward(self, x):
            self.view.add_batch(x * 2)
            return self.view.get_batch(2)

    model = Model()
    other = copy.deepcopy(model)
    assert compiled(model)(torch.ones(1, requires_grad=True)).tolist() == [2, 2]
    assert compiled(other)(torch.zeros(1, requires_grad=True)).tolist() == [0, 0]
    assert (model.buffer.get_all().item(), other.buffer.get_all().item()) == (2, 0)


def test_errors_of_the_buffer_come_through():
    view = compilable(counting(0))
    with pytest.raises(errors.NotEnoughDataError):
        compiled(lambda: view.get_batch(1)[0])()
    with pytest.raises(errors.ShapeError, match="'x'"):
        compiled(lambda x: view.add_batch({"x": x}))(torch.tensor([1, 2]))
    with pytest.raises(errors.StructureError, match=r"keys \['x'\]"):
        view.add_batch({"x": [1], "y": [2]})
    with pytest.raises(errors.InvalidValueError, match="same_step"):
        view.add_batch({"x": [1]}, final_observation=[1])
    assert len(view.buffer) == 0
    with pytest.raises(errors.InvalidValueError, match="only a batch_size"):
        compilable(DataBuffer(SPEC, 2)).get_batch(1, 2)
    with pytest.raises(errors.InvalidValueError, match="got a Queue"):
        compilable(Queue(SPEC, 2))


def weighted_draw(view):
    """A loss whose value and gradient at a weight of 1 are both the number that was drawn."""
    return lambda weight: (weight * view.get_batch(1)[0]["x"]).sum()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_checkpointing_cannot_take_the_gradient_of_another_batch(wrap, use_reentrant):
    loss_of = weighted_draw(compilable(counting(99, seed=0)))
    weight = torch.ones(1, requires_grad=True)
    loss = wrap(lambda weight: checkpoint(loss_of, weight, use_reentrant=use_reentrant))(weight)
    with pytest.raises(errors.UnsupportedError, match="outside the checkpointed function"):
        loss.backward()
    assert weight.grad is None


def test_checkpointing_cannot_add_a_row_twice():
    def loss_of(weight):
        view.add_batch({"x": torch.tensor([7])})
        return (weight * weight).sum()

    view = compilable(counting(0))
    loss = checkpoint(loss_of, torch.ones(1, requires_grad=True), use_reentrant=False)
    with pytest.raises(errors.UnsupportedError, match="add_batch was called in a backward pass"):
        loss.backward()
    assert len(view.buffer) == 1


def test_vmap_is_refused_and_grad_works():
    loss_of = weighted_draw(compilable(counting(99, base=1, seed=0)))
    mapped = torch.vmap(loss_of, randomness="different")
    with pytest.raises(errors.UnsupportedError, match="under vmap"):
        mapped(torch.ones(3))
    with pytest.raises(RuntimeError, match="under vmap"):  # the compiler wraps our error
        compiled(mapped)(torch.ones(3))
    gradient, loss = torch.func.grad_and_value(loss_of)(torch.ones(1))
    assert gradient.item() == loss.item() > 0


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"batch_size": 2**70}, "batch_size"),
        ({"batch_size": float("nan")}, "batch_size"),
        ({"batch_size": 2, "batch_length": 2**70}, "batch_length"),
        ({"batch_size": 2, "groups": 1.5}, "groups"),
    ],
)
def test_a_bad_size_is_named(arguments, name):
    with pytest.raises(errors.InvalidValueError, match=name):
        compilable(counting(4)).get_batch(**arguments)


def test_a_compiled_loss_draws_and_adds_once_and_has_its_own_batchs_gradient():
    def loss_of(weight):
        loss = weighted_draw(view)(weight)
        view.add_batch({"x": torch.tensor([7])})
        return loss

    view = compilable(counting(99, base=1, seed=0, max_length=200))
    weight = torch.ones(1, requires_grad=True)
    loss = compiled(loss_of)(weight)
    loss.backward()
    assert weight.grad.item() == loss.item() > 0
    assert len(view.buffer) == 100
