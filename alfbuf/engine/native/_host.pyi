from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.engine.interface import Program
from alfbuf.engine.plan import Setting
from alfbuf.store.codecs import Codec
from alfbuf.system.memory import Array

STORE_BYTES: int
PROGRAM_BYTES: int

def crc32(data: bytes | Array, value: int = 0, /) -> int: ...
def add_leaf_terms(sums: Array, leaf: int, rows: Array, /) -> None: ...
def join_ragged(
    rows: Array, item_shape: tuple[int, ...], dtype: np.dtype[Any], is_bfloat16: bool, /
) -> tuple[torch.Tensor, torch.Tensor] | None: ...
def plainer(value: Array, reference: Array, /) -> bytes: ...
def new_array(shape: tuple[int, ...], dtype: np.dtype[Any], /) -> Array: ...
def new_outputs(
    outer: tuple[int, ...], layouts: tuple[tuple[tuple[int, ...], np.dtype[Any], bool], ...], /
) -> tuple[list[Array], list[torch.Tensor]]: ...
def copy_word(rows: Array, word: int, /) -> torch.Tensor: ...
def copy_real(rows: Array, word: int, /) -> torch.Tensor: ...
def copy_mark(rows: Array, word: int, mark: int, /) -> torch.Tensor: ...

class Driver:
    def bind(
        self,
        words: bytes,
        outline: Any,
        observation: Any,
        weighting: tuple[Setting, ...],
        codecs: tuple[Codec | None, ...],
        /,
    ) -> None: ...
    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any, /
    ) -> int: ...
    def draw(self, program: Program, picks: Array, mode: int, /) -> int: ...
    def read(
        self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int, /
    ) -> int: ...
    def sample(
        self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int, /
    ) -> int: ...
    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int, /) -> int: ...
    def take(self, count: int, outputs: Sequence[Array], /) -> int: ...
    def copy_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
        /,
    ) -> int: ...
    def copy_rows(
        self, leaves: list[int], env_ids: Array, positions: Array, outputs: Any, edits: Any, /
    ) -> int: ...
