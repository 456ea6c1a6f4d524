"""What started this process, as its environment tells. None of it needs MPI."""

import dataclasses
import json
import os
import re

ALONE = "MXREC_ALONE"
# A rank leaves this for its children, which inherit all else that it has.
_RANK_MARK = "MXREC_RANK_CLAIM"
_MPIRUN = "Start the job with mpirun"
# Such as HOROVOD_RANK and HOROVOD_SIZE, RANK and WORLD_SIZE, or FLUX_TASK_RANK and FLUX_JOB_SIZE.
_ANY_RANK = re.compile(r"(.*?)(?:TASK_)?RANK(?:_?ID)?")
_SIZES = "SIZE", "WORLD_SIZE", "RANK_SIZE", "JOB_SIZE"
_READ_ELSEWHERE = "OMPI_", "PMI_"
# MPICH's `-pmi-port`, PRRTE's prun and Cray's PALS.
_RANKS_WITHOUT_SIZE = "PMI_ID", "PMIX_RANK", "PALS_RANKID"


@dataclasses.dataclass(frozen=True)
class Launcher:
    """The variables that it sets, and what to tell its users."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    links: tuple[str, ...]  # MPI finds the other ranks through any of these
    way_in: str
    unbinding: str


OPEN_MPI = Launcher(
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    links=("PMIX_RANK",),
    way_in=_MPIRUN,
    unbinding="mpirun `--bind-to none`, or `--map-by slot:PE=N` for N cores a rank",
)
HYDRA = Launcher(
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    links=("PMI_FD", "PMI_PORT"),
    way_in=_MPIRUN,
    unbinding="mpirun `-bind-to none`",
)
SLURM = Launcher(
    rank="SLURM_PROCID",
    size="SLURM_STEP_NUM_TASKS",
    local_rank="SLURM_LOCALID",
    local_size="SLURM_STEP_TASKS_PER_NODE",
    links=("PMIX_RANK", "PMI_FD"),
    way_in="Pass srun `--mpi=pmix` for Open MPI or `--mpi=pmi2` for MPICH, or use mpirun",
    unbinding="srun `--cpus-per-task=N`",
)


def current() -> Launcher:
    """Without any, Open MPI. mpirun may run inside Slurm, and Slurm may set PMI's variables."""
    found = os.environ
    if OPEN_MPI.size in found or OPEN_MPI.rank in found:
        return OPEN_MPI
    if HYDRA.size in found and (HYDRA.local_rank in found or SLURM.size not in found):
        return HYDRA
    if SLURM.size in found:
        return SLURM
    # A batch script is task 0 of SLURM_NTASKS too, though it is the only one.
    if found.get(SLURM.rank, "0") != "0" and "SLURM_NTASKS" in found:
        return dataclasses.replace(SLURM, size="SLURM_NTASKS")
    return OPEN_MPI


def variable(name: str, least: int, default: int | None = None) -> int:
    if (text := os.environ.get(name)) is not None:
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise ValueError(
                f"{name} must be a whole number of at least {least}. Received: {text!r}"
            )
        return int(text)
    if default is None:
        raise RuntimeError(f"{name} is not set. Start the program with mpirun, which sets it.")
    return default


def local_size() -> int:
    name = current().local_size
    if name != SLURM.local_size or name not in os.environ:
        return variable(name, least=1)
    # A count for each node, where 2(x3) stands for 2,2,2.
    node = variable("SLURM_NODEID", least=0)
    for count, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ[name]):
        if (node := node - int(repeats or 1)) < 0:
            return int(count)
    raise ValueError(f"{name} has no count for this node. Received: {os.environ[name]!r}")


def rank_count() -> int:
    """The number of ranks that the launcher has started, or 1 for a process that runs alone."""
    try:
        return 1 if _runs_alone() else variable(current().size, least=1, default=1)
    except ValueError as error:
        raise ValueError(f"{error}. Unset it to run as one rank.") from None


def must_join() -> bool:
    """Whether this process is one of several ranks. Raises if it then has no way to the others."""
    launcher = current()
    if _is_rank():
        return True
    # Programs set Open MPI's variables themselves, to try their settings for many ranks.
    if launcher is not OPEN_MPI and rank_count() > 1:
        sign = f"{launcher.size}={rank_count()}"
    elif _runs_alone() or (sign := _sign_of_another_launcher()) == "":
        return False
    raise RuntimeError(
        f"This process is one of several ({sign}), but mxrec cannot reach the others, so each "
        f"would train tables of its own. {launcher.way_in}. If they are meant to be separate, set "
        f"{ALONE}=1."
    )


def mark_as_rank() -> None:
    """From now on this process's children run alone. Until then, it may only be their wrapper."""
    if _is_rank():
        os.environ[_RANK_MARK] = f"{os.getpid()} {_launch()}"


def _is_rank() -> bool:
    return any(link in os.environ for link in current().links) and rank_count() > 1


def _launch() -> str:
    """Tells this rank from those of any job that it starts."""
    names = current().rank, current().size, "PMIX_NAMESPACE", "PMI_FD", "SLURM_STEP_ID"
    return ",".join(os.environ.get(name, "") for name in names)


def _runs_alone() -> bool:
    process, _, launch = os.environ.get(_RANK_MARK, "").partition(" ")
    if launch and launch == _launch():
        return process != str(os.getpid())
    if (setting := os.environ.get(ALONE, "")) not in ("", "0", "1"):
        raise ValueError(f"{ALONE} must be 0 or 1. Received: {setting!r}")
    return setting == "1"


def _sign_of_another_launcher() -> str:
    """Launchers set a rank and a size whose names start alike, or only a rank and a link."""
    found = os.environ
    for rank in filter(None, map(_ANY_RANK.fullmatch, sorted(found))):
        for name in (rank[1] + ending for ending in _SIZES):
            size = found.get(name, "")
            if not name.startswith(_READ_ELSEWHERE) and size.isdecimal() and int(size) > 1:
                return f"{name}={size}"
    is_singleton = found.get("PMIX_NAMESPACE", "").startswith("singleton")
    if current().size not in found and not is_singleton:
        for name in (name for name in _RANKS_WITHOUT_SIZE if name in found):
            return f"{name}={found[name]}"
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "{}"))
        trainers = "chief", "master", "worker"
        workers = sum(len(config["cluster"].get(kind, ())) for kind in trainers)
        is_trainer = config["task"]["type"] in trainers
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
    return f"TF_CONFIG has {workers} workers" if is_trainer and workers > 1 else ""
