"""The calls for batches that a `ReplayBuffer` and a `Reader` both have, made through a `Sampler`.

`ReplayBuffer`'s methods of the same names describe the arguments.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from alfbuf.buffers.passes import HandOver, Order, Pass, PassSource
from alfbuf.engine.batch_maker import BatchMaker, reshaped
from alfbuf.errors import NotEnoughDataError, UnsupportedError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.listing import NamedEpisodes
from alfbuf.replay.sampler import Sampler
from alfbuf.store.inputs import as_count, as_row_indices, as_timeout
from alfbuf.store.selection import Fields, as_fields
from alfbuf.store.tensors import refuse_backward_pass
from alfbuf.typing import Integers

Batch: TypeAlias = tuple[Nest, BatchInfo]


class ReadOptions(NamedTuple):
    """The arguments that say what is read at each anchor."""

    batch_length: int | None
    boundary: str
    burn_in: int
    fields: Fields


def output_spec(sampler: Sampler) -> Nest:
    return sampler.pipeline.finished_spec(sampler.output)


def get_batch(
    sampler: Sampler,
    batch_size: int,
    batch_length: int | None,
    boundary: str,
    burn_in: int,
    groups: int | None,
    fields: Fields,
    timeout: float | None,
) -> Batch:
    """Draws a batch. This is a learner's hot path, so it takes its options one by one."""
    if type(batch_size) is not int or batch_size < 1:
        batch_size = as_count("batch_size", batch_size)
    refuse_backward_pass("get_batch")
    maker = sampler.batch_maker(batch_length, boundary, burn_in, groups, fields)
    if timeout is not None:
        timeout = as_timeout(timeout)
    leaves, info = sampler.sample(maker, batch_size, timeout)
    return sampler.finish(maker, leaves), info


def read(sampler: Sampler, env_ids: Integers, positions: Integers, options: ReadOptions) -> Batch:
    """Reads the batch at a caller's anchors."""
    maker = _maker_for_given_anchors(sampler, options)
    env_ids, positions = as_row_indices(env_ids, positions)
    raw_batch = sampler.read(maker, env_ids.ravel(), positions.ravel())
    return sampler.hand_over(maker, reshaped(raw_batch, env_ids.shape))


def batches(
    source: PassSource,
    current_sampler: Callable[[], Sampler],
    order: Order,
    options: ReadOptions,
    episodes: NamedEpisodes | None,
    groups: None,
) -> Pass[Batch]:
    """Begins a pass over a buffer or a reader.

    Args:
        current_sampler: gives the source's sampler, which changes if its buffer moves.
    """
    if groups is not None:
        raise UnsupportedError(
            "a pass has no groups, since they would run out of anchors at different times: "
            "make one for each, with episodes="
        )
    options = options._replace(fields=as_fields(options.fields))
    bind = functools.partial(_bind, current_sampler, options)
    return Pass(source, bind, order, current_sampler().row_runs(episodes))


def can_sample(sampler: Sampler, batch_size: int, options: ReadOptions, groups: int | None) -> bool:
    try:
        maker = sampler.batch_maker(options.batch_length, options.boundary, options.burn_in, groups)
    except NotEnoughDataError:  # The window is longer than the ring.
        return False
    return sampler.can_sample(maker, as_count("batch_size", batch_size))


def _bind(
    current_sampler: Callable[[], Sampler], options: ReadOptions
) -> tuple[BatchMaker, HandOver[Batch]]:
    sampler = current_sampler()
    return _maker_for_given_anchors(sampler, options), sampler.hand_over


def _maker_for_given_anchors(sampler: Sampler, options: ReadOptions) -> BatchMaker:
    batch_length, boundary, burn_in, fields = options
    return sampler.batch_maker(batch_length, boundary, burn_in, None, fields, is_drawn=False)
