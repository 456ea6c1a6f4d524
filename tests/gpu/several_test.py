"""Tables on a GPU under mpirun and MirroredStrategy, against one process on the host."""

import pickle

from tests.gpu.models import layers_of, model_on, train
from tests.helpers import assert_close, rows, run_python
from tests.mpi import mpirun


def assert_trained_as_alone(tables):
    for actual, layer in zip(tables, layers_of(train(model_on("host"), range(3))), strict=True):
        expected = rows(layer)
        assert actual.keys() == expected.keys()
        assert_close([actual[key] for key in expected], list(expected.values()))


def test_ranks_shard_one_table_and_replicate_another(tmp_path):
    mpirun(2, "from tests.gpu.jobs import on_ranks; on_ranks()", tmp_path, mpich=True)
    first, second = (pickle.loads((tmp_path / f"rank {r}").read_bytes()) for r in range(2))
    assert first[0] == second[0] and not first[1].keys() & second[1].keys()
    assert_trained_as_alone([first[0], first[1] | second[1]])


def test_a_scope_chooses_the_gpu_and_replicas_share_one_table(tmp_path):
    run_python("from tests.gpu.jobs import on_two_gpus; on_two_gpus()", tmp_path)
    assert_trained_as_alone(pickle.loads((tmp_path / "mirrored").read_bytes()))
