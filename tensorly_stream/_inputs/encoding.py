"""Long columns as codes into their distinct values, so that each label is looked up once."""

from typing import Any

import numpy as np
import pyarrow as pa

from tensorly_stream._core.threads import in_parallel, n_threads_for

# Hashing an item takes about as long as this many multiply-adds.
_WORK_PER_ROW = 20


def encode_arrow(data: Any) -> tuple[np.ndarray, Any]:
    """Return each item's position among the distinct ones, and those in the order of their first appearance."""
    step = -(-len(data) // n_threads_for(_WORK_PER_ROW * len(data)))
    parts = in_parallel(
        lambda start: data[start : start + step].dictionary_encode(), range(0, len(data), step)
    )
    whole = pa.chunked_array(parts).combine_chunks() if len(parts) > 1 else parts[0]
    return whole.indices.to_numpy(), whole.dictionary


def encode_bits(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Do as `encode_arrow` for a NumPy array, whose items are compared as bytes."""
    kind = (
        pa.from_numpy_dtype(f"u{array.itemsize}")
        if array.itemsize in (1, 2, 4, 8)
        else pa.binary(array.itemsize)
    )
    raw = pa.py_buffer(np.ascontiguousarray(array).view(np.uint8))
    codes, distinct = encode_arrow(pa.Array.from_buffers(kind, len(array), [None, raw]))
    return codes, np.frombuffer(distinct.buffers()[1], array.dtype, len(distinct))


def encode_by_key(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of numbers that stand for a column's values, and for each code a row that has it."""
    codes, distinct = encode_bits(keys)
    examples = np.empty(len(distinct), np.intp)
    enough = codes[: codes.argmax() + 1]  # No code first appears after the largest.
    examples[enough] = np.arange(len(enough))
    return codes, examples


def identities(objects: np.ndarray) -> np.ndarray | None:
    """Return the objects' addresses if rows share them, as they do after ``read_csv`` or a join."""
    sample = np.frombuffer(objects[:: len(objects) // 4096 + 1].tobytes(), np.intp)
    is_shared = len(encode_bits(sample)[1]) <= 0.8 * len(sample)
    return np.frombuffer(objects.tobytes(), np.intp) if is_shared else None
