"""What a buffer holds, as plain lists."""

import torch

from alfbuf import nest
from alfbuf.replay import NStep

# For a buffer whose transitions are to be listed.
ONE_STEP = {"transforms": [NStep(1, 0.5)], "seed": 0, "progress": False}


def column(buffer, path):
    start = int(buffer.get_earliest_position()[0])
    values = buffer.get_field(path, 0, torch.arange(start, start + len(buffer)))
    return values if isinstance(values, list) else values.tolist()


def paths(buffer):
    return {path for path, _ in nest.flatten_with_path(buffer.data_spec)}


def begins(buffer):
    return buffer.get_episode_begin_position(torch.arange(len(buffer)), 0).unique().tolist()


def rows_with(buffer, flag):
    return [row for row, is_set in enumerate(column(buffer, flag)) if is_set]


def transitions(buffer, leaf=None):
    """For each observation that can be drawn, the next one, or None after a termination."""
    batch, _ = buffer.get_batch(2000)
    pair = (
        batch[key][leaf] if leaf is not None else batch[key]
        for key in ("observation", "next_observation")
    )
    before, after = (values.reshape(2000, -1)[:, 0].tolist() for values in pair)
    goes_on = batch["discount"].tolist()
    return {a: b if on else None for a, b, on in zip(before, after, goes_on, strict=True)}
