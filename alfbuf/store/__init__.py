"""What a buffer holds, and the checks on what goes into it.

Read these first:

- schema.py: which arrays a buffer has.
- index.py: the cursors, and which episode each row belongs to.
- store.py: `Store`, which is those arrays in real memory, with their lock.
- byte_ring.py: how the fields of no fixed size are stored.

The other modules each do one job on a `Store`, or convert the values that callers pass in.
"""
