"""Reading and writing buffers of every kind."""

import array
import ctypes
import errno
import mmap
import os
import pickle
import random
import subprocess

import numpy as np
import pytest

import farblock
from conftest import HOST, MIB, SIZE, noise, program


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(5000),
        lambda: mmap.mmap(-1, 3 * MIB + 1),
        lambda: array.array("d", bytes(800)),
        lambda: (ctypes.c_uint32 * 100)(),
        lambda: np.zeros((3, 1000, 7), np.float16),
        lambda: np.zeros(10, ">i4"),
        lambda: np.zeros(4, [("Other", "u2"), ("b", "f8")]),
        lambda: np.zeros((), np.int64),
        lambda: np.zeros((0, 3)),
    ],
)
def test_any_buffer_is_filled_and_written(target, disk, make):
    buffer = make()
    data = noise(1, memoryview(buffer).nbytes)
    disk.write_at(77, data)
    disk.read_into(77, buffer)
    assert memoryview(buffer).tobytes() == data == disk.read_at(77, len(data))
    disk.write_at(16 * MIB, buffer, durable=True)
    assert target.contents(16 * MIB, len(data)) == data


@pytest.mark.parametrize("is_registered", [False, True])
def test_batches_agree_with_a_model(target, disk, is_registered):
    rng, model, arena = random.Random(1), bytearray(SIZE), np.zeros(8 * MIB, np.uint8)
    if is_registered:
        disk.register(arena)
    for unit in [1, 512, 4096]:
        # More than run at once, and close enough to overlap.
        lengths = [rng.randrange(20_000) // unit * unit for _ in range(300)]
        offsets = [rng.randrange(4 * MIB) // unit * unit for _ in lengths]
        data = arena[: sum(lengths)]
        data[:] = np.frombuffer(noise(unit, len(data)), np.uint8)
        pieces = np.split(data, np.cumsum(lengths)[:-1])
        for offset, piece in zip(offsets, pieces, strict=True):
            model[offset : offset + len(piece)] = piece.tobytes()
        disk.write_batch(offsets, data, lengths)
        assert target.contents(0, SIZE) == model

        offsets.reverse()
        disk.read_batch(np.array(offsets, ">i8"), pieces)
        assert data.tobytes() == b"".join(
            model[at : at + length] for at, length in zip(offsets, lengths, strict=True)
        )
        rows = arena[: 300 * 4096].reshape(300, 4096)
        disk.read_batch(np.array(offsets), rows)
        assert rows.tobytes() == b"".join(model[at : at + 4096] for at in offsets)


def test_a_list_of_buffers_is_one_range(disk):
    disk.write_at(10, [b"far", b"", bytearray(b"block")])
    disk.write_zeroes(11, 1)
    first, second = bytearray(2), bytearray(6)
    disk.read_into(10, (first, second))
    assert first + second == b"f\0rblock"
    disk.discard(0, SIZE)
    disk.flush()


def test_a_registered_buffer_cannot_move_until_it_is_unregistered(disk):
    buffer = bytearray(4096)
    with disk.register(buffer):
        with pytest.raises(BufferError):
            buffer.append(0)
        with pytest.raises(farblock.UnsupportedError, match="already"):
            disk.register(buffer)
    buffer.append(0)
    disk.register(buffer)
    disk.close()
    buffer.append(0)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda disk: disk.read_into(0, b"constant"), "read-only"),
        (lambda disk: disk.read_into(0, np.zeros(2, object)), "Python objects"),
        (lambda disk: disk.write_at(0, np.ones((4, 4)).T), "ascontiguousarray"),
        (lambda disk: disk.write_at(-1, b"x"), "negative"),
        (lambda disk: disk.read_at(0, -1), "negative"),
        (lambda disk: disk.read_batch([0, 1], bytearray(3)), "do not divide"),
        (lambda disk: disk.write_batch([0, 1], [b"x"]), "2 offsets"),
        (lambda disk: disk.write_batch([0], b"xy", [3]), "Make them equal"),
        (lambda disk: disk.acquire(1, 9), "ReservationKind"),
        (lambda disk: farblock.connect("node1"), "rdma://"),
        (lambda disk: farblock.connect("tcp://127.0.0.1:1", depht=3), "depht"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(target, disk, mistake, words):
    with pytest.raises(farblock.InvalidArgumentError, match=words) as raised:
        mistake(disk)
    assert isinstance(raised.value, ValueError) and raised.value.errno == errno.EINVAL
    assert target.contents(0, 4096) == bytes(4096)


def test_a_batch_with_one_bad_range_writes_nothing(target, disk):
    with pytest.raises(farblock.OutOfRangeError):
        disk.write_batch([0, SIZE], [b"good", b"bad"])
    with pytest.raises(farblock.OutOfRangeError):
        disk.read_at(0, 1 << 60)
    assert target.contents(0, 4) == bytes(4)


def test_errors_are_the_standard_ones(start):
    target = start(access=f"host = [{{ nqn = '{HOST}' }}]")
    with pytest.raises(PermissionError, match="allowed hosts"):
        target.connect(host_nqn="nqn.2026-12.org.example:stranger")
    with pytest.raises(FileNotFoundError):
        farblock.connect(target.url[:-1] + "2", host_nqn=HOST)
    disk = target.connect(deadline=0.2)
    target.end()
    with pytest.raises(TimeoutError) as raised:
        disk.flush()
    assert pickle.loads(pickle.dumps(raised.value)).errno == errno.ETIMEDOUT
    assert disk.paths[0].state == "connecting"
    with pytest.raises(ConnectionError):
        target.connect()
    disk.close()
    with pytest.raises(farblock.ClosedError):
        disk.flush()


def test_a_key_is_taken_from_a_file_or_from_text(start, tmp_path):
    key = tmp_path / "key"
    subprocess.run([program("farblock"), "key", "generate", key], check=True)
    target = start(access=f"host = [{{ nqn = '{HOST}', dhchap_key_file = '{key}' }}]")
    with pytest.raises(farblock.AccessDeniedError):
        target.connect()
    for options in [{"dhchap_key_file": key}, {"dhchap_key": key.read_text()}]:
        with target.connect(**options, data_digest=True, deadline=None) as disk:
            assert disk.size == SIZE and "DHHC" not in repr(disk)


def test_reservations_keep_another_host_out(target, disk):
    kind = farblock.ReservationKind.WRITE_EXCLUSIVE
    disk.register_key(1)
    disk.replace_key(1, 7)
    disk.acquire(7, kind)
    assert disk.reservations().registrants == (farblock.Registrant(disk.info.host_id, 7, True),)
    with target.connect(host_nqn="nqn.2026-12.org.example:other") as other:
        with pytest.raises(farblock.ReservationConflictError):
            other.write_at(0, bytes(4096))
        other.register_key(8)
        other.preempt(8, 7, kind)
        assert [host.key for host in other.reservations().registrants] == [8]
        other.release(8, kind)
        other.unregister_key(8)
    assert disk.reservations().kind is None
    free, taken = bytes(disk.block_size), b"x" * disk.block_size
    disk.compare_and_write(0, free, taken)
    with pytest.raises(farblock.MiscompareError):
        disk.compare_and_write(0, free, taken)


def test_a_dma_buf_works_on_the_stand_in_card_and_is_refused_elsewhere(target, disk):
    fd, data = os.memfd_create("device"), noise(1, 8192)
    os.write(fd, data + bytes(8192))
    if "FARBLOCK_CARD_LOG" not in os.environ:
        with pytest.raises(farblock.UnsupportedError, match="dma-buf"):
            disk.register_dma_buf(fd, 16384)
        return
    memory = disk.register_dma_buf(fd, 16384)
    disk.write_at(0, memory[:8192])
    disk.read_batch([4096, 0], memory[8192:])
    assert target.contents(0, 8192) == data
    assert os.pread(fd, 8192, 8192) == data[4096:] + data[:4096]
