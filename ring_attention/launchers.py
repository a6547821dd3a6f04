"""Which job this process belongs to, by the variables that its launcher has set."""

import os
import re
import socket
import warnings
import zlib
from contextlib import suppress
from typing import NamedTuple

_DEFAULT_PORT = 29500  # As torchrun's.
_JOB_PORTS = range(20000, 29000)  # Linux gives none of these to an outgoing connection.


class Launcher(NamedTuple):
    """The names of a launcher's variables. One that it lacks is `""`."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    how_to_set: str  # What gives all ranks a variable, which stands in place of `{}`.
    hosts: str = ""  # A list in Slurm's notation, whose first runs rank 0.
    job: tuple[str, ...] = ()  # Together they tell the job from others on the same node.
    copies: str = ""  # How many copies of the launcher itself have joined each other.
    terminal: str = ""  # It is set in an interactive shell, which only the first task gets.
    task: str = ""  # The id of the process that the launcher itself has started.


# The innermost comes first: srun or mpirun may start torchrun, and mpirun starts its own daemons
# by srun. Slurm's other counts describe the allocation, and a batch script has those too.
LAUNCHERS = (
    Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        how_to_set="export {}",
        copies="GROUP_WORLD_SIZE",
    ),
    Launcher(
        "Open MPI's mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        how_to_set="mpirun -x {}",
        job=("PMIX_NAMESPACE",),
    ),
    Launcher(
        "MPICH's mpirun",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        how_to_set="{} mpirun",
    ),
    Launcher(
        "srun",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",  # On several nodes it is a list, such as "8(x2)".
        how_to_set="export {}",
        hosts="SLURM_STEP_NODELIST",
        job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
        terminal="SLURM_PTY_PORT",
        task="SLURM_TASK_PID",
    ),
)


class Place(NamedTuple):
    """This process among those that `launcher` started."""

    launcher: Launcher
    rank: int
    size: int
    local_rank: int | None

    def repeats(self, other: "Place") -> bool:
        return (self.rank, self.size) == (other.rank, other.size)


def find_place() -> Place | None:
    """This process's place in a job of several, or `None` if it is alone."""
    places = [place for launcher in LAUNCHERS if (place := _place_under(launcher))]
    if not places:
        if _number("WORLD_SIZE", 1) > 1:
            raise ValueError("WORLD_SIZE is set, but RANK is not. Set both, or use torchrun.")
        return None
    own, *outer = places
    # A wrapper script or `srun --mpi=pmi2` repeats a part of what the real launcher says.
    while outer and own.local_rank is None and own.repeats(outer[0]):
        own, *outer = outer
    if own.launcher.copies:
        for other in outer:
            _refuse_separate_jobs(_number(own.launcher.copies, own.size), other)
    return own if own.size > 1 else None


def meeting_point(place: Place) -> tuple[str, str]:
    """The host and the port at which the ranks meet: `MASTER_ADDR` and `MASTER_PORT` if set."""
    launcher = place.launcher
    job = " ".join(os.environ.get(name, "") for name in launcher.job).strip()
    port = _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)] if job else _DEFAULT_PORT
    return os.environ.get("MASTER_ADDR") or _first_host(place), str(_number("MASTER_PORT", port))


def warn_of_idle_tasks() -> None:
    """For a process that is alone. It may have been meant for all tasks of its allocation."""
    tasks = os.environ.get("SLURM_NTASKS", "1")
    asked_to_be = "SLURM_STEP_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
    if tasks != "1" and not asked_to_be and not any(map(_place_under, LAUNCHERS)):
        warnings.warn(
            f"This process runs alone, though its Slurm job has {tasks} tasks. To use them all, "
            "start it with srun.",
            RuntimeWarning,
            stacklevel=1,
        )


def _place_under(launcher: Launcher) -> Place | None:
    if not (os.environ.get(launcher.rank) and os.environ.get(launcher.size)):
        return None
    # Tasks that are started from such a shell inherit the variable, but not the terminal.
    if launcher.terminal in os.environ and _has_terminal(os.environ.get(launcher.task)):
        return None
    rank, size = _number(launcher.rank, 0), _number(launcher.size, 1)
    if rank >= size:
        raise ValueError(f"{launcher.rank} is {rank}, but must be below {launcher.size}, {size}.")
    local_rank = _number(launcher.local_rank, 0) if os.environ.get(launcher.local_rank) else None
    return Place(launcher, rank, size, local_rank)


def _has_terminal(task: str | None) -> bool:
    """Whether this process or its task has one. nohup and pytest take it only from the process."""
    with suppress(OSError):  # A container may not see the task.
        if os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/"):
            return True
    return any(map(os.isatty, range(3)))


def _refuse_separate_jobs(joined: int, outer: Place) -> None:
    name = outer.launcher.name
    if outer.size > joined:
        raise ValueError(
            f"{name} started {outer.size} tasks, but by torchrun's variables this job spans only "
            f"{joined} of them, so separate jobs would run side by side. Let {name} start the "
            "program itself, with RANK and WORLD_SIZE unset. Or start one torchrun on each node, "
            "with --nnodes and --rdzv-endpoint. If you do want separate jobs, unset "
            f"{outer.launcher.size} in each task."
        )


def _first_host(place: Place) -> str:
    launcher = place.launcher
    if os.environ.get(launcher.local_size) == str(place.size):
        return "127.0.0.1"
    problem = "nothing says where rank 0 runs"
    if hosts := os.environ.get(launcher.hosts):
        host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
        try:
            socket.getaddrinfo(host, None)
            return host
        except OSError:
            problem = f"the name of its first node, {host!r}, has no address here"
    raise ValueError(
        f"This is rank {place.rank} of {place.size} by {launcher.size}, but {problem}. Give all "
        f"ranks that host's name or address: {launcher.how_to_set.format('MASTER_ADDR=HOST')}"
    )


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"The variable {name} is {text!r}, but must be a whole number.")
    return int(text) if text else default
