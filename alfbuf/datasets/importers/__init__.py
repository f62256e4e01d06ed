"""Reading datasets in the formats of other projects.

Each format has a module with a function `read`, which opens a dataset and returns a `Source`. That
yields the dataset's rows a piece at a time, and `writer.write_buffer` makes a buffer of them. Read
`source.py` and `writer.py` first, and then `d4rl.py` for an example of a format.
"""
