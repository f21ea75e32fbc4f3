"""Loads shuffled samples from a namespace in several worker processes.

    python loader.py store rdma://node1/nqn.2026-12.org.example:data/1 samples.npy
    python loader.py mean rdma://node1/nqn.2026-12.org.example:data/1 --workers 4

The namespace holds one .npy file, whose rows are the samples. `Samples` also suits PyTorch's
DataLoader.
"""

import argparse
import math
import multiprocessing
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farblock


class Samples:
    """A worker gets this by fork or by pickle. Either way its disk connects again there."""

    def __init__(self, disk: farblock.Disk) -> None:
        self.disk = disk
        with disk.open() as file:
            np.lib.format.read_magic(file)
            self.shape, is_fortran, self.dtype = np.lib.format.read_array_header_1_0(file)
            self.start = file.tell()
        if is_fortran:
            raise ValueError("the samples must be in C order")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        batch = np.empty((len(indices), *self.shape[1:]), self.dtype)
        sample_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.disk.read_batch(self.start + indices * sample_bytes, batch)
        return batch


_samples: Samples


def _start_worker(samples: Samples) -> None:
    global _samples
    _samples = samples


def _load(indices: NDArray[np.int64]) -> NDArray[Any]:
    return _samples[indices]


def epoch(
    samples: Samples, *, batch_size: int, workers: int, seed: int, start_method: str | None = None
) -> Iterator[NDArray[Any]]:
    """Gives every sample once, in batches. The workers stay two batches each ahead."""
    order = np.random.default_rng(seed).permutation(len(samples))
    context = multiprocessing.get_context(start_method)
    with ProcessPoolExecutor(workers, context, _start_worker, (samples,)) as pool:
        loading: deque[Future[NDArray[Any]]] = deque()
        for first in range(0, len(order), batch_size):
            loading.append(pool.submit(_load, order[first : first + batch_size]))
            if len(loading) > 2 * workers:
                yield loading.popleft().result()
        while loading:
            yield loading.popleft().result()


def main() -> None:
    parser = argparse.ArgumentParser(description="Stores samples, or averages them.")
    parser.add_argument("action", choices=["store", "mean"])
    parser.add_argument("namespace")
    parser.add_argument("npy_file", nargs="?")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.action == "store" and arguments.npy_file is None:
        parser.error("store needs a .npy file")
    with farblock.connect(arguments.namespace, queues=1) as disk:
        if arguments.action == "store":
            with open(arguments.npy_file, "rb") as source, disk.open(mode="wb") as file:
                shutil.copyfileobj(source, file, 8 << 20)
            return
        samples = Samples(disk)
        batches = epoch(samples, batch_size=256, workers=arguments.workers, seed=0)
        print(sum(batch.sum(dtype=np.float64) for batch in batches) / math.prod(samples.shape))


if __name__ == "__main__":
    main()
