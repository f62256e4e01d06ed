import contextlib
import json

import gin
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from alfbuf.experiments import OnPolicy, load_config, make_env
from tests.experiments.runs import assert_refused, checkpoint, params, shrunk
from tests.experiments.test_shipped import NAMES


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", ""])
def test_a_device_that_cannot_be_used_is_refused(alfbuf, tmp_path, device):
    assert_refused(alfbuf("train", *params(f"train.device={device!r}")), "train.device")
    assert not (tmp_path / "runs").exists()


class OnOneDevice(TorchDispatchMode):
    """Makes "meta" as strict as a GPU about mixing devices, and reads each of its values as 1."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        if any(each.is_meta for each in tensors):
            if function is torch.ops.aten._local_scalar_dense.default:
                return torch.ones((), dtype=tensors[0].dtype).item()
            if function is torch.ops.aten._to_copy.default and str(options.get("device")) == "cpu":
                return torch.ones_like(tensors[0], device="cpu")
            if function is torch.ops.aten.copy_.default:
                return tensors[0]
            assert all(each.is_meta or each.ndim == 0 for each in tensors), function
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", ["dqn_pixels", "her_bitflip", "sac_demonstrations"])
def test_on_meta_the_agent_and_its_batches_move_and_the_actor_stays(tmp_path, name):
    flags = [*shrunk(name), *params("OffPolicy.selector=None")]
    if name == "sac_demonstrations":
        flags += params("OffPolicy.transforms=[@Normalize(), @NStep()]")
    load_config(name, bindings=[flag.partition("=")[2] for flag in flags])
    learner = gin.get_bindings("train")["learner"](make_env())
    # Unlike a move to a GPU, one to "meta" makes new parameters, unless torch is told to swap.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        learner.move_to(torch.device("meta"))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    learner.agent.optimizer.param_groups[0]["fused"] = False  # which "meta" lacks
    with OnOneDevice():
        learner.prepare(tmp_path, single_process=True)
        learner.start(seed=0)
        while learner.updates < 10:
            learner.step()
        policies = learner.host_policy(greedy=True), learner.experience._actors.policy
    assert all(each["exp_avg"].is_meta for each in learner.agent.optimizer.state.values())
    assert all(each.is_cpu for policy in policies for each in policy.state_dict().values())
    assert learner.experience.buffer.device.type == "cpu"


def test_ppo_learns_the_same_when_a_copy_of_its_policy_acts():
    def learn(device):
        load_config("ppo_cartpole", bindings=["OnPolicy.horizon=8", "PPO.learning_rate=0.05"])
        torch.manual_seed(0)
        with contextlib.closing(OnPolicy(make_env())) as learner:
            learner.move_to(device)
            learner.start(seed=0)
            metrics = [learner.step() for _ in range(3)]
            return metrics, learner._sampler.policy.network is learner.agent.actor

    (direct, is_own), (copied, is_own_too) = (
        learn(torch.device("cpu")),
        learn(torch.device("cpu", 0)),
    )
    assert direct == copied
    assert (is_own, is_own_too) == (True, False)


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_run_moves_from_a_gpu_to_the_host_and_back(alfbuf, name):
    steps = updates = 0
    for device in ("cuda", "cpu", "cuda"):
        flags = params(f"train.device={device!r}", f"train.max_steps={steps + 200}")
        result = alfbuf("train", name, "--root_dir=run", *shrunk(name), *flags)
        assert result.status == 0, result.err
        summary = json.loads(result.out)
        assert summary["updates"] > updates
        steps, updates = summary["env_steps"], summary["updates"]
        weights = [value for key, value in checkpoint("run").items() if key.endswith(".weight")]
        assert {weight.device.type for weight in weights} == {device}
    assert json.loads(alfbuf("eval", "run").out)["eval_return"] == summary["eval_return"]
