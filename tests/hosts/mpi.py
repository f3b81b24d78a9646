"""Train on four hosts over TCP, lose one of them, and resume.

Usage: mpi.py PATH/oxteam
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from network import Host, isolate, run, wait_for

OXTEAM = Path(sys.argv[1]).resolve()
ROWS, EPOCHS, TIMEOUT = 20_000, 4, 14
LAUNCHERS = {
    "Open MPI": "mpirun.openmpi --allow-run-as-root --bind-to none --mca plm_rsh_agent {rsh}"
    " --mca plm_rsh_no_tree_spawn 1 --mca pml ob1 --mca btl self,tcp --host",
    "MPICH": "mpirun.mpich -launcher rsh -launcher-exec {rsh} -iface eth0"
    " -genv UCX_TLS self,tcp -hosts",
}
KEYS = [
    f"trainer.epochs={EPOCHS}",
    "dataset.batch_size=64",
    "dataset.shard=batches",
    "dataset.readers=1",
    "checkpoint.every_batches=120",
    "checkpoint.keep=100",
    "dump.epochs=all",
    "dump.format=exact",
]


class Job:
    """Each host reads its own copy of the data, and keeps its own log."""

    def __init__(self, launcher, hosts, output, dump, timeout=60, worker="sync"):
        keys = [
            *KEYS,
            "trainer.batches_per_step=12" if worker == "sync" else f"trainer.worker={worker}",
            f"trainer.output={output}",
            f"dump.path={dump}",
            f"trainer.timeout={timeout}",
        ]
        command = [OXTEAM, "train", "local/data/train.toml", "--resume", "--json"]
        command += [f"--set={key}" for key in keys]
        words = LAUNCHERS[launcher].format(rsh=shared / "rsh").split()
        words += [",".join(host.name for host in hosts), "-n", str(len(hosts))]
        self.hosts = hosts
        self.launcher = subprocess.Popen(
            [*words, "sh", "-c", 'exec "$@" 2> local/log', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def logs(self):
        return [(host.disk / "log").read_text() for host in self.hosts]

    def succeeds(self):
        report = self.launcher.communicate(timeout=300)[0]
        assert self.launcher.returncode == 0, self.logs()
        assert json.loads(report)["rows_used"] == EPOCHS * ROWS, report


def gather(hosts, dump):
    """Copy the hosts' parts of a dump into one folder. No two may have a file of the same name."""
    Path(dump).mkdir()
    for file in (file for host in hosts for file in (host.disk / dump).iterdir()):
        assert not Path(dump, file.name).exists(), file
        shutil.copy(file, dump)


def lose_host(job, output, how):
    wait_for("a checkpoint", Path(output, "checkpoints/checkpoint-000002").exists)
    lost, started = job.hosts[2], time.monotonic()
    how(lost)
    alive = [host for host in job.hosts if host.enter.exists()]
    wait_for("the ranks", lambda: not any(host.runs(OXTEAM.name) for host in alive), TIMEOUT + 30)
    ended = time.monotonic() - started
    print(
        f"   every rank ended {ended:.1f} s after `{how.__name__}`, with a timeout of {TIMEOUT} s"
    )
    for host, log in zip(job.hosts, job.logs()):
        if host is not lost:
            assert "there is no answer from rank 2 on host2:" in log, log
        elif host in alive:
            assert "rank 2 on host2 may be cut off" in log, log
    # Open MPI's launcher goes on waiting for the lost host.
    job.launcher.kill()
    assert job.launcher.wait() != 0
    if lost in alive:
        lost.kill()


def weights(output):
    return Path(output, "model/weights.safetensors").read_bytes()


def check(launcher, hosts):
    before = [host.sent_bytes() for host in hosts]
    Job(launcher, hosts, "whole", "local/whole-dump").succeeds()
    assert all(host.sent_bytes() > sent + ROWS * 8 for host, sent in zip(hosts, before))
    gather(hosts, "whole-dump")

    # The host comes back with its disk, which has its part of the dump.
    lose_host(Job(launcher, hosts, "four", "local/four-dump", TIMEOUT), "four", Host.cut_off)
    others = [hosts[0], hosts[1], hosts[3]]
    refused = Job(launcher, others, "four", "local/four-dump")
    assert refused.launcher.wait(120) != 0 and "has lost lines" in "".join(refused.logs())
    hosts[2] = Host(shared, 2)
    job = Job(launcher, hosts, "four", "local/four-dump")
    job.succeeds()
    assert "resuming from" in job.logs()[0] and weights("four") == weights("whole")
    gather(hosts, "four-dump")
    run(OXTEAM, "dump", "diff", "whole-dump", "four-dump", stdout=subprocess.DEVNULL)

    # The host stays away, so the dump is in the shared folder.
    lose_host(Job(launcher, hosts, "three", "three/dump", TIMEOUT), "three", Host.kill)
    job = Job(launcher, others, "three", "three/dump")
    job.succeeds()
    assert "resuming from" in job.logs()[0]
    run(
        OXTEAM,
        "dump",
        "diff",
        "whole-dump",
        "three/dump",
        "--tolerance=1e-3",
        stdout=subprocess.DEVNULL,
    )


def check_downpour(launcher, hosts):
    job = Job(launcher, hosts, "async", "async/dump", TIMEOUT, "downpour")
    lose_host(job, "async", Host.cut_off)
    job = Job(launcher, [*hosts[:2], hosts[3]], "async", "async/dump", worker="downpour")
    job.succeeds()
    lines = sum(len(part.read_bytes().splitlines()) for part in Path("async/dump").glob("part-*"))
    assert "resuming from" in job.logs()[0] and lines == EPOCHS * ROWS, lines


shared = isolate()
os.chdir(shared)
for launcher in LAUNCHERS:
    print(launcher, flush=True)
    hosts = [Host(shared, number) for number in range(4)]
    for host in hosts:
        host.run(OXTEAM, "synth", "local/data", "--rows", ROWS, capture_output=True)
    check(launcher, hosts)
    hosts[2] = Host(shared, 2)
    check_downpour(launcher, hosts)
    for host in hosts:
        if host.enter.exists():
            host.kill()
        shutil.rmtree(host.disk)
    for folder in ["whole", "whole-dump", "four", "four-dump", "three", "async"]:
        shutil.rmtree(folder)
