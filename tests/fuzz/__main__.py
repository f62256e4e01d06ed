"""Fuzzes the readers: `python -m tests.fuzz --count 50000 --seed 0`.

An input depends only on the seed and its number, so `--first NUMBER --count 1` repeats it.
"""

import argparse
import collections
import sys

import torch

from tests.fuzz.runner import faults_in, fuzz

parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"count": 5000, "seed": 0, "first": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
options = parser.parse_args()
torch.set_num_threads(1)
results = fuzz(options.seed, range(options.first, options.first + options.count))
faults = faults_in(results)
for number, (target, fault) in faults.items():
    print(f"input {number}, {target}: {fault}")
counts = collections.Counter(found for number, found in results.items() if number not in faults)
for (target, outcome), count in sorted(counts.items()):
    print(f"{target}: {count:,} {outcome}")
print(f"{len(faults):,} faults in {len(results):,} inputs")
sys.exit(bool(faults))
