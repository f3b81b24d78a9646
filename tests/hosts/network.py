"""Hosts on one machine: namespaces on a bridge, each with its own name, address and folders.

Everything lies in namespaces that end with the script, and none has a route to the outside.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUBNET = "192.0.2.0/24"  # Reserved for documentation.
UNSHARE = "unshare --net --uts --ipc --mount --pid --fork --kill-child --mount-proc".split()


def run(*words, **options):
    return subprocess.run([*map(str, words)], check=True, text=True, **options)


def wait_for(what, condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def isolate():
    """Start this script again in namespaces of its own, and return the hosts' shared folder."""
    if os.getpid() != 1:
        with tempfile.TemporaryDirectory() as folder:
            command = [*UNSHARE, sys.executable, "-B", *sys.orig_argv[1:]]
            sys.exit(subprocess.run(command, env=os.environ | {"SHARED": folder}).returncode)
    shared = Path(os.environ["SHARED"])
    names = ["login", *(f"host{number}" for number in range(4))]
    lines = [f"192.0.2.{number} {name}\n" for number, name in enumerate(names, 1)]
    (shared / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
    run("mount", "--bind", shared / "hosts", "/etc/hosts")
    run("hostname", "login")
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "eth0", "up", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", "192.0.2.1/24", "dev", "eth0")
    for folder in ["local", "disks", "enter"]:
        (shared / folder).mkdir()
    # It stands in for ssh. Like ssh over a dead link, it goes on waiting when its host dies.
    (shared / "rsh").write_text(
        f'#!/bin/sh\nhost=$1; shift\n{shared}/enter/$host sh -c "$*"\nstatus=$?\n'
        f"[ -e {shared}/enter/$host ] || sleep inf\nexit $status\n"
    )
    (shared / "rsh").chmod(0o755)
    return shared


class Host:
    """A running host. `SHARED/local` is its own disk, which others see as `self.disk`."""

    def __init__(self, shared, number):
        self.name = f"host{number}"
        self.disk, self.enter = shared / "disks" / self.name, shared / "enter" / self.name
        self.disk.mkdir(exist_ok=True)
        init = [*UNSHARE, "bash", "-c", "sleep inf & wait"]
        self.holder = subprocess.Popen(init, stderr=subprocess.DEVNULL)
        children = Path(f"/proc/{self.holder.pid}/task/{self.holder.pid}/children")
        self.init = int(wait_for("a host", children.read_text))
        wait_for("its init", lambda: Path(f"/proc/{self.init}/comm").read_text() == "bash\n")
        folder = shlex.quote(str(shared))
        self.enter.write_text(f'#!/bin/sh\nexec nsenter -t {self.init} -a --wdns={folder} "$@"\n')
        self.enter.chmod(0o755)
        self.link = f"link{self.init}"
        run("ip", "link", "add", self.link, "type", "veth", "peer", "eth0", "netns", self.init)
        run("ip", "link", "set", self.link, "master", "eth0", "up")
        self.run("hostname", self.name)
        self.run("mount", "--bind", self.disk, shared / "local")
        self.run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        self.run("ip", "address", "add", f"192.0.2.{number + 2}/24", "dev", "eth0")
        for link in ["lo", "eth0"]:
            self.run("ip", "link", "set", link, "up")

    def run(self, *words, **options):
        return run(self.enter, *words, **options)

    def sent_bytes(self):
        lines = Path(f"/proc/{self.init}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if "eth0" in line)

    def runs(self, program):
        listed = self.run("ps", "-e", "-o", "stat=,comm=", capture_output=True).stdout
        rows = map(str.split, listed.splitlines())
        return any(row[1] == program and not row[0].startswith("Z") for row in rows)

    def cut_off(self):
        """Drop its packets silently, as a pulled cable does."""
        run("bridge", "link", "set", "dev", self.link, "state", "0")

    def kill(self):
        """End all its processes, and let it tell nobody, as a power cut does."""
        self.cut_off()
        self.enter.unlink()
        os.kill(self.init, signal.SIGKILL)
        self.holder.wait()
