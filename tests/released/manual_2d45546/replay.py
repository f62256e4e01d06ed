import numpy as np

from alfbuf import ReplayBuffer, TensorSpec
from alfbuf.replay import Selector, Slot


class Fresh(Selector):
    def slots(self):
        return {"draws": Slot(TensorSpec((), "int64"), per_row=True)}  # 0 in each new row

    def draw(self, anchors, size, rng):
        env_ids, positions = anchors.all()
        draws, slots = anchors.state["draws"], positions % anchors.max_length
        chances = 0.5 ** draws[env_ids, slots].clip(max=100)
        chances /= chances.sum()
        chosen = rng.choice(anchors.count, size, p=chances)
        np.add.at(draws, (env_ids[chosen], slots[chosen]), 1)
        return env_ids[chosen], positions[chosen], chances[chosen]


buffer = ReplayBuffer(TensorSpec(()), 1, 100, selector=Fresh())
buffer.extend(np.zeros((1, 100)))
assert buffer.get_batch(8)[0].shape == (8,)
