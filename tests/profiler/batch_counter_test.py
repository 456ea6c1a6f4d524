"""Batch ids for task ids that wrap."""

import numpy as np
import pytest

from mxrec.profiler import BatchCounter


def batches(counter, tasks, stream=1, **iteration):
    return [counter.calculate_batch(stream, task, **iteration) for task in tasks]


@pytest.mark.parametrize("kind", [int, str, np.uint16])
def test_the_batch_rises_when_a_task_id_does_not(kind):
    tasks = map(kind, [65534, 65535, 0, 1, 1, 0])
    assert batches(BatchCounter(), tasks, kind(1)) == [0, 0, 1, 1, 2, 3]


def test_each_iteration_and_stream_counts_alone():
    counter = BatchCounter()
    assert batches(counter, [9, 1]) == [0, 1]
    assert batches(counter, [0], stream=2) == [0]
    assert batches(counter, [0], iter_id=5) == [0]
    assert batches(counter, [2], stream="1", iter_id=-1) == [1]


@pytest.mark.parametrize(
    ("tasks", "expected"), [([2, 3, 0], [4, 4, 5]), ([3], [4]), ([4], [3]), ([65534, 2], [3, 4])]
)
def test_an_anchor_places_the_first_task(tasks, expected):
    counter = BatchCounter(anchors={("7", 1): ("3", 4)})
    assert batches(counter, tasks, iter_id=7) == expected
    assert batches(counter, tasks[:1], iter_id=8) == [0]


def test_static_tasks_are_in_batch_zero_and_move_nothing():
    counter = BatchCounter(anchors={(7, 1): (9, 4)}, static_tasks={7: {(1, "2")}})
    assert batches(counter, [2, 5, 2, 6, 1], iter_id=7) == [0, 4, 0, 4, 5]
    assert batches(counter, [5, 2], iter_id=8) == [0, 1]


def test_overlapping_iterations_are_all_in_batch_zero():
    assert batches(BatchCounter({(-1, 1): (9, 4)}, parallel=True), [5, 2, 2]) == [0, 0, 0]


@pytest.mark.parametrize("bad", [1.0, True, None, "", "-1", " 1", "1.0", "٣", b"1"])
@pytest.mark.parametrize("name", ["stream_id", "task_id", "iter_id"])
def test_other_ids_are_refused(name, bad):
    with pytest.raises(ValueError, match=name):
        BatchCounter(parallel=True).calculate_batch(**{"stream_id": 1, "task_id": 1, name: bad})
