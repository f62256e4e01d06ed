"""Every operation of ReplayBuffer as a state machine, which shrinks a failure to a few calls."""

from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.replay.test_combinations import CHECKPOINTS, LAYOUTS, OPERATIONS, some_pair, some_window

RANDOMS = st.integers(0, 10**6).map(Random)


class ReplayMachine(RuleBasedStateMachine):
    @initialize(layout=st.sampled_from([*LAYOUTS, None]), random=RANDOMS)
    def build(self, layout, random):
        self.pair = some_pair(random, layout)
        self.windows = [some_window(random, self.pair.envs, layout) for _ in range(6)]

    @rule(random=RANDOMS, count=st.integers(1, 4))
    def add_batches(self, random, count):
        for _ in range(count):
            self.pair.add_batch(random)

    @rule(random=RANDOMS, name=st.sampled_from([*OPERATIONS, *CHECKPOINTS]))
    def operate(self, random, name):
        getattr(self.pair, name)(random)

    @rule(index=st.integers(0, 5), batch_size=st.integers(1, 4))
    def sample(self, index, batch_size):
        self.pair.check_samples(self.windows[index], batch_size)

    @rule(random=RANDOMS)
    def list_and_draw_episodes(self, random):
        self.pair.check_episodes(random)

    @rule()
    def gather_all(self):
        self.pair.check_contents()


def test_buffer_agrees_with_the_model(engine_name):
    examples = settings.default.max_examples // 5
    run_state_machine_as_test(ReplayMachine, settings=settings(max_examples=examples))
