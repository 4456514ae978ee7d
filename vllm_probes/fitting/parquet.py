"""Tells how large a Parquet file is when unpacked, without unpacking it. A kilobyte can hold gigabytes."""

from pathlib import Path

import pyarrow
import pyarrow.compute
import pyarrow.parquet


def unpacks_past(path: Path, limit: int, value_bytes: int) -> bool:
    """Each value counts `value_bytes` beside its text."""
    metadata = pyarrow.parquet.read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    columns = [[group.column(index) for group in groups] for index in range(metadata.num_columns if groups else 0)]
    chunks = [chunk for column in columns for chunk in column]
    size = value_bytes * sum(chunk.num_values for chunk in chunks)
    if max(size, sum(chunk.total_uncompressed_size for chunk in chunks)) > limit:
        return True
    # The metadata count a text once, however many rows repeat it. Read as a dictionary, it stays that small.
    for column in columns:
        if "BYTE_ARRAY" not in column[0].physical_type:
            continue
        name = column[0].path_in_schema
        is_delta = any(encoding.startswith("DELTA") for chunk in column for encoding in chunk.encodings)
        file = pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=[] if is_delta else [name])
        is_dictionary = not is_delta and column[0].physical_type == "BYTE_ARRAY"
        for batch in file.iter_batches(1 << 16 if is_dictionary else 16, columns=[name]):
            if (size := size + sum(map(_text_bytes, batch.columns))) > limit:
                return True
    return False


def _text_bytes(array: pyarrow.Array) -> int:
    if pyarrow.types.is_dictionary(array.type):
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if pyarrow.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if pyarrow.types.is_nested(array.type) else array.nbytes
