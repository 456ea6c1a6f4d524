"""Recording the exchanges of real ranks."""

import json
import textwrap

import keras
import numpy as np
import pytest
from pytest import approx

from mxrec import callbacks, profiler
from tests.mpi import mpirun, without_tensorflow
from tests.profiler.profiles import analysis, command, refusal

IMPORTS = """
import os, resource, signal, sys, time
import numpy as np
from mxrec import profiler
from mxrec._comm.world import current_world
world = current_world()
rank, folder = world.rank, sys.argv[1]
"""


def job(ranks, code, folder, **options):
    return mpirun(ranks, without_tensorflow(IMPORTS + textwrap.dedent(code)), folder, **options)


def sizes(transport):
    return {(link["src"], link["dst"]): link["size_mb"] * 1e6 for link in transport["links"]}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_byte_is_recorded_on_its_link_and_results_do_not_change(transport, tmp_path):
    code = """
        def message(source, target):
            length = 0 if (source, target) == (2, 0) else 1000 * source + target + 1
            return np.full(length, source, np.uint8)

        def step():
            for op in "keys", "rows:user":
                outgoing = [message(rank, peer) for peer in range(3)]
                for peer, data in enumerate(world.all_to_all(op, outgoing)):
                    assert np.array_equal(data, message(peer, rank))
            assert (world.all_reduce("dense all-reduce", np.full(30_000, rank, "f4")) == 3).all()

        step()
        with profiler.record(folder) as recording:
            for _ in range(4):
                if rank != 1:
                    recording.next_step()
                step()
        step()
    """
    (tmp_path / "rank-3.jsonl").write_text("left by a job of four ranks")
    job(3, code, tmp_path, transport=transport)
    result, name = analysis(tmp_path), transport.upper()
    assert result["warnings"] == []
    assert list(result["ops"]) == ["keys", "rows:user", "dense all-reduce", "Total"]
    pairs = [(src, dst) for src in range(3) for dst in range(3)]
    for op in "keys", "rows:user":
        found = result["ops"][op]
        expected = {pair: 4 * (1000 * pair[0] + pair[1] + 1) for pair in pairs if pair != (2, 0)}
        assert sizes(found[name]) | sizes(found["LOCAL"]) == approx(expected)
        assert set(sizes(found["LOCAL"])) == {(0, 0), (1, 1), (2, 2)}
        assert found[name]["standard_gb_s"] > 0 and found[name]["time_ms"] > 0
    # A third of the floats goes out to be added up, and another third comes back.
    expected = {(src, dst): 4 * 2 * 40_000 for src, dst in pairs if src != dst}
    assert sizes(result["ops"]["dense all-reduce"][name]) == approx(expected)
    assert {line[1] for line in lines(tmp_path / "rank-1.jsonl")[1:-1]} == {1, 2, 3, 4}


@pytest.mark.slow
def test_the_rank_that_sleeps_is_named_whichever_it_is(tmp_path):
    code = """
        for sleeper in range(3):
            with profiler.record(f"{folder}/{sleeper}"):
                for _ in range(8):
                    if rank == sleeper:
                        time.sleep(0.15)
                    for op in "keys", "rows":
                        world.all_to_all(op, [np.ones(10_000, np.uint8)] * 3)
    """
    job(3, code, tmp_path)
    for sleeper in range(3):
        assert analysis(tmp_path / str(sleeper))["slow_rank"] == sleeper
        assert command(tmp_path / str(sleeper))[1].startswith(f"Rank {sleeper} is slow.")


@pytest.mark.slow
def test_a_long_recording_wraps_its_task_ids_and_holds_no_memory(tmp_path):
    code = """
        data = np.ones(1000, np.uint8)
        with profiler.record(folder):
            before = sys.getallocatedblocks()
            for index in range(66_000):
                world.all_to_all("keys", [data[:0], data[: 1 + index % 1000 if rank == 0 else 0]])
            assert sys.getallocatedblocks() - before < 1000
    """
    job(2, code, tmp_path)
    sent, received = (
        [line[4][0] for line in lines(tmp_path / f"rank-{rank}.jsonl")[1:-1]] for rank in (0, 1)
    )
    assert [row[3] for row in sent[65_534:65_538]] == [65_534, 65_535, 0, 1]
    result = analysis(tmp_path)
    found = result["ops"]["keys"]["SHM"]
    assert result["warnings"] == [] and sizes(found) == approx({(0, 1): 66 * sum(range(1001))})
    shorter = sum(min(one[6], other[6]) for one, other in zip(sent, received, strict=True))
    assert found["time_ms"] == approx(shorter / 1e6)


def test_a_crash_leaves_what_was_recorded(tmp_path):
    code = """
        with profiler.record(folder):
            for _ in range(5):
                world.all_to_all("keys", [np.ones(1000, np.uint8)] * 2)
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(9999)
    """
    assert job(2, code, tmp_path, check=False).returncode != 0
    result = analysis(tmp_path)
    assert sizes(result["ops"]["keys"]["SHM"]) == approx({(0, 1): 5000, (1, 0): 5000})
    assert "rank-1.jsonl is cut short; its first 5 exchanges" in result["warnings"][1]


def test_training_goes_on_when_a_trace_cannot(tmp_path):
    code = """
        from mxrec.profiler import _trace

        def train():
            for index in range(200):
                assert world.all_reduce("dense", np.array(index)) == 2 * index

        with profiler.record(f"{folder}/early"):
            world.all_gather("together", 0)
            if rank == 0:
                train()
        if rank == 1:
            train()

        with profiler.record(f"{folder}/disk"):
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (6000, -1))
            train()

        _trace.MAX_BYTES = 8000
        with profiler.record(f"{folder}/limit"):
            train()
    """
    errors = job(2, code, tmp_path).stderr
    assert "stops: File too large" in errors and "stops: it has reached the size limit" in errors
    assert list(analysis(tmp_path / "early")["ops"]) == ["together", "Total"]
    assert "rank-1.jsonl is cut short" in analysis(tmp_path / "disk")["warnings"][0]
    assert "stopped at the size limit" in analysis(tmp_path / "limit")["warnings"][0]
    assert sum(path.stat().st_size for path in (tmp_path / "limit").iterdir()) <= 8000


def test_one_rank_records_nothing_and_the_report_says_why(tmp_path):
    with profiler.record(tmp_path / "new" / "trace") as recording:
        recording.next_step()
        with pytest.raises(RuntimeError, match="nested"), profiler.record(tmp_path):
            pass
    assert "the job had one rank" in refusal(tmp_path / "new" / "trace")
    with pytest.raises(OSError), profiler.record(tmp_path / "new" / "trace" / "rank-0.jsonl"):
        pass


def test_a_fit_that_raised_does_not_block_the_next_recording(tmp_path):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = np.ones((2, 1)), np.ones(2)
    kept = callbacks.Profile(tmp_path / "first")
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(*data, verbose=0, callbacks=[kept, failing])
    model.fit(*data, verbose=0, callbacks=[callbacks.Profile(tmp_path / "second")])
    for name in ("first", "second"):
        assert (tmp_path / name / "rank-0.jsonl").read_text().endswith('{"end":"done"}\n')
