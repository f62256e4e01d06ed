"""The figures that benchmarks/sharded.py writes for docs/performance.md."""

import inspect
import json

from alfbuf.distributed import ShardedReplay
from benchmarks import sharded


def test_the_page_is_that_of_the_stored_results(monkeypatch, tmp_path):
    included = sharded.PAGE.read_text(encoding="utf-8")
    monkeypatch.setattr(sharded, "PAGE", tmp_path / "page.md")
    sharded.write_page()
    assert sharded.PAGE.read_text(encoding="utf-8") == included


def test_the_arithmetic_follows_the_results():
    result = json.loads(sharded.RESULTS.read_text(encoding="utf-8")) | {"processor": "Z80"}
    for row in result["rows"]:
        row.update(learner_cpu_us_a_step=10, other_cpu_us_a_step=50, bytes_a_step=5000)
    page = sharded.page(result)
    for worked_out in [
        "cores (Z80)",
        "| 2 billion frames |",
        "| 1,500 cores / 50 µs | 30 million steps/s |",
        "| 100 cores / 50 µs | 2 million steps/s |",
        "| 250,000 frames/s, or 31,000 transitions",
        "| 512 steps / 2.56 ms | 200,000 steps/s; with `write_steps=256`, 1.6 million |",
        "(100 x 5.12 ms + 2,048 x 10 µs) | 3,800 samples/s; with `prefetch=64`, 24,000 |",
    ]:
        assert worked_out in page


def test_the_arithmetic_has_the_defaults_that_are_measured():
    defaults = inspect.signature(ShardedReplay).parameters
    assert defaults["write_steps"].default == sharded.WRITE_STEPS
    assert defaults["prefetch"].default == sharded.PREFETCH
