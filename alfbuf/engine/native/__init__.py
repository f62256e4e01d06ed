"""The engine in C. The headers in rows/ say what happens to one row or one sample.

They use no Python, no allocation and no C library. The files beside this one drive them.
"""
