"""The engine in C. The headers in rows/ say what happens to one row or one sample.

They use no Python and allocate nothing. The files beside this one drive them.
"""
