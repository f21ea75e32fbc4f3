"""Saves and loads a model's arrays, so that a crash at any moment leaves a whole checkpoint.

    python checkpoint.py save rdma://node1/nqn.2026-12.org.example:models/1 model.npz
    python checkpoint.py load rdma://node1/nqn.2026-12.org.example:models/1 restored.npz

The namespace has two slots, which take turns. Each starts with an index, which is written last.
"""

import argparse
import ast
import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farblock

Model = dict[str, NDArray[Any]]

INDEX_BYTES = 1 << 20
ALIGNMENT = 4096


def slots(disk: farblock.Disk) -> tuple[int, int]:
    return 0, disk.size // 2 // ALIGNMENT * ALIGNMENT


def newest(disk: farblock.Disk) -> tuple[int, dict[str, Any]] | None:
    """The start and the index of the slot that was saved last."""
    found = []
    for start in slots(disk):
        block = disk.read_at(start, INDEX_BYTES)
        text = block[4:].rstrip(b"\0")
        if text and zlib.crc32(text) == int.from_bytes(block[:4]):
            found.append((start, json.loads(text)))
    return max(found, key=lambda slot: slot[1]["generation"], default=None)


def save(disk: farblock.Disk, model: Model) -> None:
    first, second = slots(disk)
    last = newest(disk)
    start = second if last and last[0] == first else first
    arrays = [np.asarray(array, order="C") for array in model.values()]
    entries: list[dict[str, Any]] = []
    end = start + INDEX_BYTES
    for name, array in zip(model, arrays, strict=True):
        dtype = repr(np.lib.format.dtype_to_descr(array.dtype))
        entries.append({"name": name, "dtype": dtype, "shape": array.shape, "offset": end})
        end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    index = {"generation": last[1]["generation"] + 1 if last else 0, "arrays": entries}
    text = json.dumps(index).encode()
    if end - start > second or len(text) + 4 > INDEX_BYTES:
        raise ValueError(f"the model takes {end - start} bytes, and a slot has {second}")

    disk.write_batch([entry["offset"] for entry in entries], arrays)
    disk.flush()
    block = zlib.crc32(text).to_bytes(4) + text
    disk.write_at(start, block.ljust(INDEX_BYTES, b"\0"), durable=True)


def load(disk: farblock.Disk) -> Model:
    last = newest(disk)
    if last is None:
        raise ValueError("the namespace holds no checkpoint")
    entries = last[1]["arrays"]
    model = {}
    for entry in entries:
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(entry["dtype"]))
        model[entry["name"]] = np.empty(entry["shape"], dtype)
    disk.read_batch([entry["offset"] for entry in entries], list(model.values()))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Saves or loads a model's arrays.")
    parser.add_argument("action", choices=["save", "load"])
    parser.add_argument("namespace")
    parser.add_argument("npz_file")
    arguments = parser.parse_args()
    with farblock.connect(arguments.namespace) as disk:
        if arguments.action == "save":
            save(disk, dict(np.load(arguments.npz_file)))
        else:
            np.savez(arguments.npz_file, allow_pickle=False, **load(disk))


if __name__ == "__main__":
    main()
