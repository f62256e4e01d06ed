"""Datasets in other projects' formats.

Each format has a reader that gives a `Source`. `writer.write` makes a buffer of any source.
"""
