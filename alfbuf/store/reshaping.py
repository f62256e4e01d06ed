"""A store with other arrays than an old one, which keeps all that they have in common in place."""

from collections.abc import Callable, Mapping

from alfbuf.store import layout
from alfbuf.store.layout import Allocation
from alfbuf.store.schema import CAPACITY_KEY, CHECKSUMS_KEY, DATA, Entry, Schema, reference_key
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system.memory import Memory

# Makes a block, given its number and its size.
NewBlock = Callable[[int, int], Memory]


def with_sizes_of(old: Store, schema: Schema) -> Schema:
    """`schema`, with the sizes that the rings which it keeps have grown to."""
    return schema.sized(old.max_length, old.schema.room if old.schema.room_grows else schema.room)


def common_keys(old: Store, schema: Schema) -> dict[str, str]:
    """For each array of `schema` that `old` has already, its key there."""
    wanted = schema.block_entries(old.on_host, has_checksums=True)
    earlier_keys = {key: key for key in wanted}
    for leaf, path in enumerate(schema.record.paths):
        if reference_key(leaf) in wanted:  # whose key has the leaf's index, which may have changed
            earlier_keys[reference_key(leaf)] = reference_key(old.record.indices.get(path, -1))
    if schema.room_grows != old.schema.room_grows:  # it has to change along with the fields
        earlier_keys.pop(CAPACITY_KEY, None)
    if schema.record.paths != old.record.paths:
        del earlier_keys[CHECKSUMS_KEY]
    return {
        key: earlier
        for key, earlier in earlier_keys.items()
        if old.entries.get(earlier) == wanted[key]
        and old.schema.can_grow(wanted[key]) == schema.can_grow(wanted[key])
    }


def reshaped_allocation(
    old: Store,
    schema: Schema,
    entries: Mapping[str, Entry],
    new_block: NewBlock,
    runtime: Memory,
    runtime_offset: int = 0,
) -> Allocation:
    """Memory for `entries`, of which only those that `old` lacks get new blocks."""
    allocation = old.allocation
    places = {key: allocation.places[earlier] for key, earlier in common_keys(old, schema).items()}
    places |= {key: allocation.places[key] for key in allocation.places.keys() - old.entries.keys()}
    blocks = {place.block: allocation.blocks[place.block] for place in places.values()}
    blocks[0] = allocation.blocks[0]
    lacking = {key: entry for key, entry in entries.items() if key not in places}
    places |= layout.lay_out_later(schema, lacking, taken=allocation.blocks.keys())
    sizes = layout.block_sizes(schema, lacking, places)
    allocation.blocks[0].require_room(sum(sizes.values()))
    blocks |= {number: new_block(number, size) for number, size in sizes.items()}
    return Allocation(blocks, places, runtime, runtime_offset, _salts(old, schema))


def fill_new_arrays(old: Store, new: Store) -> None:
    """Gives the arrays that `old` lacked the values that they have in a new buffer."""
    for key in new.entries.keys() - common_keys(old, new.schema).keys():
        if new.entries[key].initial:
            new.arrays[key][...] = new.entries[key].initial
    if "priorities" in new.state.keys() - old.state.keys():
        new.state["priorities"][...] = new.state["largest_priority"]
    new.capacity[[ROWS, ROOM]] = new.max_length, new.schema.room
    new.capacity[MAY_WRAP] = old.capacity[MAY_WRAP]


def free_old_arrays(old: Store, new: Store) -> None:
    """Once `new` has taken over: gives back the memory of the rings that only `old` had."""
    kept = set(common_keys(old, new.schema).values())
    for key, entry in old.entries.items():
        place = old.allocation.places[key]
        if key in kept or place.block not in new.allocation.blocks:
            continue
        if place.pitch and key.startswith(DATA):
            old.arrays[key][...] = 0
        elif not place.pitch:
            stop = place.offset + old.schema.nbytes(entry)
            old.allocation.block_of(key).discard(place.offset, stop)


def _salts(old: Store, schema: Schema) -> list[int]:
    """A leaf keeps its own, so that its terms of the checksums stay as they are."""
    salts = dict(zip(old.record.paths, old.allocation.salts, strict=False))
    for path in schema.record.paths:
        salts.setdefault(path, max(salts.values(), default=-1) + 1)
    return [salts[path] for path in schema.record.paths]
