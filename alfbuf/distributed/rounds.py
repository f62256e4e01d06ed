"""Drawing batches across shards. A *round* is one call to each shard, and brings several batches.

A shard's *mass* is its total sampling weight. The learner draws each sample's shard in proportion
to the masses, and that shard then draws the anchor. So the samples are independent, and a sample's
probability is the product of those two probabilities.
"""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from alfbuf.distributed.connections import ShardConnections
from alfbuf.distributed.messages import SampleRequest, SampleResponse, Samples, ShardReply
from alfbuf.errors import WorkerError
from alfbuf.system.memory import Array

CallsByShard: TypeAlias = dict[int, Future[ShardReply]]
# A function that is given a request for every shard, and sends them to the shards that are up.
SendRequests: TypeAlias = Callable[[list[SampleRequest]], CallsByShard]

# When a shard fails, a round may bring less than one batch. So a batch may take several rounds.
_MAX_ROUNDS_PER_BATCH = 3


class _Round(NamedTuple):
    """A round that the shards are working on.

    Attributes:
        shard_probabilities: ``[shards]``, each shard's fraction of the whole mass.
        shard_of_sample: ``[samples]``, the shard that was drawn for each sample.
        calls: the calls that will bring the samples.
    """

    shard_probabilities: Array
    shard_of_sample: Array
    calls: CallsByShard


class RoundSampler:
    """Hands out the batches of one round while the shards work on the next.

    The caller must hold the `ShardedReplay`'s lock.

    Args:
        shards: the connections to the shards.
        prefetch: the number of batches in a round. With 0, a round has one batch, and begins only
            when that batch is asked for.
        rng: draws each sample's shard.
    """

    def __init__(self, shards: ShardConnections, prefetch: int, rng: np.random.Generator) -> None:
        self._shards = shards
        self._prefetch = prefetch
        self._rng = rng
        self._ready_batches: collections.deque[Samples] = collections.deque()
        self._next_round: _Round | None = None
        # The request that the ready batches and the next round were drawn for.
        self._request: SampleRequest | None = None

    def drop_prefetched(self) -> None:
        """Throws away everything that was drawn ahead."""
        self._ready_batches.clear()
        self._next_round = None

    def current_masses(self, request: SampleRequest, send: SendRequests) -> Array:
        """Asks each shard for its mass, and returns those ``[shards]``. A missing shard's is 0."""
        calls = send([request._replace(size=0)] * len(self._shards.all))
        return _masses(self._wait_for_responses(calls))

    def next_batch(self, request: SampleRequest, send: SendRequests) -> Samples | None:
        """Returns one batch of ``request.size`` samples, or None if there is nothing to draw."""
        if request != self._request:
            self.drop_prefetched()
            self._request = request
        for _ in range(_MAX_ROUNDS_PER_BATCH):
            if self._ready_batches:
                break
            this_round = self._next_round
            self._next_round = None
            if this_round is None:
                this_round = self._start_round(request, self.current_masses(request, send), send)
            if this_round is None:
                break
            responses = self._wait_for_responses(this_round.calls)
            if self._prefetch:
                self._next_round = self._start_round(request, _masses(responses), send)
            self._ready_batches.extend(_merge_into_batches(this_round, responses, request.size))
        return self._ready_batches.popleft() if self._ready_batches else None

    def _start_round(
        self, request: SampleRequest, masses: Array, send: SendRequests
    ) -> _Round | None:
        """Draws each sample's shard, and asks the shards. Returns None if all masses are 0."""
        if not masses.any():
            return None
        num_shards = len(masses)
        num_samples = request.size * max(self._prefetch, 1)
        shard_probabilities = masses / masses.sum()
        shard_of_sample = self._rng.choice(num_shards, num_samples, p=shard_probabilities)
        sizes = np.bincount(shard_of_sample, minlength=num_shards).tolist()
        calls = send([request._replace(size=size) for size in sizes])
        return _Round(shard_probabilities, shard_of_sample, calls)

    def _wait_for_responses(self, calls: CallsByShard) -> list[SampleResponse]:
        """Returns a response for every shard. One that did not answer gets a mass of 0."""
        deadline = time.monotonic() + self._shards.patience
        responses = [SampleResponse(mass=0.0)] * len(self._shards.all)
        for index, call in calls.items():
            shard = self._shards.all[index]
            reply = self._shards.wait_for_reply(shard, call, deadline)
            if reply is None:
                continue
            assert reply.sample_response is not None
            if reply.sample_response.error:
                raise WorkerError(f"{shard} raised:\n{reply.sample_response.error}")
            responses[index] = reply.sample_response
        return responses


def _masses(responses: list[SampleResponse]) -> Array:
    return np.array([response.mass for response in responses], float)


def _merge_into_batches(
    finished: _Round, responses: list[SampleResponse], batch_size: int
) -> list[Samples]:
    """Puts the shards' samples into the order in which their shards were drawn, and cuts batches.

    A shard may have gone missing, or lost its anchors, since the round began. Its samples are left
    out, and the probabilities are those among the other shards. Samples that do not fill a whole
    batch are dropped.
    """
    has_anchors = _masses(responses) > 0
    shard_of_sample = finished.shard_of_sample[has_anchors[finished.shard_of_sample]]
    num_samples = len(shard_of_sample)
    if num_samples < batch_size:
        return []

    arrays_by_shard = {
        index: response.samples.arrays()
        for index, response in enumerate(responses)
        if response.samples is not None
    }
    any_shards_arrays = next(iter(arrays_by_shard.values()))
    merged = [np.empty((num_samples, *each.shape[1:]), each.dtype) for each in any_shards_arrays]
    for index, arrays in arrays_by_shard.items():
        places = np.flatnonzero(shard_of_sample == index)
        for merged_array, array in zip(merged, arrays, strict=True):
            merged_array[places] = array

    samples = Samples.from_arrays(merged)
    of_shards = finished.shard_probabilities
    overall = samples.probabilities * of_shards[shard_of_sample] / of_shards[has_anchors].sum()
    merged = samples._replace(probabilities=overall).arrays()
    return [
        Samples.from_arrays([array[start : start + batch_size] for array in merged])
        for start in range(0, num_samples - batch_size + 1, batch_size)
    ]
