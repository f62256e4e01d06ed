"""The engine for rows in host memory, most of which is in C.

Read it in this order:

1. rows/ has the rules for one row or one sample. Its headers use no Python, no allocation and no
   C library.
2. store.h has the arrays of a store. structs.py mirrors the C structs, and preparing.py fills them.
3. append.c has the steps of an add, and sample.c those of a sample. Most of the other C files do
   one of those steps each.
4. host.py has the class `HostEngine`, and _host.pyi describes the methods that it gets from the C.
"""
