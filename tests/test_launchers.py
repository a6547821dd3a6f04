"""Finding and joining a job: from stand-in variables, and under real launchers on two nodes."""

import os
import re
import socket
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from ring_attention.launch import launch
from ring_attention.launchers import find_place, meeting_point
from ring_attention.transport import LostPeerError
from two_nodes import ADDRESSES, FIRST, require, two_nodes

ROOT = Path(__file__).parents[1]

# What the last of four ranks gets on two nodes. The real launchers are held to these below.
BATCH = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = {
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
    "SLURM_STEP_NODELIST": "node[09-10]",
}
PMI = {"PMI_RANK": "3", "PMI_SIZE": "4"}
MPICH = PMI | {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
# srun's part, where it starts a torchrun or a daemon of mpirun on each node.
DAEMONS = SRUN | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "GROUP_WORLD_SIZE": "2"}
ADDRESS = {"MASTER_ADDR": "first"}
OPEN_MPIRUN = "mpirun.openmpi --allow-run-as-root --bind-to none"


def found(variables, resolves=True):
    """The rank, the size, the local rank and the host, or `None` for a process that is alone."""
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(socket, "getaddrinfo", side_effect=None if resolves else socket.gaierror),
    ):
        place = find_place()
        return place and (place.rank, place.size, place.local_rank, meeting_point(place)[0])


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        (SRUN, "node09"),
        (SRUN | PMI, "node09"),
        (SRUN | {"WORLD_SIZE": "4"}, "node09"),
        (SRUN | {"WORLD_SIZE": "4", "RANK": "3"}, "node09"),
        (SRUN | {"SLURM_PTY_PORT": "46071"}, "node09"),  # Inherited from an interactive shell.
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4"}, "127.0.0.1"),
        (SRUN | {"SLURM_STEP_NODELIST": "r[2,4-5]n[007-010]-ib,other[1-2]"}, "r2n007-ib"),
        (SRUN | {"SLURM_STEP_NODELIST": "alpha,beta[1,2]"}, "alpha"),
        (SRUN | ADDRESS, "first"),
        (DAEMONS | TORCHRUN | ADDRESS, "first"),
        (DAEMONS | MPICH | ADDRESS, "first"),
        (BATCH | OPEN_MPI | ADDRESS, "first"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1"),
        (MPICH | {"MPI_LOCALNRANKS": "4"}, "127.0.0.1"),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, host):
    with mock.patch.object(os, "isatty", return_value=False):
        assert found(variables) == (3, 4, 1, host)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (OPEN_MPI, "where rank 0 runs.*mpirun -x MASTER_ADDR=HOST"),
        (DAEMONS | MPICH, "where rank 0 runs.*MASTER_ADDR=HOST mpirun"),
        (SRUN, "'node09', has no address here.*export MASTER_ADDR=HOST"),
        (DAEMONS | TORCHRUN | {"GROUP_WORLD_SIZE": "1"}, "srun started 2 tasks.*separate jobs"),
        (OPEN_MPI | {"RANK": "0", "WORLD_SIZE": "1"}, "mpirun started 4 tasks.*separate jobs"),
        ({"WORLD_SIZE": "4"}, "RANK is not"),
        (TORCHRUN | {"RANK": "4"}, "RANK is 4, but must be below WORLD_SIZE"),
        (TORCHRUN | {"RANK": "-1"}, "RANK is '-1'"),
        (SRUN | ADDRESS | {"MASTER_PORT": "$PORT"}, "MASTER_PORT is"),
    ],
)
def test_what_is_missing_or_at_odds_is_named(variables, words):
    with pytest.raises(ValueError, match=words):
        found(variables, resolves=False)


def test_jobs_and_steps_get_ports_of_their_own():
    def port(**variables):
        with mock.patch.dict(os.environ, SRUN | ADDRESS | variables, clear=True):
            return meeting_point(find_place())[1]

    assert len({port(SLURM_JOB_ID=job, SLURM_STEP_ID=step) for job in "12" for step in "12"}) == 4
    assert port(SLURM_JOB_ID="1", MASTER_PORT="1234") == "1234"


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({}, False),
        (BATCH, True),
        (BATCH | {"SLURM_STEP_ID": "0"}, False),  # Under srun, with its count of tasks unset.
        (BATCH | {"SLURM_NTASKS": "1"}, False),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, False),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "46071"}, True),
    ],
)
def test_one_task_runs_alone_and_warns_if_others_are_idle(variables, warns):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(os, "isatty", return_value=True),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with launch("cpu") as world:
            assert (world.size, dist.is_initialized()) == (1, False)
    assert ["start it with srun" in str(x.message) for x in caught] == [True] * warns


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes have /proc")
@pytest.mark.parametrize("is_interactive", [True, False])
def test_what_nohup_starts_from_an_interactive_shell_is_none_of_sruns_tasks(is_interactive):
    ends = os.openpty() if is_interactive else os.pipe()
    with (
        subprocess.Popen(["sleep", "60"], stdin=ends[1]) as task,
        mock.patch.object(os, "isatty", return_value=False),
    ):
        shell = SRUN | {"SLURM_PTY_PORT": "46071", "SLURM_TASK_PID": str(task.pid)}
        try:
            assert found(shell) == (None if is_interactive else (3, 4, 1, "node09"))
            if is_interactive:
                torchrun = TORCHRUN | ADDRESS | {"GROUP_WORLD_SIZE": "1"}
                assert found(shell | torchrun) == (3, 4, 1, "first")
        finally:
            task.kill()
            for end in ends:
                os.close(end)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        with (
            mock.patch.dict(os.environ, variables, MASTER_PORT=port),
            pytest.raises(LostPeerError, match=f"port {port}.*MASTER_PORT choose others"),
            launch("cpu", timedelta(seconds=1)),
        ):
            pass


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        nodes.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        nodes.environment["PYTHONPATH"] = f"{ROOT}:{ROOT / 'kernels'}"
        nodes.start_slurm()
        yield nodes


def test_the_stand_ins_are_what_the_real_launchers_set(slurm):
    require("mpirun.openmpi", "mpirun.mpich")
    cases = {
        "": BATCH,
        "srun": SRUN,
        "srun --mpi=pmi2": SRUN | PMI,
        OPEN_MPIRUN: OPEN_MPI,
        "mpirun.mpich": MPICH,
    }
    lines = [f"{x} sh -c 'env -0 > $(mktemp -p . {i}.XXXX)'" for i, x in enumerate(cases)]
    slurm.submit("\n".join(["#!/bin/sh -e", *lines]), "-N2", "--ntasks-per-node=2")
    for index, (command, expected) in enumerate(cases.items()):
        texts = [path.read_text() for path in slurm.folder.glob(f"{index}.*")]
        tasks = [dict(x.split("=", 1) for x in text.split("\0") if x) for text in texts]
        assert any(expected.items() <= task.items() for task in tasks), command
        places = [(rank, 4, rank % 2, "first") for rank in range(4)] if command else [None]
        assert sorted(found(task | ADDRESS) for task in tasks) == places


# It launches twice, since rank 0 must still serve the store then.
PROGRAM = """
import os, socket
from ring_attention.launch import launch
for _ in range(2):
    with launch("cpu") as world:
        world.say(world.gather([socket.gethostname(), os.environ["LOCAL_RANK"]]))
"""


@pytest.mark.parametrize(
    "command",
    [
        f"{OPEN_MPIRUN} -x MASTER_ADDR={FIRST} python",
        "mpirun.mpich -ppn 2 -n 2 python",
        f"srun torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {FIRST}:29400",
    ],
    ids=["open-mpi", "mpich-on-one-node", "srun-torchrun"],
)
def test_real_ranks_join(slurm, command):
    require(command.split()[0])
    (slurm.folder / "program.py").write_text(PROGRAM)
    output = slurm.submit(f"#!/bin/sh\n{command} program.py", "-N2", "--ntasks-per-node=1")
    places = [[FIRST, "0"], [FIRST, "1"]] if "mpich" in command else [[x, "0"] for x in ADDRESSES]
    assert output.count(str(places)) == 2, output


def test_the_slurm_script_of_the_docs(slurm):
    [script] = re.findall(r"```sh\n(#!.*?)```", (ROOT / "docs/ring.md").read_text(), re.DOTALL)
    tiny = "--device", "cpu", "--seq-len", "37", "--dim", "32", "--steps", "2"
    output = slurm.submit(script, "--ntasks-per-node=1", arguments=tiny)
    assert re.search("^ring of 2 +.* error", output, re.MULTILINE), output
    assert output.count("No fault found") == output.count("step 2") == 1, output
