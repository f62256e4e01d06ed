"""Feeding a learner: prefetching, mixing, packing, DataLoader, and compiled code."""
