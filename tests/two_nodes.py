"""Two nodes on this machine, with a Slurm cluster on them if asked. It takes root and Linux.

Each node has its own network, host name and processes, and a virtual cable joins the two. They
reach nothing else, and all that runs on them ends with them. They share this machine's files.
"""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

ADDRESSES = {"node09": "10.0.0.1", "node10": "10.0.0.2"}
FIRST, SECOND = ADDRESSES
INTERFACE = "cable"
_NAMESPACES = "--net", "--uts", "--mount", "--pid"
_SLURM = """
ClusterName=test
SlurmctldHost=node09
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
GresTypes=gpu
NodeName=node[09-10] CPUs=128 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


class TwoNodes:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}

    def prefix(self, node):
        """What runs a command on `node`."""
        return ["nsenter", f"--target={self.processes[node]}", *_NAMESPACES, f"--wd={self.folder}"]

    def run(self, *command, node=FIRST, check=True, **variables):
        """The output of `command`."""
        done = subprocess.run(
            [*self.prefix(node), *map(str, command)],
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert not (check and done.returncode), done.stdout
        return done.stdout

    def start_slurm(self):
        require("slurmctld", "slurmd", "sbatch", "srun", "sinfo", "squeue", "scontrol")
        (self.folder / "slurm.conf").write_text(_SLURM.format(folder=self.folder))
        # Slurm needs a device file for each GPU, and only hands out their numbers.
        for index in range(8):
            os.mknod(self.folder / f"gpu{index}", 0o20600, os.stat(os.devnull).st_rdev)
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-7]\n")
        self.run("slurmctld")
        for node in ADDRESSES:
            self.run("slurmd", "-N", node, node=node)
        _wait_for(lambda: self.run("sinfo", "-ho", "%D %t", check=False) == "2 idle\n")

    def submit(self, script, *options, arguments=()):
        """The output of a batch job, which must succeed. `sbatch --wait` would look too seldom."""
        (self.folder / "job").write_text(script)
        job = self.run("sbatch", "--parsable", "-o", "out", *options, "job", *arguments).strip()
        _wait_for(lambda: not self.run("squeue", "--noheader"))
        output = (self.folder / "out").read_text()
        assert "JobState=COMPLETED" in self.run("scontrol", "show", "job", job), output
        return output


@contextmanager
def two_nodes(folder):
    require("unshare", "nsenter", "ip")
    if subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    hosts = {"localhost": "127.0.0.1", **ADDRESSES}
    (folder / "hosts").write_text("".join(f"{x} {name}\n" for name, x in hosts.items()))
    nodes = TwoNodes(folder)
    with ExitStack() as stack:
        for node in ADDRESSES:
            # The shell is the node's first process. It reaps orphans, and ends with its input.
            start = f"hostname {node} && mount --bind {folder}/hosts /etc/hosts && echo && cat; :"
            command = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "sh", "-c", start]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            assert holder.stdout.readline()
            children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
            nodes.processes[node] = int(children.read_text())
        first, second = (f"name {INTERFACE} netns {x}" for x in nodes.processes.values())
        subprocess.run(f"ip link add {first} type veth peer {second}".split(), check=True)
        for node, address in ADDRESSES.items():
            nodes.run("ip", "address", "add", f"{address}/24", "dev", INTERFACE, node=node)
            for interface in ("lo", INTERFACE):
                nodes.run("ip", "link", "set", interface, "up", node=node)
        yield nodes


def _wait_for(ready):
    deadline = time.monotonic() + 400
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.5)
