"""Other libraries on a byte range, and the examples."""

import io
import random
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import checkpoint
import farblock
import loader
from conftest import MIB, SIZE, noise


@pytest.mark.parametrize("buffering", [0, -1, 100])
def test_a_file_agrees_with_one_in_memory_and_keeps_to_its_range(target, disk, buffering):
    rng, model = random.Random(1), io.BytesIO(bytes(10_000))
    with disk.open(1000, 10_000, "r+b", buffering=buffering) as file:
        for seed in range(200):
            position, length = rng.randrange(10_001), rng.randrange(3000)
            assert file.seek(position - 10_000, io.SEEK_END) == model.seek(position)
            if rng.random() < 0.5:
                data = noise(seed, min(length, 10_000 - position))
                assert file.write(data) == model.write(data)
            else:
                assert file.read(length - 1) == model.read(length - 1)
            assert file.tell() == model.tell()
    assert target.contents(0, 12_000) == bytes(1000) + model.getvalue() + bytes(1000)


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_a_write_that_does_not_fit_leaves_those_before_it(target, disk, mode):
    with disk.open(0, 150, mode) as file:
        file.write(b"a" * 100)
        with pytest.raises(farblock.NoSpaceError):
            file.write(b"b" * 100)
    assert target.contents(0, 200) == b"a" * 100 + bytes(100)


def test_closing_the_disk_or_ending_the_program_writes_what_is_buffered(target):
    with target.connect() as disk:
        file = disk.open(mode="wb")
        file.write(b"closed")
    assert target.contents(0, 6) == b"closed"
    program = f"import farblock; f = farblock.connect({target.url!r}).open(mode='r+b')"
    subprocess.run([sys.executable, "-c", f"{program}; f.write(b'exited')"], check=True)
    assert target.contents(0, 6) == b"exited"


def test_a_child_does_not_write_its_copy_of_a_buffer(target):
    program = f"""if True:
        import farblock, os, sys
        file = farblock.connect({target.url!r}).open(mode="wb")
        file.write(b"old")
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)
            sys.exit()
        file.seek(0), file.write(b"new"), file.close(), os.write(writer, b".")
        os.waitpid(child, 0)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    assert target.contents(0, 3) == b"new"


def test_a_batch_takes_one_offset_for_each_row(disk):
    with pytest.raises(farblock.InvalidArgumentError, match="2 offsets for 4 rows"):
        disk.read_batch(iter([0, 4096]), np.zeros((4, 512), "i8"))


def test_a_file_refuses_what_does_not_fit_or_was_not_asked_for(target, disk):
    with pytest.raises(farblock.NoSpaceError), disk.open(0, 4, "wb") as file:
        file.write(b"too long")
    with pytest.raises(io.UnsupportedOperation), disk.open(buffering=0) as file:
        file.write(b"x")
    with pytest.raises(farblock.OutOfRangeError):
        disk.open(1, SIZE)
    with pytest.raises(ValueError, match="'rb'"):
        disk.open(mode="r")
    assert target.contents(0, 8) == bytes(8)


def test_numpy_tarfile_and_pyarrow_share_a_namespace(disk):
    array, table = np.arange(300_000).reshape(100, -1), pa.table({"x": range(50_000)})
    with disk.open(1, 4 * MIB, "wb") as file:
        np.save(file, array)
    with disk.open(5 * MIB, MIB, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(__file__, "test")
    with disk.open(7 * MIB + 3, mode="wb") as file:
        pq.write_table(table, file)
        length = file.tell()

    assert (np.load(disk.open(1, 4 * MIB)) == array).all()
    with tarfile.open(fileobj=disk.open(5 * MIB, MIB)) as archive, open(__file__, "rb") as source:
        assert archive.extractfile("test").read() == source.read()
    assert pq.read_table(disk.open(7 * MIB + 3, length)) == table


def model(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((1000, 700), np.float32)
    bias, pairs = rng.random(7).astype(np.float16), np.ones(3, [("a", "i4"), ("b", "f4")])
    return {"weights": weights.T, "bias": bias, "step": np.array(seed), "pairs": pairs}


def test_a_checkpoint_that_is_cut_short_leaves_the_one_before(disk, monkeypatch):
    with pytest.raises(ValueError, match="no checkpoint"):
        checkpoint.load(disk)
    for seed in range(3):
        checkpoint.save(disk, model(seed))
        np.testing.assert_equal(checkpoint.load(disk), model(seed))
    monkeypatch.setattr(disk, "flush", sys.exit)
    with pytest.raises(SystemExit):
        checkpoint.save(disk, model(3))
    np.testing.assert_equal(checkpoint.load(disk), model(2))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_loader_gives_each_sample_once_in_shuffled_order(disk, method):
    stored = np.arange(1000 * 30 * 9, dtype=np.int32).reshape(1000, 30, 9)
    with disk.open(mode="wb") as file:
        np.save(file, stored)
    batches = loader.epoch(
        loader.Samples(disk), batch_size=64, workers=3, seed=1, start_method=method
    )
    expected = stored[np.random.default_rng(1).permutation(1000)]
    assert (np.concatenate(list(batches)) == expected).all()


def test_the_examples_run_as_commands(target, tmp_path):
    def run(module, *words):
        return subprocess.check_output([sys.executable, module.__file__, *words], cwd=tmp_path)

    np.savez(tmp_path / "model.npz", **model(1))
    run(checkpoint, "save", target.url, "model.npz")
    run(checkpoint, "load", target.url, "restored.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "restored.npz")), model(1))
    np.save(tmp_path / "samples.npy", np.arange(3000).reshape(1000, 3))
    run(loader, "store", target.url, "samples.npy")
    assert float(run(loader, "mean", target.url)) == 1499.5
