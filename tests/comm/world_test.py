"""Collectives between real ranks, and how a job ends when they cannot finish."""

import textwrap

import pytest

from mxrec._comm.world import current_world
from tests.helpers import run_python
from tests.mpi import mpirun, without_tensorflow

IMPORTS = """
import os, signal, sys, threading, time
import numpy as np
from mxrec._base import runtime
from mxrec._comm.world import current_world
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
"""


def job(ranks, code, **options):
    return mpirun(ranks, without_tensorflow(IMPORTS + textwrap.dedent(code)), **options)


def failure(ranks, code, **options):
    result = job(ranks, code, check=False, **options)
    assert result.returncode != 0
    return result.stderr


def test_a_process_that_mpirun_did_not_start_is_one_rank(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    assert current_world() is None


def test_a_job_of_one_rank_needs_no_mpi():
    job(1, "assert current_world() is None and 'mpi4py' not in sys.modules")


def test_missing_mpi4py_names_the_extra():
    code = IMPORTS + "sys.modules['mpi4py'] = None; current_world()"
    launched = {"PMIX_RANK": "0", "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    error = run_python(without_tensorflow(code), check=False, **launched).stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "mxrec[mpi]" in error


@pytest.mark.parametrize(("ranks", "transport"), [(2, "shm"), (3, "shm"), (3, "tcp"), (5, "tcp")])
def test_collectives_give_what_each_rank_works_out_alone(ranks, transport):
    code = """
        world = current_world()
        size = world.size
        assert (world.rank, size) == (rank, int(os.environ["OMPI_COMM_WORLD_SIZE"]))

        def message(source, target, scale):
            length = scale * ((source + 2 * target) % 4)
            return np.random.default_rng([source, target]).integers(0, 256, length, np.uint8)

        for scale in 0, 1, 1001, 300_001:
            before = world.bytes_sent
            outgoing = [message(rank, peer, scale) for peer in range(size)]
            incoming = world.all_to_all("keys:a", outgoing)
            assert world.bytes_sent - before == sum(map(len, outgoing)) - len(outgoing[rank])
            for peer in range(size):
                assert np.array_equal(incoming[peer], message(peer, rank, scale))
                assert incoming[peer].ctypes.data % 8 == 0
            assert not np.shares_memory(incoming[rank], outgoing[rank])

            # Another round may run while one's messages travel.
            started = world.channel.start("gradients", "", outgoing)
            incoming = [np.empty(each, np.uint8) for each in started.sizes]
            started.receive(incoming)
            assert (world.all_reduce("dense", np.ones(scale)) == size).all()
            started.wait()
            for peer in range(size):
                assert np.array_equal(incoming[peer], message(peer, rank, scale))

        for shape in (), (0,), (2,), (7, 3), (100_003,):
            for dtype in np.float16, np.float32, np.float64, np.int64:
                terms = [
                    np.array(np.random.default_rng(peer).normal(0, 99, shape), dtype)
                    for peer in range(size)
                ]
                before = world.bytes_sent
                total = world.all_reduce("dense all-reduce", terms[rank])
                assert (total.shape, total.dtype) == (shape, dtype)
                assert total.tobytes() == sum(terms[1:], terms[0]).tobytes()
                if total.size > 100_000:
                    ring = 2 * (size - 1) * -(-total.size // size) * total.itemsize
                    assert world.bytes_sent - before <= ring
                first = world.broadcast("weights", terms[rank])
                assert first.dtype == dtype and np.array_equal(first, terms[0])
        assert world.all_reduce("strided", np.arange(6)[::2]).tolist() == [0, 2 * size, 4 * size]

        values = [{"rank": peer, "text": "é" * peer} for peer in range(size)]
        seen = []
        for _ in range(3):
            def gather():
                seen.append(world.all_gather("g", values[rank]))
            thread = threading.Thread(target=gather)
            thread.start()
            thread.join()
        assert seen == [values] * 3

        fine = [np.zeros(4, np.uint8)] * size
        for outgoing in fine[1:], [np.zeros(4)] * size:
            try:
                world.all_to_all("keys", outgoing)
                sys.exit("a bad argument was accepted")
            except ValueError:
                pass
        assert world.all_gather("still in step", rank) == list(range(size))
    """
    job(ranks, code, transport=transport)


@pytest.mark.slow
def test_a_message_may_be_over_2_gib():
    code = """
        world = current_world()
        length = 2**31 + 9
        marks = [0, 2**30 - 1, 2**30, 2**31, length - 1]
        # Pages that are never written take no memory.
        outgoing = [np.zeros(0, np.uint8), np.zeros(length if rank == 0 else 0, np.uint8)]
        if rank == 0:
            outgoing[1][marks] = [1, 2, 3, 4, 5]
        data = world.all_to_all("rows", outgoing)[0]
        if rank == 1:
            assert len(data) == length and data[marks].tolist() == [1, 2, 3, 4, 5]
    """
    job(2, code)


@pytest.mark.slow
def test_mpi_may_start_on_a_tensorflow_thread():
    code = """
        import numpy as np, tensorflow as tf
        from mxrec._comm.world import current_world
        from mxrec.distributed import get_rank_id

        @tf.function
        def total(x):
            return tf.numpy_function(lambda x: current_world().all_reduce("sum", x), [x], x.dtype)

        for dtype in tf.float32, tf.bfloat16:
            assert total(tf.constant([get_rank_id() + 1], dtype)).numpy() == [3]
    """
    mpirun(2, code)


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        ("all_gather(['keys:user', 'rows:item'][rank], 0)", "'keys:user'", "'rows:item'"),
        ("all_gather('x' * 2000 + str(rank), 0)", "rank 0 is in exchange", "rank 1 is in exchange"),
        ("all_reduce('dense', np.zeros(3 + rank))", "float64 (3,)", "float64 (4,)"),
    ],
    ids=["names", "long names", "shapes"],
)
def test_different_exchanges_end_the_job_and_are_both_named(call, first, second):
    lines = failure(2, f"current_world().{call}").splitlines()
    assert any(first in line and second in line for line in lines)


def test_ranks_that_never_arrive_are_named():
    code = """
        world = current_world()
        runtime.current.settings = runtime.Settings(timeout=0.5)
        if rank in (1, 3):
            time.sleep(9999)
        world.all_gather("gradients:user", 0)
    """
    assert "waited 0.5 s for ranks 1, 3 in exchange 'gradients:user'" in failure(4, code)


def test_a_rank_that_never_starts_mpi_is_named():
    code = """
        runtime.current.settings = runtime.Settings(timeout=0.5)
        if rank == 1:
            time.sleep(9999)
        current_world()
    """
    assert "for rank 1 in exchange 'start-up'" in failure(2, code)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("raise KeyError('no such column')", ["Traceback", "no such column", "rank 1 ends"]),
        ("sys.exit()", ["rank 1 has exited", "'rows'"]),
        ("sys.exit('bad data')", ["rank 1 has exited", "'rows'", "bad data"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["rank 1", "signal 9"]),
    ],
    ids=["exception", "exit", "exit with a message", "kill"],
)
@pytest.mark.slow
def test_a_rank_that_stops_ends_the_job_with_the_cause(fault, causes, transport):
    # Rank 2 is busy for longer than the test waits, so the job cannot end through it.
    code = f"""
        world = current_world()
        world.all_gather("keys", 0)
        if rank == 1:
            {fault}
        if rank == 2:
            time.sleep(9999)
        world.all_gather("rows", 0)
    """
    errors = failure(3, code, transport=transport)
    # Over TCP, a peer's Open MPI may report the broken connection before mpirun sees the signal.
    was_cut_off = "SIGKILL" in fault and transport == "tcp" and "Socket closed" in errors
    assert was_cut_off or all(cause in errors for cause in causes), errors


def test_one_rank_may_work_on_alone_past_the_timeout(tmp_path):
    code = """
        world = current_world()
        world.all_gather("keys", 0)
        runtime.current.settings = runtime.Settings(timeout=0.1)
        if rank == 0:
            time.sleep(1)
            print("exported")
    """
    long_folder = tmp_path / ("long" * 50)
    long_folder.mkdir()
    result = job(3, code, TMPDIR=str(long_folder))
    assert result.stdout == "exported\n" and "mxrec" not in result.stderr


def test_a_program_may_use_mpi4py_itself():
    code = """
        from mpi4py import MPI
        request = MPI.COMM_WORLD.isend("theirs", 1 - rank)
        assert current_world().all_gather("ours", rank) == [0, 1]
        assert MPI.COMM_WORLD.recv() == "theirs"
        request.wait()
    """
    job(2, code)
