"""Random reads through the Python package. Prints how many ended.

Takes the namespace, the host, the size, the ranges in a call, the seconds, and "registered" or not.
With only the first two, it moves 1 GiB each way, and prints by how many MiB the process grew.
"""

import itertools
import re
import sys
import time
from pathlib import Path

import numpy as np

import farblock


def count_reads(disk: farblock.Disk, size: int, batch: int, seconds: float, kind: str) -> int:
    out = np.ones((batch, size), np.uint8)
    if kind == "registered":
        disk.register(out)
    rng, done, until = np.random.default_rng(1), 0, time.monotonic() + seconds
    batches = rng.integers(0, disk.size // size, (256, batch)) * size
    read = disk.read_into if batch == 1 else disk.read_batch
    for offsets in itertools.cycle(batches[:, 0].tolist() if batch == 1 else list(batches)):
        read(offsets, out)
        done += batch
        if time.monotonic() >= until:
            break
    return done


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def growth(location: str, host: str) -> float:
    data = np.ones(1 << 30, np.uint8)
    before = peak_mib()
    with farblock.connect(location, host_nqn=host) as disk:
        offsets = [0] * max(len(data) // disk.size, 1)
        disk.write_batch(offsets, data)
        disk.read_batch(offsets, data)
    return peak_mib() - before


match sys.argv[1:]:
    case [location, host]:
        print(growth(location, host))
    case [location, host, size, batch, seconds, kind]:
        with farblock.connect(location, host_nqn=host, queues=1) as connected:
            print(count_reads(connected, int(size), int(batch), float(seconds), kind))
