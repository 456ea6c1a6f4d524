"""A process that is one of several joins the others, or says why it cannot."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

import mxrec
from mxrec import distributed
from mxrec._comm import launchers
from tests.mpi import mpirun, without_tensorflow

STEP = {"SLURM_PROCID": "0", "SLURM_NTASKS": "9", "SLURM_STEP_NUM_TASKS": "2"}


def tf_config(task, **cluster):
    hosts = {kind: ["localhost:1"] * count for kind, count in cluster.items()}
    return {"TF_CONFIG": json.dumps({"cluster": hosts, "task": {"type": task, "index": 0}})}


@pytest.fixture
def launch(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_RANK": "1", "PMI_SIZE": "2"},
        {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
        STEP,
        {"RANK": "1", "WORLD_SIZE": "2"},
        {"RANK": "0", "WORLD_SIZE": "2", "PMI_SIZE": "1", "PMI_FD": "9"},
        {"PMI_PORT": "localhost:1", "PMI_ID": "0"},
        {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"},
        {"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"},
        {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"},
        {"RANK_ID": "0", "RANK_SIZE": "8"},
        {"PMIX_RANK": "0"},
        tf_config("worker", worker=2),
        tf_config("chief", chief=1, worker=1),
    ],
    ids=str,
)
def test_one_of_several_that_cannot_join_stops_unless_told_to_run_alone(variables, launch):
    launch(variables)
    with pytest.raises(RuntimeError, match=r"mpirun.*MXREC_ALONE=1"):
        mxrec.SparseEmbedding(1)
    launch({"MXREC_ALONE": "1"})
    assert mxrec.SparseEmbedding(1)([7]).shape == (1, 1)
    assert distributed.rank_and_size() == (0, 1) and launchers.rank_count() == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},  # a batch script
        STEP | {"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"},
        STEP | {"OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"},
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"WORLD_SIZE": "2"},
        {"LORA_RANK": "8", "BATCH_SIZE": "64"},
        {"RANK": "captain", "WORLD_SIZE": "large", "TF_CONFIG": ""},
        tf_config("worker", worker=1),
        tf_config("evaluator", worker=2, evaluator=1),
    ],
    ids=str,
)
def test_a_process_that_is_the_only_one_runs_alone(variables, launch):
    launch(variables)
    assert distributed.rank_and_size() == (0, 1)


@pytest.mark.parametrize(
    "link", [{"PMIX_RANK": "5"}, {"PMI_FD": "9", "PMI_RANK": "5", "PMI_SIZE": "7"}]
)
def test_sruns_variables_are_read(link, launch):
    numbers = {"PROCID": "5", "STEP_NUM_TASKS": "7", "LOCALID": "1", "NODEID": "2"}
    launch({f"SLURM_{name}": value for name, value in numbers.items()} | link)
    launch({"SLURM_STEP_TASKS_PER_NODE": "2(x2),3"})
    assert launchers.must_join()
    assert (distributed.get_rank_id(), distributed.get_rank_size()) == (5, 7)
    assert (distributed.get_local_rank_id(), distributed.get_local_rank_size()) == (1, 3)
    launch({"SLURM_NODEID": "1"})
    assert distributed.get_local_rank_size() == 2


@pytest.mark.slow
@pytest.mark.parametrize("mpich", [False, True], ids=["Open MPI", "MPICH"])
def test_a_job_trains_and_its_children_have_tables_of_their_own(mpich, tmp_path):
    code = """
        import os, subprocess, sys, mxrec
        from mxrec import distributed
        from tests.helpers import sgd_layer, step
        child = "import mxrec; mxrec.init(); t = mxrec.SparseEmbedding(1).table; "
        child += "t.assign(range(9), [[1]] * 9); assert t.size() == 9"
        if distributed.get_rank_id() == 0:
            mxrec.init()
            subprocess.run([sys.executable, "-c", child], check=True)
        rank, ranks = distributed.rank_and_size()
        assert (distributed.get_local_rank_id(), distributed.get_local_rank_size()) == (rank, 2)
        layer = sgd_layer()
        step(layer, lambda: layer([rank, 2]))
        if rank == 1:
            if os.fork() == 0:
                os._exit(distributed.rank_and_size()[1] + 6)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        if rank == 1 and "PMI_RANK" not in os.environ:
            subprocess.run([sys.executable, "-c", child], check=True)
        mxrec.save_checkpoint(layer, sys.argv[1])
    """
    mpirun(2, code, tmp_path, mpich=mpich)
    rows = {
        k: r for b in mxrec.read_changes(tmp_path) for k, (r,) in zip(b.keys, b.rows, strict=True)
    }
    assert rows == {0: -0.5, 1: -0.5, 2: -1}


def job(code, **options):
    start = """
        import os, time
        from mxrec._base import runtime
        from mxrec._comm.ranks import get_rank_id
        from mxrec._comm.world import current_world
    """
    return mpirun(2, without_tensorflow(textwrap.dedent(start) + textwrap.dedent(code)), **options)


@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "rank 1 ends the job"), ("time.sleep(999)", "for rank 1 in")]
)
def test_under_mpich_a_rank_that_fails_or_hangs_is_named(fault, cause):
    code = f"""
        world = current_world()
        runtime.current.settings = runtime.Settings(timeout=1)
        if get_rank_id() == 1:
            {fault}
        world.all_gather("keys", 0)
    """
    result = job(code, mpich=True, check=False)
    assert result.returncode != 0 and cause in result.stderr


def test_another_library_than_the_launchers_is_named():
    library = str(next(Path(sys.prefix, "lib").glob("libmpi.so.*")))
    result = job("current_world()", mpich=True, check=False, MPI4PY_LIBMPI=library)
    assert result.returncode != 0 and "MPI4PY_LIBMPI" in result.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="no core can be left idle")
def test_cores_that_binding_leaves_idle_are_reported_once():
    assert "idle" not in job("current_world()").stderr
    bound = job("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); current_world()")
    assert bound.stderr.count("lie idle") == 1 and "--bind-to none" in bound.stderr


@pytest.mark.slow
def test_mpichs_ranks_that_are_not_told_their_number_are_refused():
    code = without_tensorflow("from mxrec._comm import launchers; launchers.must_join()")
    result = mpirun(2, code, mpich=True, options=["-pmi-port"], check=False)
    assert result.returncode != 0 and "This process is one of several (PMI_ID=" in result.stderr
