"""Real ranks under mpirun, against one rank on the joined batches. See sharded_jobs.py."""

import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._tf.library import ops
from tests.distributed import edge_jobs, sharded_jobs
from tests.helpers import assert_close, command
from tests.models import batch
from tests.mpi import mpirun

pytestmark = pytest.mark.slow
ON_TWO_AND_THREE = pytest.mark.parametrize("ranks", [2, 3])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    """results(ranks, job) is what each rank returned. Two ranks share memory, and three use TCP."""
    model = sharded_jobs.saved_model()
    sharded_jobs.train_saved_model(model, range(5))
    model.save(folder / "whole.keras")
    found = {}
    for ranks, transport in [(2, "shm"), (3, "tcp")]:
        mpirun(
            ranks,
            "from tests.distributed.sharded_jobs import main; main()",
            folder,
            transport=transport,
        )
        found[ranks] = [pickle.loads((folder / f"{ranks}-{r}").read_bytes()) for r in range(ranks)]
    return lambda ranks, job: [of_rank[job] for of_rank in found[ranks]]


@pytest.fixture(scope="module")
def one_rank(folder):
    return sharded_jobs.many_tables(folder, static=False)


def joined(shards):
    """The whole table, from shards in which no key appears twice."""
    keys = np.concatenate([shard["keys"] for shard in shards])
    assert len(set(keys)) == len(keys)
    order, whole = np.argsort(keys), {}
    for name in ("keys", "values", "optimizer_state", "last_seen"):
        parts = np.concatenate([shard[name] for shard in shards])
        whole[name] = parts[order[: len(parts)]]
    counters = np.array([shard["counters"] for shard in shards])
    whole["counters"] = [*counters[0, [0, 1, 4, 5]], *counters[:, 2:4].sum(0)]
    return whole | {"pending": sorted(entry for shard in shards for entry in shard["pending"])}


def assert_same_model(of_ranks, of_other_ranks, tolerance):
    for name in of_ranks[0]["tables"]:
        shards, others = ([r["tables"][name] for r in each] for each in (of_ranks, of_other_ranks))
        if name.endswith(("_True", "_dp")):
            np.testing.assert_equal(shards, shards[:1] * len(shards))
            shards = shards[:1]
        ours, theirs = joined(shards), joined(others)
        assert len(theirs["keys"]) > 3
        for field in ("values", "optimizer_state"):
            assert_close(ours.pop(field), theirs.pop(field), tolerance)
        np.testing.assert_equal(ours, theirs, err_msg=name)
    np.testing.assert_equal([r["dense"] for r in of_ranks], [of_ranks[0]["dense"]] * len(of_ranks))
    for ours, theirs in zip(of_ranks[0]["dense"], of_other_ranks[0]["dense"], strict=True):
        assert_close(ours, theirs, tolerance)


@ON_TWO_AND_THREE
@pytest.mark.parametrize("static", [False, True])
def test_many_ranks_match_one_on_the_joined_batch(results, one_rank, ranks, static):
    assert_same_model(results(ranks, static), [one_rank], 1e-5)
    assert one_rank["tables"]["evicting"]["counters"][3] > 0
    for result in results(ranks, static):
        assert result["history"].keys() == {"loss", "mae", "val_loss", "val_mae"}
        for name, values in one_rank["history"].items():
            assert_close(result["history"][name], values)


@ON_TWO_AND_THREE
def test_ranks_clip_and_regularize_as_one_does(results, ranks):
    assert_same_model(results(ranks, "clipped_tables"), [sharded_jobs.clipped_tables()], 1e-6)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_strings_reach_their_owners_and_survive_resharding(results, folder, ranks):
    found = results(ranks, "strings") if ranks > 1 else [sharded_jobs.strings(folder)]
    expected = dict(zip(sharded_jobs.WORDS, [1] * 4 + [0.5] * 2 + [-0.5] * 6, strict=True))
    shards = [own for (own, _), _ in found]
    assert sorted(item for own in shards for item in own.items()) == sorted(expected.items())
    for rank, ((_, in_shards), (replica, in_replica)) in enumerate(found):
        assert replica == expected
        assert in_shards == in_replica == [[True, False]] * rank


def test_shards_count_age_and_round_as_one_rank_does(results):
    alone = sharded_jobs.bounded(None)[0]
    assert 0 < alone["roomy"][0].sum() < 40 * 24
    for found, _ in results(2, "bounded"):
        for name in ("roomy", "replica"):
            np.testing.assert_equal(found[name], alone[name])
        assert np.count_nonzero(found["full"][0]) == 24


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_full_table_is_resharded_with_its_scores(results, folder, ranks):
    saved = results(2, "bounded")[0][0]
    restored = results(ranks, "bounded") if ranks > 1 else [sharded_jobs.bounded(folder)]
    owners = ops.mxrec_key_owners(np.arange(125), ranks=ranks).numpy()
    for found, _ in restored:
        for name in ("roomy", "replica"):
            np.testing.assert_equal(found[name], saved[name])
        kept = found["full"][0] > 0
        np.testing.assert_equal(np.array(found["full"]), np.where(kept, saved["full"], 0))
        for rank in range(ranks):
            best = np.sort(saved["full"][0][owners == rank])[-(24 // ranks) :]
            np.testing.assert_equal(np.sort(found["full"][0][owners == rank])[-len(best) :], best)
    assert sum(size for _, size in restored) == 7


def test_the_owner_merges_and_averages_a_key_of_two_ranks(results):
    assert results(2, "same_key_on_two_ranks") == [[-1, -1.5, -1, -1.5]] * 2


@ON_TWO_AND_THREE
def test_uneven_and_empty_batches_finish_and_each_counts_once(results, ranks):
    batches = {100 + 10 * rank + i: rank for rank in range(ranks) for i in range(3 - rank)}
    rows = {key: row for own, _ in results(ranks, "uneven_batches") for key, (row,) in own.items()}
    assert rows == pytest.approx(
        {7: -sum(range(ranks)) / ranks, **dict.fromkeys(batches, 1 / ranks)}
    )
    for _, metric in results(ranks, "uneven_batches"):
        assert metric == pytest.approx(0.5 * np.mean(list(batches.values())))


@ON_TWO_AND_THREE
def test_an_overflow_on_one_rank_skips_the_step_on_all(results, ranks):
    assert_close(results(ranks, "overflow_on_one_rank"), [(-1, -1, 4)] * ranks)


@ON_TWO_AND_THREE
def test_exchanges_keep_one_order_through_nested_functions(results, ranks):
    assert_close(results(ranks, "nested_lookups"), [(-40, -40)] * ranks)


@ON_TWO_AND_THREE
def test_direct_access_reaches_the_owners_and_strided_keys_balance(results, ranks):
    shares, copies, looked_up, seeded = zip(*results(ranks, "direct_access"), strict=True)
    assert sum(shares) == 2999
    assert max(shares) < 1.1 * 2999 / ranks
    assert (copies, looked_up) == ((2999,) * ranks, ([0, 1, 2],) * ranks)
    assert len(set(seeded)) == 1


@ON_TWO_AND_THREE
def test_a_full_slice_stops_the_step_on_every_rank_and_the_next_goes_on(results, ranks):
    assert results(ranks, "one_full_slice") == [[(0, 0, False), (3, 1, True)] * 3] * ranks


@ON_TWO_AND_THREE
def test_a_rank_without_batches_leaves_the_loss_and_moments_of_the_others(results, ranks):
    alone = edge_jobs.a_rank_without_batches()
    assert np.all(np.abs(alone) > 0)
    assert_close(results(ranks, "a_rank_without_batches"), [alone] * ranks)


def test_recsdks_tables_add_or_average_gradients_and_scale_by_their_slices(results):
    for steps, starts in results(2, "recsdk_arguments"):
        assert_close(*zip(*steps, strict=True))
        assert_close(*zip(*starts, strict=True), tolerance=1e-3)


@ON_TWO_AND_THREE
def test_only_the_touched_rows_of_a_dense_embedding_travel(results, ranks):
    for sent, rows in results(ranks, "a_large_dense_embedding"):
        assert sent < 2000
        assert rows == pytest.approx(dict.fromkeys(range(ranks), 0.5) | {499_999: 0.5 * ranks})


@ON_TWO_AND_THREE
def test_gradients_travel_without_keys_and_in_16_bits_if_asked(results, ranks):
    found = results(ranks, "on_the_wire")
    for dtype, width in ("float32", 4), ("bfloat16", 2):
        sent = sum(own[dtype][0] for _, own in found)
        assert 0 <= sent - (ranks - 1) * 2000 * (8 + 2 * 64 * width) < 330 * ranks * (ranks - 1)
        for values, own in found:
            rounded = [tf.cast(tf.cast(x, dtype), "float32").numpy() for x in (values, 3 * values)]
            np.testing.assert_array_equal(own[dtype][1], rounded[0])
            assert_close(own[dtype][2], values - rounded[1])


@ON_TWO_AND_THREE
def test_a_gradient_reaches_its_keys_whatever_comes_before_its_step(results, ranks):
    assert_close(results(ranks, "a_gradient_of_an_earlier_lookup"), [[-1, -3, -1, 1, 1, 9]] * ranks)


@ON_TWO_AND_THREE
def test_random_programs_equal_their_dense_twins(results, ranks):
    assert min(results(ranks, "twins")) >= 8


@ON_TWO_AND_THREE
def test_uneven_batches_count_by_their_samples_and_evaluation_is_joint(results, ranks):
    # The first step has five samples with the gradient -2/5, and the second four with -3/8.
    rows, bias = [0.4, 0.4, 0.375], 0.25 + 0.1875
    loss = np.mean((0.4 + bias - np.arange(ranks)) ** 2)
    assert_close(results(ranks, "batches_of_uneven_sizes"), [[[*rows, bias, loss]] * 2] * ranks)


def test_a_lookup_that_was_traced_apart_from_its_tape_needs_training(results):
    assert results(2, "a_tape_outside_the_function_that_looks_up") == [-1, -1]


@ON_TWO_AND_THREE
def test_all_ranks_pass_over_a_timestamp_far_ahead(results, ranks):
    assert results(ranks, "a_few_times_far_ahead") == [(0, 10 * ranks - 1)] * ranks


def test_a_distributed_optimizer_may_wrap_another(results):
    assert_close(results(2, "wrapped_twice"), [(-1, -1)] * 2)


def test_a_subclass_that_clips_by_hand_is_refused_on_every_rank(results):
    assert results(2, "clipped_by_a_subclass") == [True, True]


def test_what_would_lose_a_shard_or_let_ranks_drift_is_refused(results):
    assert results(2, "refusals") == [True, True]


def test_the_checkpoint_callback_saves_whole_accumulations(results):
    assert results(2, "callbacks_amid_an_accumulation") == [(1, [[1], [1], [0]])] * 2


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_checkpoint_of_two_ranks_restores_on_any_number(results, folder, ranks):
    saved, later = zip(*results(2, "save"), strict=True)
    resumed = results(ranks, "resume") if ranks > 1 else [sharded_jobs.resume(folder)]
    assert_same_model([restored for restored, _ in resumed], saved, 0)
    assert_same_model([trained for _, trained in resumed], later, 0 if ranks == 2 else 1e-5)
    assert {-5, 0, 7, 2**40} <= {key for state in saved for key in state["tables"]["users"]["keys"]}


def test_a_keras_file_of_one_rank_loads_on_three(results, folder):
    assert_same_model(
        results(3, "load_one_ranks_file"), [sharded_jobs.load_one_ranks_file(folder)], 0
    )


def test_export_gives_the_whole_model(results, folder):
    model, inputs = sharded_jobs.saved_model(), batch(0)[0] | {"user": np.arange(16)}
    mxrec.restore_checkpoint(model, folder / "checkpoints")
    served = tf.saved_model.load(str(folder / "served"))
    assert_close(served.serve(inputs), model(inputs), 1e-6)


def test_the_profiler_sees_every_exchange_of_a_step(results, folder):
    report = json.loads(command("profile", folder / "trace", "--json").stdout)
    names = {op["name"].partition(":")[0] for op in report["ops"]}
    assert names >= {"keys", "rows", "gradients", "dense all-reduce"}
    assert len(list((folder / "profile").iterdir())) == 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("layer(range(99))", "Raise send_count to at least"),
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_the_checkpoint_restores(tmp_path, fault, cause):
    code = f"""
        import os, sys, mxrec
        from tests.helpers import sgd_layer, step
        mxrec.init(use_dynamic=False)
        layer = sgd_layer(send_count=9)
        for number in range(99):
            step(layer, lambda: layer(range(9)))
            if number == 2 and mxrec.distributed.get_rank_id() == 1:
                {fault}
            mxrec.save_checkpoint(layer, sys.argv[1], delta=True)
    """
    result = mpirun(2, code, tmp_path, check=False)
    assert result.returncode != 0
    assert cause in result.stderr + result.stdout
    layer = sharded_jobs.sgd_layer()
    assert mxrec.restore_checkpoint(layer, tmp_path) == 2
    assert_close(layer(range(9)), np.full((9, 1), -2))


def test_outside_mpirun_the_helpers_change_nothing():
    optimizer, data = tf.keras.optimizers.SGD(), tf.data.Dataset.range(3).batch(2)
    assert mxrec.distributed.DistributedOptimizer(optimizer) is optimizer
    assert "apply" not in vars(optimizer)
    assert mxrec.distributed.join(data) is data
