from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import Hindsight, Normalize, NStep, Scaler, Transform


def reached(achieved, desired):
    return achieved == desired


number, flag = TensorSpec(()), TensorSpec((), "bool")
goals = dict(achieved_goal=number, desired_goal=number)
spec = dict(observation=goals, reward=number, terminated=flag, truncated=flag)
seen = dict(achieved_goal=[0, 1, 2], desired_goal=[9, 9, 9])
episode = dict(observation=seen, reward=[0, 0, 0], terminated=[0, 0, 0], truncated=[0, 1, 0])

hindsight = Hindsight(reached, "final", fraction=1, terminated_fn=reached)
buffer = ReplayBuffer(spec, 1, episodes="next_step", transforms=[hindsight, NStep(1, 0.9)])
buffer.add_episode(episode)
batch, _ = buffer.read(0, [0, 1])
assert batch["observation"]["desired_goal"].tolist() == [2, 2]
assert batch["reward"].tolist() == [0, 1]

buffer = ReplayBuffer(spec, 1, episodes="next_step", transforms=[Normalize(), NStep(1, 0.9)])
scaler = Scaler(buffer)
buffer.add_episode(episode)
scaler.refresh(buffer)
assert scaler({"observation": {"desired_goal": 9}})["observation"]["desired_goal"] > 0

class Velocity(Transform):
    keeps_flags = True  # it never changes `terminated`

    def reach(self, episodes):
        return 1, 0

    def output_spec(self, spec, episodes):
        return spec | {"velocity": number}

    def bind(self, read, rows, rng):
        def read_with_velocity(path, offsets):
            if path != "velocity":
                return read(path, offsets)
            offsets, place = rows.clip(offsets), "observation.achieved_goal"
            return read(place, offsets) - read(place, offsets - 1)

        return read_with_velocity


buffer = ReplayBuffer(spec, 1, episodes="next_step", transforms=[Velocity()])
buffer.add_episode(episode)
assert buffer.read(0, [0, 1])[0]["velocity"].tolist() == [0, 1]
