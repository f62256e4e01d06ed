"""Making a store whose arrays differ from those of an old one, as when a field is added.

The arrays that both have in common are not copied: the new store uses the old one's memory.
"""

from collections.abc import Callable, Mapping

from alfbuf.store import layout
from alfbuf.store.layout import Allocation
from alfbuf.store.schema import CAPACITY_KEY, CHECKSUMS_KEY, DATA, Entry, Schema, reference_key
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system.memory import Memory

# Makes a block, given its number and its size.
NewBlock = Callable[[int, int], Memory]


def with_sizes_of(old: Store, schema: Schema) -> Schema:
    """Returns `schema` with the sizes that the growing rings of `old` have reached."""
    room = old.schema.room if old.schema.room_grows else schema.room
    return schema.sized(old.max_length, room)


def _common_keys(old: Store, schema: Schema) -> dict[str, str]:
    """Maps the key of each array of `schema` that can be taken from `old` to its key in `old`."""
    wanted = schema.block_entries(has_data=old.on_host, has_checksums=True)
    old_keys = {key: key for key in wanted}
    for leaf, path in enumerate(schema.record.paths):
        if (
            reference_key(leaf) in wanted
        ):  # This key holds the leaf's index, which may have changed.
            old_keys[reference_key(leaf)] = reference_key(old.record.indices.get(path, -1))
    # These two arrays must change in the same step as the fields, so the new store gets its own.
    if schema.room_grows != old.schema.room_grows:
        old_keys.pop(CAPACITY_KEY, None)
    if schema.record.paths != old.record.paths:
        del old_keys[CHECKSUMS_KEY]
    return {
        key: old_key
        for key, old_key in old_keys.items()
        if old.entries.get(old_key) == wanted[key]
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
    """Returns the memory for a new store. Only the arrays that `old` lacks get new blocks.

    Args:
        schema: that of the new store.
        entries: the arrays that the new store has on the host.
        new_block: makes each new block.
        runtime: the block for the new store's runtime state.
        runtime_offset: where in that block the runtime state begins.
    """
    allocation = old.allocation
    places = {key: allocation.places[old_key] for key, old_key in _common_keys(old, schema).items()}
    # A folder's own words, such as `Store.is_clean`, have places but are no entries.
    for key in allocation.places.keys() - old.entries.keys():
        places[key] = allocation.places[key]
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
    for key in new.entries.keys() - _common_keys(old, new.schema).keys():
        if new.entries[key].initial:
            new.arrays[key][...] = new.entries[key].initial
    if "priorities" in new.state and "priorities" not in old.state:
        new.state["priorities"][...] = new.state["largest_priority"]
    new.capacity[ROWS] = new.max_length
    new.capacity[ROOM] = new.schema.room
    new.capacity[MAY_WRAP] = old.capacity[MAY_WRAP]


def free_old_arrays(old: Store, new: Store) -> None:
    """Erases the arrays that only `old` had from the blocks that `new` goes on using.

    Call it once `new` has taken over. Where it can, it gives their pages back to the system.
    """
    kept = set(_common_keys(old, new.schema).values())
    for key, entry in old.entries.items():
        place = old.allocation.places[key]
        if key in kept or place.block not in new.allocation.blocks:
            continue
        if not place.pitch:
            stop = place.offset + old.schema.nbytes(entry)
            old.allocation.block_of(key).discard(place.offset, stop)
        elif key.startswith(DATA):  # An interleaved ring shares its pages with others.
            old.arrays[key][...] = 0


def _salts(old: Store, schema: Schema) -> list[int]:
    """Returns the checksum salt of each leaf of `schema`.

    An old leaf keeps its salt, so that its terms of the rows' checksums stay as they are.
    """
    salts = dict(zip(old.record.paths, old.allocation.salts, strict=False))
    for path in schema.record.paths:
        salts.setdefault(path, max(salts.values(), default=-1) + 1)
    return [salts[path] for path in schema.record.paths]
