"""Random programs against their dense twins. `python -m tests.twins` runs further seeds."""

import functools
import pprint

import keras
import numpy as np
import pytest

import mxrec
from tests.helpers import assert_close
from tests.twins import batches, loops, programs, rules, running
from tests.twins.programs import Feature, Model, Move, Optimizer, Program, Rule, Table, Train
from tests.twins.sides import Side

# The last ones bring the rare choices that the others lack.
SEEDS = (*range(30), 59, 61, 120, 557, 1081)

outcome_of = functools.cache(running.run_seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_ends_equal_to_its_twin_or_in_a_refusal(seed):
    outcome = outcome_of(seed)
    assert outcome.failure is None, f"{pprint.pformat(outcome.program)}\n{outcome.failure}"


def test_few_actions_are_refused():
    outcomes = [outcome_of(seed) for seed in SEEDS]
    actions = sum(len(outcome.program.actions) for outcome in outcomes)
    assert 0 < sum(len(outcome.refusals) for outcome in outcomes) <= 0.08 * actions


def choices(program):
    """Each field of each part of a program, with its value."""
    parts = [program.model, program.optimizer, *program.model.tables, *program.model.features]
    found = {("rule", table.rule.name) for table in program.model.tables}
    for part in (*parts, *program.actions):
        found |= {("kind", type(part)), *vars(part).items()}
    return found


WANTED = {
    "form": programs.FORMS,
    "keys": tuple(programs.KEYS),
    "collection": (None, "dict", "concatenated"),
    "combiner": (None, *programs.COMBINERS),
    "rule": programs.MODEL_RULES + programs.RARER_RULES,
    "wrapper": (None, *programs.KNOWN_WRAPPERS, *programs.FOREIGN_WRAPPERS),
    "clipping": (None, *programs.CLIPPINGS),
    "constraint": (None, *programs.CONSTRAINTS),
    "accumulation": (None, 2, 3),
    "loss_scale_factor": (None, 64),
    "loop": programs.KERAS_LOOPS + programs.TAPE_LOOPS + programs.EXPLICIT_LOOPS,
    "training": (None, True),
    "steps_per_execution": (1, 2),
    "way": programs.WAYS + programs.EXPORTS,
    "kind": (programs.Toggle, programs.Rewind, programs.Checkpoint),
} | dict.fromkeys(
    (
        *("named", "padding", "untrainable", "ssd", "subclassed", "no_decay", "joined"),
        *("shared", "clip", "ema", "graph", "overflow", "reorder", "from_larger"),
        *("follows_rate", "penalty", "mask_zero", "pooled_by_call", "keep_strings", "warm"),
        *("follows", "clips_by_hand", "halves_rate", "ragged", "weighted", "half"),
    ),
    (False, True),
)


def test_the_seeds_cover_every_choice():
    drawn = set().union(*(choices(programs.draw(seed)) for seed in SEEDS))
    assert not {(name, value) for name in WANTED for value in WANTED[name]} - drawn


def small_program(*actions, rule="sgd", schedule=False, **options):
    rule = Rule(rule, 0.1, schedule)
    table = Table("users", rule, initial=0.25, default=0.0, rows=5)
    model = Model("sequential", "small", 2, (table,), (Feature("a", 0),))
    return Program(0, model, Optimizer(rule, **options), False, actions)


def test_the_twin_trains_as_a_stock_keras_model(tmp_path):
    train = Train("train_on_batch", 6)
    program = small_program(rule="adamw", schedule=True, accumulation=2, loss_scale_factor=64.0)
    rng = np.random.default_rng(0)
    twin = Side(program, True, tmp_path / "twin", batches.probe(program.model, rng))
    matrix, _, head = twin.model.layers
    start = matrix.rows.numpy()[:5]
    # Not an Embedding, whose sparse gradient Keras cannot divide by a loss scale.
    one_hot = keras.layers.Lambda(lambda ids: keras.ops.one_hot(ids - 1, 5))
    rows = keras.layers.Dense(2, use_bias=False)
    top = [keras.layers.Flatten(), keras.layers.Dense(1)]
    stock = keras.Sequential([keras.Input((3,), dtype="int64"), one_hot, rows, *top])
    stock.set_weights([start, *head.get_weights()])
    options = {"gradient_accumulation_steps": 2, "loss_scale_factor": 64.0}
    stock.compile(rules.make(program.optimizer.rule, **options), "mse")
    data = batches.training_data(program.model, rng, train)
    twin.train(train, data)
    loops.run(stock, train, data, twin=True)
    assert np.abs(rows.kernel.numpy() - start).max() > 0.1
    assert_close(matrix.rows.numpy()[:5], rows.kernel.numpy())


def test_a_step_that_is_off_by_a_percent_fails(monkeypatch):
    program = small_program(Train("apply", 1))
    assert running.run(program).failure is None
    construct = mxrec.SparseEmbedding.__init__

    def faster(layer, *arguments, optimizer, **options):
        optimizer.learning_rate = optimizer.learning_rate * 1.01
        construct(layer, *arguments, optimizer=optimizer, **options)

    monkeypatch.setattr(mxrec.SparseEmbedding, "__init__", faster)
    assert "the rows of users" in running.run(program).failure


def test_a_table_that_is_not_loaded_fails(monkeypatch):
    monkeypatch.setattr(mxrec.SparseEmbedding, "load_own_variables", lambda *_: None)
    assert "the size of users" in running.run(small_program(Move("weights_h5"))).failure


@pytest.mark.parametrize(
    ("way", "message", "refusals"),
    [
        ("legacy_h5", "Table 'users' cannot be saved so.", ["legacy_h5"]),
        ("legacy_h5", "Something went wrong.", []),
        ("keras", "Table 'users' cannot be saved so.", []),
    ],
)
def test_a_refusal_must_be_on_the_list_and_name_the_table(monkeypatch, way, message, refusals):
    def refuse(*_):
        raise ValueError(message)

    monkeypatch.setattr(keras.Model, "save", refuse)
    outcome = running.run(small_program(Move(way)))
    assert outcome.refusals == refusals
    assert outcome.failure is None if refusals else message in outcome.failure
