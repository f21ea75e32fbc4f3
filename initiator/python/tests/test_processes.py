"""Forked and spawned workers."""

import fcntl
import multiprocessing
import os
import pickle
import signal
import struct
from pathlib import Path

import pytest

import farblock
from conftest import HOST, NQN, noise, wait_until


def write_block(disk, number):
    disk.write_at(4096 * number, noise(number, 4096))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_disk_connects_again_in_each_worker(target, disk, method):
    disk.register(bytearray(4096))
    write_block(disk, 0)
    context, controller = multiprocessing.get_context(method), target.controllers()[0]["id"]
    workers = [context.Process(target=write_block, args=(disk, number)) for number in (1, 2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert disk.read_at(0, 3 * 4096) == b"".join(noise(number, 4096) for number in range(3))
    assert controller in [it["id"] for it in target.controllers()]


def test_a_copy_refuses_other_data_at_the_same_address(start):
    first = start()
    with first.connect() as disk:
        saved = pickle.dumps(disk)
    first.end()
    second = start(first.address)
    with pytest.raises(farblock.NotFoundError, match="other data"):
        write_block(pickle.loads(saved), 0)
    assert second.contents(0, 4096) == bytes(4096)


def test_a_copy_keeps_the_subsystem_that_a_short_name_stood_for(start):
    first = start()
    with farblock.connect(f"{first.address}/test", host_nqn=HOST) as disk:
        assert disk.info.nqn == NQN
        saved = pickle.dumps(disk)
    with pickle.loads(saved) as copy:
        write_block(copy, 0)
    assert first.contents(0, 4096) == noise(0, 4096)
    first.end()
    start(first.address, nqn="nqn.2026-12.org.example:again:test")
    with pytest.raises(farblock.NotFoundError, match=f"has no subsystem {NQN}"):
        write_block(pickle.loads(saved), 0)


def is_locked(path):
    with path.open() as file:
        asked = struct.pack("hhqqi", fcntl.F_RDLCK, 0, 0, 0, 0)
        return (
            struct.unpack("hhqqi", fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK
        )


def die_after_a_fork(target, records, goes_on):
    disk = target.connect()
    write_block(disk, 0)
    links = (link.resolve() for link in Path("/proc/self/fd").iterdir())
    records.send([link for link in links if link.suffix == ".lease"])
    if os.fork() == 0:
        records.send("the child runs")
        os.read(goes_on, 1)
        os._exit(0)
    records.recv()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_does_not_hide_the_death_of_its_parent(start):
    target, (goes_on, release) = start("tcp://127.0.0.1:0"), os.pipe()
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    parent = context.Process(target=die_after_a_fork, args=(target, theirs, goes_on))
    parent.start()
    try:
        records, _ = ours.recv(), ours.recv()
        assert records and all(is_locked(record) for record in records)
        ours.send("die")
        wait_until("the target notices", lambda: not target.controllers())
        wait_until("the locks go", lambda: not any(it.exists() and is_locked(it) for it in records))
    finally:
        os.write(release, b".")
        parent.join()
