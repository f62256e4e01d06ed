"""Selectors decide which anchors are drawn. They see anchors, and never the data.

    selector.py      `Selector`, the `Anchors` that it draws from, and the `Slot`s for its state
    uniform.py, prioritized.py   the built-in selectors that stand alone
    recent.py, online.py         those that leave a part of the batch to a base selector
    wrapper.py       what those two have in common
    python_draws.py  runs a user's selector
    scoped.py        draws for a reader that the engine cannot draw for

A user's selector draws in Python, in its method `draw`. A built-in one only describes its draw as
a `DrawRule`, which the engine carries out.

To add a built-in selector:

1. Write a dataclass in a new file here, and decorate it with `part.built_in`, so that files can
   store it. Its fields are its settings. Give them checks in `_CHECKS`. recent.py is an example.
2. If Python is fast enough, subclass `Selector` and write `draw`, as a user would. Otherwise
   subclass `EngineSelector`, or `Wrapper` if it has a base, and write `draw_rule`.
3. `DrawRule` is defined in alfbuf/engine/plan.py. If it cannot express the draw, extend it, and
   all that carries it out: engine/native/draws.c, the torch code in engine/device/, the kernels in
   engine/cuda/, and scoped.py here.
4. If a setting may be assigned later, list it in `ADJUSTABLE`, give it an index in
   replay/settings.py, and put a `Setting` in the rule, not the number.
5. Export the class from alfbuf/replay/__init__.py. That also puts it on the API page, and makes it
   known to gin.
6. Add a brute-force version of it to tests/replay/model_parts.py.
"""
