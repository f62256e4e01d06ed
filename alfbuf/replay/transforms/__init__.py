"""Transforms decide what is read at an anchor. They never change the stored data.

    transform.py         `Transform` and `PlannedTransform`, the two base classes. Read it first.
    frame_stack.py, chunk.py, returns.py, normalize.py, hindsight.py, map.py   the built-in ones
    next_observation.py  the rules that all of them follow for the next observation
    overlaps.py          the pairs of transforms that cannot work on the same field
    scales.py            reads the fixed statistics of `Normalize`
    goals.py             the nodes of `Hindsight`
    user_nodes.py        runs a user's transform, and checks what it declared

A user's transform reads its values in Python, in its method `bind`. A built-in one only describes
its output as *nodes*, such as ``Frames(source, offsets)`` for a stack of frames, and the engine
fills the batch from those. The nodes are defined in alfbuf/engine/plan.py.

To add a built-in transform:

1. Write a dataclass that subclasses `PlannedTransform` in a new file here, and decorate it with
   `part.built_in`, so that files can store it. Its fields are its settings, which must be numbers,
   strings, or tuples of those. Give them checks in `_CHECKS`. frame_stack.py is a short example.
2. Write `to_nodes`, which gives the node for each leaf. Write `output_spec` if it changes the spec;
   `with_fields` in transform.py adds fields. Set `keeps_flags = True` unless it changes
   `terminated`.
3. Write `reach` if it reads other rows. Nothing checks the reach of nodes. One that is too short
   gives wrong values next to evicted rows, so test it on a ring that has wrapped.
4. If it changes or copies the observation, follow next_observation.py. Any order of transforms is
   allowed unless one of them refuses it. So think of `Hindsight` and `Normalize` coming later, and
   refuse what would give wrong samples: in `check_order` for the transforms before yours, and in
   `check_followed_by` for those after it. overlaps.py has the built-in pairs that clash on a field.
5. If no node does what it needs, wrap a Python function in `Computed`. For example, this reads
   `node` one row back, on both engines:

       one_back = Frames(node, range(-1, 0))
       Computed(lambda reading, rows: reading.value(one_back, rows).squeeze(2))

   To read ahead, use `Chunked`, which stops at the episode's last step, and take its `reach` from
   chunk.py. `Frames` can land on a final row, where only the observation means anything.
   `AfterSteps` is right only if no later transform reads other rows.

   A function that works out offsets of its own also needs `needs_host = True`. A new kind of node
   is faster, but every engine has to learn it: engine/plan.py, engine/reading.py, and the code in
   engine/native/, engine/device/ and engine/cuda/.
6. If a setting may be assigned later, list it in `ADJUSTABLE`, give it an index in
   replay/settings.py, and put a `Setting` in the node, not the number.
7. Export the class from alfbuf/replay/__init__.py. That also puts it on the API page, and makes it
   known to gin.
8. Add a brute-force version of it to tests/replay/model_parts.py, and list that in
   `some_transforms` in tests/replay/test_combinations.py. Add a row to docs/transforms.md.
"""
