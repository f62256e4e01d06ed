from collections import namedtuple

TimeStep, LAST = namedtuple("TimeStep", "step_type observation reward discount"), 2


def as_row(time_step, action, following):
    ends = following.step_type == LAST
    return dict(
        observation=time_step.observation,
        action=action,
        reward=following.reward,
        terminated=ends & (following.discount == 0),
        truncated=ends & (following.discount != 0),
    )


assert as_row(TimeStep(0, 10, 0, 1), 0, TimeStep(LAST, 11, 1, 1))["truncated"]  # a time limit
