"""Models that change between a save and a load, runs that restart, and interrupted steps."""

import contextlib
import itertools
import json
import random
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import rows, sgd_layer
from tests.models import batch, click_model, model_state
from tests.twins import changes


def check(case):
    refused = changes.run(case)
    always_fits = case.change == "reorder" and case.way in ("checkpoint", "skip_mismatch")
    assert not (refused and (case.change == "none" or always_fits)), case


@pytest.mark.parametrize("seed", range(100))
def test_every_feature_ends_with_its_own_weights_or_a_refusal(seed):
    check(changes.draw(seed))


@pytest.mark.slow
def test_so_it_does_for_every_form_change_and_way():
    cases = {(c.form, c.change, c.way): c for c in map(changes.draw, range(100, 4000))}
    assert len(cases) == len(changes.FORMS) * len(changes.CHANGES) * len(changes.WAYS)
    for case in cases.values():
        check(case)


def new_run():
    layer, head = sgd_layer(name="items"), keras.layers.Dense(1, name="head")
    return keras.Sequential([keras.Input((), dtype="int64"), layer, head])


@pytest.mark.parametrize("seed", range(8))
def test_runs_that_share_a_directory_prune_only_their_own_past(tmp_path, seed):
    """The reference keeps each checkpoint's whole ancestry, as a list of folders."""
    dice, model, ancestry = random.Random(seed), new_run(), []
    pasts, contents, finite, deleted = {}, {}, {}, set()
    for number in range(25):
        kept = sorted(contents.keys() - deleted)
        if dice.random() < 0.3:
            model, ancestry = new_run(), []
            if kept and dice.random() < 0.7:
                source = dice.choice([*kept, kept[-1], kept[-1]])
                mxrec.restore_checkpoint(model, source)
                ancestry = list(pasts[source])
                assert rows(model.layers[0]) == contents[source]
        model.layers[0].table.assign([number], [[number]])
        is_finite = dice.random() < 0.7
        model.layers[1].bias.assign([0 if is_finite else np.nan])
        folder = mxrec.save_checkpoint(model, tmp_path, delta=dice.random() < 0.5, max_to_keep=2)
        ancestry.append(folder)
        pasts[folder], contents[folder] = list(ancestry), rows(model.layers[0])
        finite[folder] = is_finite

        alive = [each for each in ancestry if each not in deleted]
        wanted = {*alive[-2:], *[each for each in alive if finite[each]][-1:]}
        wanted |= contents.keys() - deleted - set(ancestry)
        for each in sorted(contents.keys() - deleted, reverse=True):
            if each in wanted and (
                name := json.loads(Path(each, "manifest.json").read_text())["parent"]
            ):
                wanted.add(str(tmp_path / name))
        assert set(map(str, tmp_path.glob("checkpoint-*"))) == wanted
        deleted = contents.keys() - wanted


def lines_of(work, at_line=None):
    """Counts the lines of Python that `work` runs, and sends SIGINT before one of them."""
    lines = itertools.count()

    def trace(_frame, event, _argument):
        if event == "line" and next(lines) == at_line:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return next(lines)


def eager_model():
    model = click_model()
    model.run_eagerly = True
    model.train_on_batch(*batch(0))
    return model


def test_a_signal_handler_that_saves_in_an_eager_step_saves_a_whole_one(tmp_path):
    def take_step():
        model.train_on_batch(*batch(1))

    model, restored = eager_model(), eager_model()
    start = mxrec.save_checkpoint(model, tmp_path / "start")
    states, lines = [model_state(model)], lines_of(take_step)
    states.append(model_state(model))
    found = set()
    earlier = signal.signal(signal.SIGINT, lambda *_: mxrec.save_checkpoint(model, tmp_path / "c"))
    try:
        for line in np.linspace(0.3, 0.99, 14) * lines:
            mxrec.restore_checkpoint(model, start)
            lines_of(take_step, int(line))
            mxrec.restore_checkpoint(restored, tmp_path / "c")
            found.add(number := int(restored.optimizer.iterations) - 1)
            np.testing.assert_equal(model_state(restored), states[number])
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert found == {0, 1}


def test_a_step_that_an_exception_cut_short_is_not_saved(tmp_path):
    class Interrupted(keras.optimizers.SGD):
        def update_step(self, *arguments):
            if interrupts:
                raise KeyboardInterrupt
            super().update_step(*arguments)

    model, interrupts = new_run(), True
    model.compile(Interrupted(), "mse", run_eagerly=True)
    with contextlib.suppress(KeyboardInterrupt):
        model.train_on_batch(np.arange(2), np.ones(2))
    for save in (mxrec.save_checkpoint, lambda m, path: m.save_weights(path / "m.weights.h5")):
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*cut short"):
            save(model, tmp_path)
    interrupts = False
    model.train_on_batch(np.arange(2), np.ones(2))
    assert mxrec.restore_checkpoint(model, mxrec.save_checkpoint(model, tmp_path)) == 1
