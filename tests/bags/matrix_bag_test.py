"""embedding_bag, embedding_bag_with_indices and embedding_lookup."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import mxrec
from tests.bags import reference
from tests.helpers import as_kind, assert_close, eager_and_traced, run_python

MATRIX = np.outer(np.arange(10), [1, 10]).astype(np.float32)
MODES = ["sum", "mean", "max", "sqrtn"]
TOLERANCES = {"float32": 1e-5, "float64": 1e-7, "float16": 5e-3, "bfloat16": 4e-2}


def gradients(function, *sources):
    sources = [tf.convert_to_tensor(source) for source in sources]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        output = function(*sources)
    return [tf.convert_to_tensor(g).numpy() for g in tape.gradient(output, sources)]


class AgainstNumpy(parameterized.TestCase):
    @parameterized.product(
        mode=MODES, dtype=list(TOLERANCES), form=["offsets", "last_offset", "dense", "ragged"]
    )
    def test_output_and_gradients(self, mode, dtype, form):
        rng = np.random.default_rng([MODES.index(mode), len(dtype), len(form)])
        for trial, dim in enumerate([1, 5, 16, 67]):
            weighted, padding = trial % 2 and mode != "max", 3 if trial >= 2 else None
            bags = reference.random_bags(rng, 9, width=4 if form == "dense" else None)
            matrix, upstream = (tf.cast(rng.normal(size=(n, dim)), dtype) for n in (9, len(bags)))
            ids = as_kind("ragged", bags, rng.choice([np.int32, np.int64]))
            scales = tf.cast(rng.uniform(0.5, 2, len(ids.values)), dtype)

            def run(matrix, scales, ids=ids, upstream=upstream, options=(weighted, padding)):
                with tf.GradientTape() as tape:
                    tape.watch([matrix, scales])
                    indices, weights, offsets = ids, ids.with_values(scales), None
                    if form == "dense":
                        indices, weights = indices.to_tensor(), weights.to_tensor()
                    elif form != "ragged":
                        indices, weights = ids.values, scales
                        offsets = ids.row_starts() if form == "offsets" else ids.row_splits
                    output = mxrec.embedding_bag(
                        matrix,
                        indices,
                        offsets,
                        mode=mode,
                        per_sample_weights=weights if options[0] else None,
                        include_last_offset=form == "last_offset",
                        padding_idx=options[1],
                    )
                return output, *tape.gradient(output, [matrix, scales], upstream)

            output, of_matrix, of_scales = (tf.function(run) if trial == 3 else run)(matrix, scales)
            assert output.dtype == of_matrix.dtype == dtype
            assert len(set(of_matrix.indices.numpy())) == len(of_matrix.indices)
            exact, up = tf.cast(matrix, tf.float64).numpy(), tf.cast(upstream, tf.float64).numpy()
            weights = list(ids.with_values(tf.cast(scales, tf.float64)).numpy())
            options = (weights if weighted else None, padding)
            tolerance = TOLERANCES[dtype]
            assert_close(output, reference.reduce_bags(exact, bags, mode, *options), tolerance)
            expected = reference.matrix_gradient(exact, bags, mode, up, *options)
            assert_close(tf.convert_to_tensor(of_matrix), expected, tolerance)
            if weighted:
                expected = reference.weights_gradient(exact, bags, mode, up, *options)
                assert_close(tf.convert_to_tensor(of_scales), expected, 10 * tolerance)

    @parameterized.parameters(MODES)
    def test_a_batch_that_spans_many_tasks(self, mode):
        rng = np.random.default_rng(1)
        matrix = rng.normal(size=(5000, 24)).astype(np.float32)
        bags = [*reference.random_bags(rng, 5000, 3000, 20), rng.integers(0, 50, 9000).tolist()]
        ids = as_kind("ragged", bags, np.int64)

        def pooled(matrix):
            return mxrec.embedding_bag(matrix, ids, mode=mode, padding_idx=7)

        assert_close(pooled(matrix), reference.reduce_bags(matrix, bags, mode, padding=7), 1e-3)
        expected = reference.matrix_gradient(matrix, bags, mode, np.ones((3001, 24)), padding=7)
        assert_close(gradients(pooled, matrix)[0], expected, 1e-4)


@eager_and_traced
def test_empty_bags_are_zeros(run):
    output = run(mxrec.embedding_bag)(MATRIX, [1, 3], [0, 0, 2])
    assert_close(output, [[0, 0], [2, 20], [0, 0]])


@pytest.mark.parametrize("mode", MODES)
def test_no_indices_give_zeros(mode):
    assert_close(mxrec.embedding_bag(MATRIX, [], [0, 0, 0], mode=mode), np.zeros((3, 2)))
    assert mxrec.embedding_bag(MATRIX, [], [], mode=mode).shape == (0, 2)
    assert_close(mxrec.embedding_bag(MATRIX, tf.zeros((2, 0), tf.int64), mode=mode), [[0, 0]] * 2)
    (gradient,) = gradients(lambda m: mxrec.embedding_bag(m, [], [0], mode=mode), MATRIX)
    assert not gradient.any()


def test_trailing_empty_rows_are_kept():
    output = mxrec.embedding_bag(MATRIX, tf.ragged.constant([[], [], [], [1], []], tf.int64))
    assert_close(output, [[0, 0], [0, 0], [0, 0], [1, 10], [0, 0]])


@pytest.mark.parametrize(
    ("mode", "weights"), [("mean", [0.0, 0.0]), ("mean", [1.0, -1.0]), ("sqrtn", [0.0, 0.0])]
)
def test_a_zero_divisor_gives_zeros_and_finite_gradients(mode, weights):
    def pooled(matrix, weights):
        return mxrec.embedding_bag(matrix, [1, 2], [0], mode=mode, per_sample_weights=weights)

    assert_close(pooled(MATRIX, weights), [[0, 0]])
    assert all(np.isfinite(gradient).all() for gradient in gradients(pooled, MATRIX, weights))


@pytest.mark.parametrize(
    ("mode", "expected"), [("sum", 10), (0, 10), ("mean", 2.5), (1, 2.5), ("sqrtn", 10**0.5)]
)
def test_weighted_modes(mode, expected):
    output = mxrec.embedding_bag(MATRIX, [1, 3], [0], mode=mode, per_sample_weights=[1, 3])
    assert_close(output, [[expected, 10 * expected]])


@eager_and_traced
@pytest.mark.parametrize(
    ("ids", "offsets", "last", "message"),
    [
        (5, [0, 3, 4], True, "must end with the number of indices, 5"),
        (5, [0, 3, 0], True, "never decrease"),
        (0, [0, 2, 0], False, r"offsets\[1\] is 2"),
        (6, [], False, "in no bag"),
        (0, [], True, "offsets is empty"),
        (3, [1, 2], False, "must start at 0"),
        (3, [0, -1], False, "never decrease"),
        (3, [0, 2**40], False, str(2**40)),
    ],
)
def test_bad_offsets_are_errors(run, ids, offsets, last, message):
    arguments = MATRIX, tf.ones(ids, tf.int32), tf.constant(offsets, tf.int64)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(mxrec.embedding_bag)(*arguments, include_last_offset=last)


@pytest.mark.parametrize("index", [10, -1, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_is_named(index):
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"indices\[1\] is {index}\b"):
        mxrec.embedding_bag(MATRIX, [[0, index]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"indices\[1\] is {index}\b"):
        mxrec.embedding_lookup(MATRIX, [0, index])


@pytest.mark.parametrize("padding_idx", [0, -10])
def test_padding_is_left_out_of_the_mean_and_the_gradient(padding_idx):
    def pooled(matrix):
        return mxrec.embedding_bag(matrix + 1, [[2, 4, 0, 0], [0] * 4], padding_idx=padding_idx)

    assert_close(pooled(MATRIX), [[4, 31], [0, 0]])
    assert_close(gradients(pooled, MATRIX)[0][:5, 0], [0, 0, 0.5, 0, 0.5])


def test_mean_gradient():
    (gradient,) = gradients(lambda m: mxrec.embedding_bag(m, [[1, 2, 2, 3]]), MATRIX)
    assert_close(gradient[:5, 0], [0, 0.25, 0.5, 0.25, 0])


def test_max_gradient_goes_to_the_first_largest_entry():
    matrix = [[1.0, 9.0], [5.0, 2.0], [5.0, 9.0]]
    assert_close(mxrec.embedding_bag(matrix, [[0, 1]], mode=2), [[5, 9]])
    (gradient,) = gradients(lambda m: mxrec.embedding_bag(m, [[0, 1, 2]], mode="max"), matrix)
    assert_close(gradient, [[0, 1], [1, 0], [0, 0]])


def test_max_propagates_nan_and_keeps_minus_infinity():
    matrix = [[1.0, -np.inf], [np.nan, -np.inf], [7.0, -np.inf]]
    output = mxrec.embedding_bag(matrix, [[0, 1, 2], [1, 2, 0]], mode="max")
    np.testing.assert_array_equal(output, [[np.nan, -np.inf]] * 2)


def test_frequency_scaling_counts_over_the_whole_call():
    def pooled(ids):
        return lambda m: mxrec.embedding_bag(m, ids, mode="sum", scale_grad_by_freq=True)

    assert_close(gradients(pooled([[1, 1, 3]]), MATRIX)[0][:4, 0], [0, 1, 0, 1])
    assert_close(gradients(pooled([[1, 2], [1, 1]]), MATRIX)[0][:4, 0], [0, 1, 1, 0])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_gradient_of_weights(dtype):
    def pooled(weights):
        matrix = tf.cast(MATRIX, dtype)
        return mxrec.embedding_bag(matrix, [1, 2], [0], mode="sum", per_sample_weights=weights)

    assert_close(gradients(pooled, tf.ones(2, dtype))[0], [11, 22])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(dtype):
    output = mxrec.embedding_bag(tf.ones((1, 3), dtype), tf.zeros((1, 4096), tf.int32), mode="sum")
    assert_close(output, [[4096] * 3], 0)


@eager_and_traced
@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
@pytest.mark.parametrize("sparse", [True, False])
def test_variables_take_sparse_or_dense_gradients(run, make, sparse):
    variable = make(MATRIX)

    def gradient_of():
        with tf.GradientTape() as tape:
            output = mxrec.embedding_bag(variable, [[1, 1, 4]], mode="sum", sparse=sparse)
        return tape.gradient(output, variable)

    gradient = run(gradient_of)()
    assert isinstance(gradient, tf.IndexedSlices) == sparse
    assert_close(tf.convert_to_tensor(gradient)[:5, 1], [0, 2, 0, 0, 1])


def test_a_tape_outside_a_traced_function_reaches_the_variable():
    variable = tf.Variable(MATRIX)
    pooled = tf.function(lambda ids: mxrec.embedding_bag(variable, ids, mode="sum"))
    with tf.GradientTape() as tape:
        output = pooled(tf.constant([[1, 1, 4]]))
    assert_close(tf.convert_to_tensor(tape.gradient(output, variable))[:5, 1], [0, 2, 0, 0, 1])


@pytest.mark.slow
def test_a_variable_is_never_copied():
    run_python("""
        import resource, keras, tensorflow as tf, mxrec
        variable = keras.Variable("zeros", (1_000_000, 64))
        # After a sparse write, TensorFlow copies the variable on every plain read.
        variable.value.scatter_add(tf.IndexedSlices(tf.ones((1, 64)), [0]))
        def pooled():
            with tf.GradientTape() as tape:
                output = mxrec.embedding_bag(variable, [[0, 1]])
            return tape.gradient(output, variable)
        def faults():
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        nested = tf.function(lambda: tf.function(pooled)())
        for function in pooled, tf.function(pooled), nested:
            function()
            before = faults()
            function()
            assert faults() - before < 100, faults() - before
    """)


@eager_and_traced
def test_side_outputs(run):
    arguments = MATRIX * [1, -1], [1, 3, 0, 2, 0], [0, 3, 3, 4]
    described = run(mxrec.embedding_bag_with_indices)(*arguments, mode="max", padding_idx=0)
    output, offset2bag, bag_size, max_indices = (tensor.numpy().tolist() for tensor in described)
    assert output == [[3, -10], [0, 0], [2, -20], [0, 0]]
    assert offset2bag == [0, 0, 0, 2, 3]
    assert bag_size == [2, 0, 1, 0]
    assert max_indices == [[3, 1], [-1, -1], [2, 2], [-1, -1]]
    assert run(mxrec.embedding_bag_with_indices)(*arguments)[3].shape == (0, 2)


@pytest.mark.parametrize("indices", [tf.int32, tf.int64])
@pytest.mark.parametrize("offsets", [tf.int32, tf.int64])
def test_side_outputs_are_as_wide_as_the_wider_input(indices, offsets):
    arguments = MATRIX, tf.constant([1], indices), tf.constant([0], offsets)
    sides = mxrec.embedding_bag_with_indices(*arguments)[1:]
    assert {side.dtype for side in sides} == {max(indices, offsets, key=lambda t: t.size)}


def test_shapes_are_known_while_tracing():
    def shapes(ids, offsets, table):
        variable_output = mxrec.embedding_bag(variable, ids, offsets, include_last_offset=True)
        described = mxrec.embedding_bag_with_indices(MATRIX, table, mode="max")
        return variable_output, *described, mxrec.embedding_lookup(MATRIX, table)

    variable = tf.Variable(MATRIX)
    specs = [tf.TensorSpec(shape, tf.int64) for shape in ([None], [4], [5, 3])]
    outputs = tf.function(shapes).get_concrete_function(*specs).outputs
    assert [t.shape for t in outputs] == [(3, 2), (5, 2), (15,), (5,), (5, 2), (5, 3, 2)]


@eager_and_traced
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3, 4)])
def test_lookup_keeps_the_shape_of_its_indices(run, shape):
    indices = np.random.default_rng(0).integers(0, 10, shape)
    expected = (MATRIX + 1)[indices] * (indices != 4)[..., None]
    assert_close(run(mxrec.embedding_lookup)(MATRIX + 1, indices, padding_idx=4), expected)


def test_lookup_takes_ragged_indices_and_skips_padding_in_the_gradient():
    def looked_up(matrix):
        return mxrec.embedding_lookup(matrix, tf.ragged.constant([[1, 2], [], [1]]), padding_idx=2)

    assert looked_up(MATRIX).to_list() == [[[1, 10], [0, 0]], [], [[1, 10]]]
    assert_close(gradients(lambda m: looked_up(m).values, MATRIX)[0][:3, 0], [0, 2, 0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mode": "median"}, ValueError, "median"),
        ({"mode": 3}, ValueError, "mode=3"),
        ({"mode": True}, ValueError, "mode=True"),
        ({"mode": "max", "per_sample_weights": [[1, 1]]}, ValueError, "per_sample_weights"),
        ({"mode": "max", "scale_grad_by_freq": True}, ValueError, "scale_grad_by_freq"),
        ({"padding_idx": 10}, ValueError, "padding_idx=10"),
        ({"padding_idx": -11}, ValueError, "padding_idx=-11"),
        ({"padding_idx": 1.0}, TypeError, "padding_idx"),
        ({"indices": [[1.0]]}, TypeError, "int32 or int64"),
        ({"indices": [1, 2]}, ValueError, "Pass `offsets`"),
        ({"offsets": [0]}, ValueError, "leave `offsets` out"),
        ({"weight": [1.0]}, ValueError, "2-D"),
        ({"weight": [[1]]}, TypeError, "float32"),
        ({"per_sample_weights": [1, 1]}, tf.errors.InvalidArgumentError, r"shape \[1,2\]"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        mxrec.embedding_bag(**{"weight": MATRIX, "indices": [[1, 2]], **changes})


def test_ragged_weights_must_divide_like_the_indices():
    ids, weights = tf.ragged.constant([[1], [2, 3]]), tf.ragged.constant([[1.0, 1.0], [1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="same row lengths"):
        mxrec.embedding_bag(MATRIX, ids, per_sample_weights=weights)


NESTINGS = {
    "none": lambda read: read(),
    "function": lambda read: tf.function(read)(),
    "two_functions": lambda read: tf.function(lambda: tf.function(read)())(),
    "cond": lambda read: tf.cond(tf.random.uniform([]) < 2, read, lambda: -tf.ones([1, 1])),
    "loop": lambda read: tf.while_loop(
        lambda i, _: i < 2, lambda i, _: (i + 1, read()), (0, -tf.ones([1, 1]))
    )[1],
}
READS = {
    "gather": lambda variable, ids: tf.gather(variable, ids),
    "bag": lambda variable, ids: mxrec.embedding_bag(variable, ids[None]),
    "described": lambda variable, ids: mxrec.embedding_bag_with_indices(variable, ids[None])[0],
    "lookup": mxrec.embedding_lookup,
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", [tf.Variable, keras.Variable], ids=["tf", "keras"])
def test_a_nested_read_of_a_variable_keeps_its_place_among_the_writes(nesting, read, kind):
    variable = kind(np.zeros((2, 1), np.float32))

    def slow_zero(size):
        """A write or a read that is not made to wait gets ahead of what needs this."""
        return tf.minimum(tf.sort(tf.random.uniform([size]))[0], 0)

    def late_read():
        return READS[read](variable, tf.cast(slow_zero(20_000), tf.int32)[None])

    @tf.function
    def program():
        variable.assign(tf.ones([2, 1]) + slow_zero(60_000))
        first = NESTINGS[nesting](late_read)
        variable.assign(tf.fill([2, 1], 2.0))
        second = NESTINGS[nesting](late_read)
        variable.assign(tf.fill([2, 1], 3.0))
        return first, second

    for _ in range(3):
        assert [value.numpy().item() for value in program()] == [1, 2]


@pytest.mark.parametrize("read", READS)
def test_each_turn_of_a_loop_reads_what_the_last_wrote(read):
    variable = tf.Variable([[1.0]])

    @tf.function
    def program():
        total = tf.zeros([1, 1])
        for turn in tf.range(5):
            total += tf.function(READS[read])(variable, tf.constant([0]))
            variable.assign(tf.fill([1, 1], tf.cast(turn + 2, tf.float32)))
        return total

    assert program().numpy().item() == 1 + 2 + 3 + 4 + 5


@pytest.mark.parametrize("nesting", ["function", "cond", "loop"])
def test_a_nested_read_of_a_variable_has_its_gradient(nesting):
    variable = tf.Variable([[1.0], [2.0]])

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            loss = NESTINGS[nesting](lambda: mxrec.embedding_bag(variable, [[1, 1]], mode="sum"))
        return tf.convert_to_tensor(tape.gradient(loss, variable))

    assert gradient().numpy().tolist() == [[0], [2]]


def test_a_large_variable_reads_the_same_once_it_is_on_huge_pages():
    rng = np.random.default_rng(0)
    matrix, ids = rng.random((150_000, 64), np.float32), rng.integers(0, 150_000, (10_000, 2))
    variable = tf.Variable(matrix)
    for _ in range(10):
        assert_close(mxrec.embedding_bag(variable, ids, mode="sum"), matrix[ids].sum(1), 0)
    np.testing.assert_equal(variable.numpy(), matrix)
