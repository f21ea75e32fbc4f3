"""Each test gets a farblockd of its own, which serves a file."""

import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import farblock

NQN = "nqn.2026-12.org.example:test"
HOST = "nqn.2026-12.org.example:host"
MIB = 1 << 20
SIZE = 32 * MIB


def pytest_addoption(parser):
    parser.addoption("--listen", default="tcp://127.0.0.1:0", help="where the targets listen")


def wait_until(what, has_happened):
    deadline = time.monotonic() + 120
    while not (found := has_happened()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.01)
    return found


def program(name):
    return Path(os.environ["FARBLOCK_BINARIES"]) / name


class Target:
    def __init__(self, folder, address, access, nqn):
        self.file, self.log, config = folder / "disk", folder / "log", folder / "config.toml"
        config.write_text(f"""
            state_dir = "state"
            control_socket = "control"
            listener = [{{ address = "{address}" }}]
            [[subsystem]]
            nqn = "{nqn}"
            namespace = [{{ id = 1, path = "disk", size = {SIZE} }}]
            {access}
        """)
        with self.log.open("w") as log:
            command = [program("farblockd"), "serve", "--config", config]
            self.process = subprocess.Popen(command, stderr=log)

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"listening on (\S+)\n", self.log.read_text())

        self.address = wait_until("the target listens", listening)[1]
        self.url = f"{self.address}/{nqn}/1"

    def connect(self, **options):
        return farblock.connect(self.url, **{"host_nqn": HOST, "keep_alive": 300, **options})

    def contents(self, offset, length):
        with self.file.open("rb") as file:
            return os.pread(file.fileno(), length, offset)

    def controllers(self):
        command = [
            program("farblockd"),
            "status",
            "--json",
            "--control",
            self.log.with_name("control"),
        ]
        return json.loads(subprocess.check_output(command))["subsystems"][0]["controllers"]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def end(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start(request, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))

    def start_target(address=None, access="allow_any_host = true", nqn=NQN):
        address = address or request.config.getoption("--listen")
        target = Target(tmp_path_factory.mktemp("target"), address, access, nqn)
        request.addfinalizer(target.end)
        return target

    return start_target


@pytest.fixture
def target(start):
    return start()


@pytest.fixture
def disk(target):
    with target.connect() as connected:
        yield connected


def noise(seed, length):
    return random.Random(seed).randbytes(length)
