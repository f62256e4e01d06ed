"""`Ragged` as a sequence of rows, and `pack`."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from alfbuf import DataBuffer, Queue, Ragged, RaggedSpec, errors, nest
from alfbuf.data import BatchDataset, pack

ROWS = [[1, 2], [], [3], [4, 5, 6], [7], [8, 9]]


def ragged_of(rows, shape=(-1,)):
    values = torch.tensor([*itertools.chain(*rows)], dtype=torch.int64)
    return Ragged(values, torch.tensor([*map(len, rows)], dtype=torch.int64).view(shape))


def as_lists(rows):
    return rows.tolist() if isinstance(rows, torch.Tensor) else [*map(as_lists, rows)]


def test_it_is_a_sequence_of_rows():
    ragged = ragged_of(ROWS)
    assert len(ragged) == 6
    assert as_lists(ragged) == [ragged[at].tolist() for at in range(-6, 0)] == ROWS
    assert ragged.offsets.tolist() == [0, 2, 2, 3, 6, 7, 9]
    assert as_lists(ragged[1::2]) == ROWS[1::2]
    assert as_lists(ragged[[5, 0, 5]]) == [[8, 9], [1, 2], [8, 9]]
    assert as_lists(ragged[ragged.lengths > 1]) == [[1, 2], [4, 5, 6], [8, 9]]
    assert as_lists(ragged[:0]) == []
    assert ragged and not ragged[:0]
    with pytest.raises(IndexError):
        ragged[6]


def test_windows_of_rows_are_indexed_by_both_axes():
    ragged = ragged_of(ROWS, (2, 3))
    assert as_lists(ragged) == [as_lists(ragged[0]), as_lists(ragged[1])] == [ROWS[:3], ROWS[3:]]
    assert as_lists(ragged[:, 0]) == [[1, 2], [4, 5, 6]]
    assert ragged[1, 2].tolist() == [8, 9]
    assert nest.get_nest_batch_size({"a": ragged, "b": torch.zeros(2)}) == 2


def test_it_moves_and_its_lengths_stay_integers():
    batch = {"tokens": ragged_of(ROWS)}
    moved = [
        batch["tokens"].to("meta"),
        nest.convert_device(batch, "meta")["tokens"],
        nest.map_structure(lambda leaf: leaf.to("meta"), batch)["tokens"],
        tree_map(lambda leaf: leaf.to("meta"), batch)["tokens"],
    ]
    assert all(each.values.is_meta and each.lengths.is_meta for each in moved)
    cast = batch["tokens"].to(torch.float16)
    assert (cast.values.dtype, cast.lengths.dtype) == (torch.float16, torch.int64)


def test_a_dataloader_keeps_it_and_pins_both_tensors(monkeypatch):
    items = DataBuffer({"tokens": RaggedSpec((), "int64")}, 8)
    items.add_batch({"tokens": ragged_of(ROWS)})
    dataset = BatchDataset(items.batches(6, shuffle=False))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (batch,) = DataLoader(dataset, batch_size=None, **options)
    assert as_lists(batch["tokens"]) == ROWS
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)  # There is no GPU.
    pinned = pin_memory(batch)["tokens"]
    assert (pinned.values[0], pinned.lengths[0]) == (-1, -2)


def test_one_item_of_a_queue_goes_into_another():
    first, second = (Queue(RaggedSpec((), "int64"), 2) for _ in range(2))
    first.put([1, 2])
    item = first.get()
    with pytest.raises(TypeError, match="values"):
        len(item)
    second.put(item)
    assert as_lists(second.get_batch(1)) == [[1, 2]]


def test_a_pickle_of_the_namedtuple_that_it_was_opens():
    """A namedtuple of ``[5]`` and ``[1]``, pickled under that name."""
    old = b"\x80\x02calfbuf.byte_specs\nRagged\n]K\x05a]K\x01a\x86\x81."
    ragged = pickle.loads(old)
    assert (type(ragged), ragged.values, ragged.lengths) == (Ragged, [5], [1])


def first_fit_decreasing(lengths, max_tokens):
    rows = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        fitting = [row for row in rows if sum(lengths[at] for at in [*row, index]) <= max_tokens]
        if lengths[index] and fitting:
            fitting[0].append(index)
        elif lengths[index]:
            rows.append([index])
    return rows


@settings(max_examples=60)
@given(lengths=st.lists(st.integers(0, 9), max_size=30), max_tokens=st.integers(9, 14))
def test_pack_gives_the_rows_of_first_fit_decreasing(lengths, max_tokens):
    sequences = [[100 * index + at + 1 for at in range(n)] for index, n in enumerate(lengths)]
    packed = pack(ragged_of(sequences), max_tokens)
    tokens = []
    ids = []
    positions = []
    sizes = []
    for row in first_fit_decreasing(lengths, max_tokens):
        padding = max_tokens - sum(lengths[index] for index in row)
        for index, values in [*((index, sequences[index]) for index in row), (-1, [0] * padding)]:
            tokens += values
            ids += [index] * len(values)
            positions += range(len(values))
            sizes += [len(values)] * bool(values)
    assert packed.batch.shape == packed.positions.shape == (len(tokens) // max_tokens, max_tokens)
    assert packed.batch.flatten().tolist() == tokens
    assert packed.sequence_ids.flatten().tolist() == ids
    assert packed.positions.flatten().tolist() == positions
    assert packed.boundaries.tolist() == [0, *itertools.accumulate(sizes)]
    assert packed.boundaries.dtype is torch.int32
    assert packed.longest == max(sizes, default=0)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_attention_over_packed_rows_equals_that_over_each_sequence(requires_grad):
    tokens = ragged_of(ROWS, (2, 3))
    values = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    vectors = Ragged(values.requires_grad_(requires_grad), tokens.lengths)
    halves = vectors.to(torch.bfloat16)
    batch = {"tokens": tokens, "vectors": vectors, "halves": halves, "reward": torch.arange(6.0)}
    packed = pack(batch, 4)
    x = packed.batch["vectors"]
    ids = packed.sequence_ids
    assert x.requires_grad == requires_grad
    assert torch.equal(packed.batch["halves"], x.bfloat16())
    assert not x[~packed.mask].any()
    found = scaled_dot_product_attention(x, x, x, (ids[:, :, None] == ids[:, None]).tril())
    for index, own in enumerate(itertools.chain(*vectors)):
        assert packed.batch["tokens"][ids == index].tolist() == ROWS[index]
        assert (packed.batch["reward"][ids][ids == index] == index).all()
        wanted = scaled_dot_product_attention(own, own, own, is_causal=True)
        torch.testing.assert_close(found[ids == index], wanted)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (ragged_of(ROWS), "sequence 3 has 3 tokens"),
        ({"x": torch.zeros(2)}, "needs a Ragged"),
        ({"a": ragged_of([[1], [2]]), "b": ragged_of([[1, 2], []])}, "'a' and 'b' differ"),
        (Ragged(torch.zeros(3), torch.tensor([1, 1])), "do not add up"),
        (Ragged(np.zeros(1), torch.tensor([2, -1])), "do not add up"),
    ],
)
def test_what_cannot_be_packed_is_refused(batch, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        pack(batch, 2)
