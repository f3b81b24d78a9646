"""The package in processes of its own: as a command, on a terminal, in a notebook, under MPI."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from jupyter_client.manager import KernelManager

import oxteam
from support import COMMAND, DEADLINE, command, make_config

MPIRUN = "mpirun.mpich -launcher fork -hosts 127.0.0.1 -iface lo -n 2".split()


@pytest.fixture
def prelude(clicks):
    """Code that defines `config` and `rows`."""
    pq.write_table(clicks, "clicks.parquet")
    rows = "pyarrow.parquet.read_table('clicks.parquet')"
    return f"import oxteam, pyarrow.parquet\nconfig, rows = {make_config()!r}, {rows}\n"


def test_the_command_has_the_exit_codes_of_the_binary():
    assert command("--version").stdout == f"oxteam {oxteam.__version__}\n"
    assert oxteam.__version__ == importlib.metadata.version("oxteam")
    usage, missing = command("trian"), command("train", "none.toml")
    assert (usage.returncode, missing.returncode) == (2, 2)
    assert "Usage: oxteam" in usage.stderr and missing.stderr.startswith("error: cannot read")
    Path("a").write_text("\tx:1:1\n")
    Path("b").write_text("\tx:1:2\n")
    assert [command("dump", "diff", "a", it).returncode for it in "ab"] == [0, 1]


def test_the_command_imports_no_large_library():
    code = "import sys, oxteam.__main__; print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE) == b"set()\n"


def test_ctrl_c_stops_the_command_after_a_checkpoint():
    command("synth", "demo", "--rows", "2000")
    arguments = [COMMAND, "train", "demo/train.toml", "--set", "trainer.epochs=1000000"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if line.startswith("epoch 1/"))
        run.send_signal(signal.SIGINT)
        rest = run.stderr.read()
    assert run.returncode == 1 and "checkpoints/checkpoint-" in rest and "Traceback" not in rest


def test_a_terminal_shows_a_bar_that_makes_room_for_other_output(prelude):
    ours, theirs = pty.openpty()
    code = prelude + "oxteam.train(config, rows, on_epoch=lambda it: print('mine'))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, stderr=theirs) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # This is how a terminal says that it has been closed.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert run.returncode == 0
    assert re.search(rb"\r#+-+ epoch 1/2, [\d,]+ rows/s, loss 0\.\d+[^\n]*\r +\rmine\r\n", shown)
    assert shown.endswith(b"  \r")


def test_a_notebook_shows_a_bar_and_can_interrupt(prelude):
    manager = KernelManager(transport="ipc", connection_file="kernel.json")
    manager.start_kernel()
    client, bars, errors = manager.client(), [], []

    def watch(message):
        content = message["content"]
        errors.extend([content["ename"]] if message["msg_type"] == "error" else [])
        if message["msg_type"] in ["display_data", "update_display_data"]:
            bars.append((content["transient"]["display_id"], content["data"]["text/html"]))
            if sum("rows/s" in it for _, it in bars) == 1 and "rows/s" in bars[-1][1]:
                manager.interrupt_kernel()

    try:
        client.start_channels()
        client.wait_for_ready(DEADLINE)
        code = prelude + "oxteam.train(config, rows, overrides='trainer.epochs=1000000')"
        client.execute_interactive(code, output_hook=watch, timeout=DEADLINE)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len({display for display, _ in bars}) == 1
    assert bars[0][1].startswith("<progress") and bars[-1][1] == ""
    assert errors == ["KeyboardInterrupt"] and list(Path("out/checkpoints").iterdir())


@pytest.mark.skipif(not shutil.which(MPIRUN[0]), reason="needs Debian's mpich")
def test_ranks_train_one_model_on_a_frame(prelude, clicks):
    """The second run shows that MPI outlives the first."""
    Path("job.py").write_text(
        prelude + "import json, os\n"
        "reports = [oxteam.train(config, rows, overwrite=True) for _ in range(2)]\n"
        "with open(f'{os.environ[\"PMI_RANK\"]}.json', 'w') as file: json.dump(reports[1], file)\n"
    )
    environment = os.environ | {"UCX_TLS": "self,sm"}
    subprocess.run(
        [*MPIRUN, sys.executable, "job.py"], env=environment, check=True, timeout=DEADLINE
    )
    alone = oxteam.train(make_config("alone"), clicks)
    for rank in range(2):
        report = json.loads(Path(f"{rank}.json").read_text())
        assert report["rows_used"] == alone["rows_used"]
        assert report["train"] == pytest.approx(alone["train"], abs=1e-5)
