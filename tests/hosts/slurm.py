"""Train under a real Slurm with four nodes, and run the manual's script through a requeue.

Usage: slurm.py PATH/oxteam
"""

import gzip
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from network import Host, isolate, run, wait_for

OXTEAM = Path(sys.argv[1]).resolve()
MANUAL = (Path(__file__).resolve().parents[2] / "docs/ranks.md").read_text()
ROWS, EPOCHS = 4000, 100
READ = "[ ! -e slow ] || sleep 1; cat"
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={shared}/munge.socket,cred_expire=10
StateSaveLocation={shared}/state
SlurmctldPidFile={shared}/slurmctld.pid
SlurmctldLogFile={shared}/slurmctld.log
SlurmdSpoolDir={shared}/local/spool
SlurmdPidFile={shared}/local/slurmd.pid
SlurmdLogFile={shared}/local/slurmd.log
SlurmdParameters=config_overrides
TmpFS={shared}/local
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=host[0-3] CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


def output(*words):
    return run(*words, stdout=subprocess.PIPE, timeout=120).stdout.strip()


def start_slurm(shared):
    (shared / "slurm.conf").write_text(SLURM_CONF.format(shared=shared))
    (shared / "bin").mkdir()
    (shared / "bin/oxteam").symlink_to(OXTEAM)
    os.environ.update(
        SLURM_CONF=f"{shared}/slurm.conf",
        PATH=f"{shared}/bin:{os.environ['PATH']}",
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl="self,tcp",
        UCX_TLS="self,tcp",
    )
    run("mungekey", "--create", "--keyfile=munge.key")
    files = [f"--{name}-file={shared}/munge.{name}" for name in ["key", "log", "pid", "seed"]]
    run("munged", "--force", f"--socket={shared}/munge.socket", *files, capture_output=True)
    run("slurmctld")
    for number in range(4):
        Host(shared, number).run("slurmd")
    wait_for("the nodes", lambda: output("sinfo", "-h", "-o", "%t %D") == "idle 4")


def configure(epochs):
    """Write the config. Slurm's signals also reach its two commands."""
    config = Path("data/train.toml").read_text().replace("epochs = 2", f"epochs = {epochs}")
    config = config.replace("[dataset]", f'[dataset]\nreaders = 1\npipe_command = "{READ}"')
    config = re.sub(r'"(train|test)"', r'"data/\1"', config)
    Path("ctr.toml").write_text(config + 'converter = "gzip"\nepochs = "all"\n')


def srun_trains():
    configure(2)
    command = ["oxteam", "train", "ctr.toml", "--json", "--quiet"]
    for plugin in ["pmix", "pmi2"]:
        report = output(
            "srun", "-N4", f"--mpi={plugin}", *command, f"--set=trainer.output={plugin}"
        )
        assert json.loads(report)["rows_used"] == 2 * ROWS, report
        assert len(list(Path(plugin).glob("dump/_SUCCESS-*"))) == 4
    weights = [
        Path(plugin, "model/weights.safetensors").read_bytes() for plugin in ["pmix", "pmi2"]
    ]
    assert weights[0] == weights[1]


def a_warned_job_resumes():
    configure(EPOCHS)
    Path("slow").touch()
    Path("train.sh").write_text(
        re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", MANUAL, re.S)[1]
    )
    job, log = output("sbatch", "--parsable", "--output=log", "train.sh"), Path("log")

    def state():
        return output("squeue", "-h", "--states=all", "-j", job, "-o", "%T")

    wait_for("training", lambda: log.exists() and "epoch" in log.read_text())
    # This brings the warning forward. The hold gives time to lift the limit before the restart.
    run("scontrol", "update", f"JobId={job}", "TimeLimit=4")
    # While the warning is on its way, the job's state may be SIGNALING.
    wait_for("the end of the first run", lambda: state() not in ["RUNNING", "SIGNALING"])
    run("scontrol", "hold", job)
    assert "can be resumed from" in log.read_text(), (state(), log.read_text()[-3000:])
    Path("slow").unlink()
    wait_for("the requeue", lambda: state() == "PENDING")
    run("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    run("scontrol", "release", job)
    wait_for("the end of the second run", lambda: state() in ["COMPLETED", "FAILED"])
    assert state() == "COMPLETED" and "resuming from" in log.read_text(), log.read_text()[-3000:]
    lines = (line for part in Path("out/dump").glob("part-*") for line in gzip.open(part))
    counts = Counter(line.split(b"\t")[0] for line in lines)
    assert (len(counts), set(counts.values())) == (ROWS, {EPOCHS})


shared = isolate()
os.chdir(shared)
run(OXTEAM, "synth", "data", "--rows", ROWS, capture_output=True)
start_slurm(shared)
for check in [srun_trains, a_warned_job_resumes]:
    check()
    print("ok", check.__name__)
