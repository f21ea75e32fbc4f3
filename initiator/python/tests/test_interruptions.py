"""Ctrl-C, cancellation and other threads, while a target does not answer.

The keep-alive is longer than any test, so only a cancellation gets the memory back.
"""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import farblock
from conftest import HOST, MIB, noise, wait_until


def interrupt_soon():
    """Its thread can run only if the call under way has released the GIL."""
    # A shell's background job starts with the signal ignored, and Python would leave it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()


@pytest.mark.parametrize("is_registered", [False, True])
def test_after_ctrl_c_the_target_cannot_fill_the_buffer(target, disk, is_registered):
    out, data = np.zeros(20 * MIB, np.uint8), noise(1, 20 * MIB)
    if is_registered:
        disk.register(out)
    disk.write_at(0, data)
    target.freeze()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        disk.read_into(0, out)
    out[:] = 7
    target.thaw()
    assert disk.read_at(0, len(data)) == data
    assert (out == 7).all()


@pytest.mark.parametrize("is_registered", [False, True])
def test_an_interrupted_write_takes_no_later_bytes_and_undoes_nothing(target, disk, is_registered):
    data = np.ones(4 * MIB, np.uint8)
    if is_registered:
        disk.register(data)
    disk.flush()
    target.freeze()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        disk.write_at(0, data)
    data[:] = 2
    target.thaw()
    disk.write_at(0, b"\3" * MIB)
    disk.flush()
    assert set(target.contents(0, MIB)) == {3} and 2 not in target.contents(0, 4 * MIB)


def test_an_interrupted_change_that_was_not_sent_never_is(target, disk):
    disk.flush()
    target.freeze()
    # This closes the connection, so that there is none to send on.
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        disk.read_at(0, 512)
    block = disk.info.block_size
    for change in (
        lambda: disk.register_key(99),
        lambda: disk.compare_and_write(0, bytes(block), b"x" * block),
    ):
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            change()
    target.thaw()
    disk.register_key(7)
    assert [it.key for it in disk.reservations().registrants] == [7]
    assert disk.read_at(0, block) == bytes(block)


@pytest.mark.parametrize("flushes", [False, True])
def test_one_ctrl_c_leaves_a_file_and_its_disk(target, flushes):
    with pytest.raises(KeyboardInterrupt), target.connect() as disk, disk.open(mode="wb") as file:
        target.freeze()
        interrupt_soon()
        file.write(b"x")
        if flushes:
            file.flush()
    assert file.closed and disk.closed


def test_ctrl_c_ends_a_connect(target):
    target.freeze()
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        target.connect()


def test_close_ends_the_calls_of_other_threads(target, disk):
    disk.flush()
    target.freeze()
    threading.Timer(0.2, disk.close).start()
    with pytest.raises(farblock.ClosedError):
        disk.read_at(0, MIB)


def test_tasks_run_at_once_and_a_timeout_frees_the_buffer(target):
    async def main():
        async with farblock.connect_async(target.url, host_nqn=HOST, keep_alive=300) as disk:
            blocks = [noise(seed, 1000) for seed in range(3000)]
            await asyncio.gather(*(disk.write_at(4096 * at, it) for at, it in enumerate(blocks)))
            assert (
                await asyncio.gather(*(disk.read_at(4096 * at, 1000) for at in range(3000)))
                == blocks
            )

            out = bytearray(MIB)
            target.freeze()
            waiting = asyncio.create_task(disk.read_at(0, 1000))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(disk.read_into(0, out), 0.2)
            # No view of it is left, or it could not change its size.
            out.append(0)
            target.thaw()
            assert await waiting == blocks[0] and not any(out)
            await disk.register_key(5)
            assert (await disk.reservations()).registrants[0].key == 5

    asyncio.run(main())


def test_both_disks_have_the_same_calls():
    def calls(kind):
        public = (it for it in vars(kind).items() if not it[0].startswith("_"))
        return {name: call.__annotations__ for name, call in public if name != "open"}

    assert calls(farblock.AsyncDisk) == calls(farblock.Disk)


def test_a_disk_that_is_forgotten_disconnects(target):
    target.connect().flush()
    wait_until("it disconnects", lambda: not target.controllers())
