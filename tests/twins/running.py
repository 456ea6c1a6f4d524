"""Runs a program on both sides, and compares them after each action."""

import dataclasses
import functools
import re
import traceback
import warnings

import keras
import numpy as np
import tensorflow as tf

import mxrec

from . import batches, exports, loops, programs, ranks
from .sides import Side

# A step moves a weight by 0.01 to 0.2, so this notices one that is off by a percent.
TOLERANCE = 5e-5


@dataclasses.dataclass
class Outcome:
    program: programs.Program
    done: int = 0  # actions that ran and left both sides equal
    refusals: list[str] = dataclasses.field(default_factory=list)  # the cause of each
    failure: str | None = None


def run(program):
    outcome = Outcome(program)
    with ranks.shared_folder() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = _Runner(outcome, folder)
        try:
            runner.run()
        except Exception as error:
            outcome.failure = f"At {runner.place}:\n{traceback.format_exc()}"
            if ranks.RANKS > 1:  # The others may be waiting.
                raise AssertionError(f"{program}\n{runner.place}") from error
        finally:
            mxrec.terminate()
            keras.backend.clear_session(free_memory=False)
    return outcome


def run_seed(seed):
    return run(ranks.adapted(programs.draw(seed)))


def _cause_to_refuse(action):
    """The short list of copies that may be refused."""
    if action.way in ("legacy_h5", *programs.ARRAY_WAYS):
        return action.way
    if ranks.RANKS > 1 and action.way in ranks.ONE_FILE_WAYS:
        return "a sharded table in one file"
    return action.reorder and action.way != "checkpoint" and f"reordered {action.way}"


def _names_a_table(message, drawn):
    # Keras numbers unnamed layers anew in each copy.
    names = [table.name for table in drawn.tables] if drawn.named else [r"\w+_embedding(_\d+)?"]
    # Quoted, because the names of ops and layers turn up in errors of any kind.
    return any(re.search(f"'{name}'", message) for name in names)


class _Runner:
    def __init__(self, outcome, folder):
        self.outcome, self.program, self.folder = outcome, outcome.program, folder
        self.rng = np.random.default_rng(self.program.seed)
        self.probe = batches.probe(self.program.model, self.rng)
        self.explicit = self.program.explicit
        self.originals = []
        self.accumulators_moved = False
        self.place = "the start"

    def run(self):
        self.twin = Side(self.program, True, self.folder / "twin", self.probe)
        self.ours = Side(self.program, False, self.folder / "ours", self.probe)
        self.compare(self.ours.model, self.twin.model)
        for number, action in enumerate(self.program.actions):
            self.place = f"action {number}, {action}"
            refusals = len(self.outcome.refusals)
            act = functools.partial(getattr(self, type(action).__name__.lower()), action)
            cause = self.accumulators_moved and "accumulators in another order"
            if self.program.optimizer.wrapper in programs.CLIPPING_WRAPPERS:
                cause = "clipping values by hand"
            if self.refuses(act, cause or ranks.cause_to_refuse(self.program)):
                return
            self.compare(self.ours.model, self.twin.model)
            self.outcome.done += len(self.outcome.refusals) == refusals
        self.place = "the end, in a model that was copied earlier"
        for ours, twin in self.originals:
            self.compare(ours, twin)

    def compare(self, ours, twin):
        actual = self.ours.state(ours)
        for name, expected in self.twin.state(twin).items():
            self.assert_close(actual[name], expected, name)

    def refuses(self, act, cause):
        """Whether `act` was refused, which needs a cause and must name a table."""
        try:
            act()
        except (ValueError, TypeError, RuntimeError, tf.errors.OpError) as error:
            if not (cause and _names_a_table(str(error), self.program.model)):
                raise
            self.outcome.refusals.append(cause)
            return True
        return False

    def train(self, train):
        data = batches.training_data(self.program.model, self.rng, train)
        if not self.explicit:
            cause = self.program.optimizer.may_be_refused
            if not self.refuses(lambda: self.ours.train(train, data), cause):
                self.twin.train(train, data)
                return
            # Nothing may have changed, and the way out must work.
            self.compare(self.ours.model, self.twin.model)
            self.explicit = True
            self.ours.recompile()
            self.twin.recompile()
        if train.loop not in programs.EXPLICIT_LOOPS:
            train = dataclasses.replace(train, loop="explicit")
        self.ours.train(train, data)
        self.twin.train(train, data)

    def toggle(self, toggle):
        self.ours.toggle(toggle.table)
        self.twin.toggle(toggle.table)

    def move(self, move):
        originals = self.ours.model, self.twin.model
        if not self.refuses(lambda: self.ours.move(move), _cause_to_refuse(move)):
            self.twin.move(move)
            self.originals.append(originals)
            # Keras keeps them in a list, so a dense twin goes on with another weight's gradient.
            if move.way == "tf_checkpoint" and move.reorder and self.program.optimizer.accumulation:
                self.accumulators_moved = True

    def rewind(self, rewind):
        sides = self.ours, self.twin
        # Keras cannot load an optimizer that was saved before it was built into a built one.
        for side in sides:
            loops.build_optimizer(side.model)
        loads = [side.save(rewind.way) for side in sides]
        self.train(rewind.train)
        for side, load in zip(sides, loads, strict=True):
            load(side.model)

    def checkpoint(self, _):
        self.ours.save("checkpoint")

    def export(self, export):
        path, expected = str(self.folder / "export"), self.twin.predict(self.twin.model)
        exports.write(export.way, self.ours.model, self.program.model, path)
        self.assert_close(exports.serve_eagerly(path, self.probe), expected, "the loaded export")
        # No Session can serve a bare Keras model that tf.saved_model.save wrote, dense or not.
        if export.way != "saved_model":
            self.assert_close(exports.serve_in_session(path, self.probe), expected, "the Session's")

    def assert_close(self, actual, expected, name):
        # A difference in the last bit can tip a rounding to float16 the other way.
        has_half = any(table.half for table in self.program.model.tables)
        tolerance = 2**-9 if has_half else TOLERANCE
        np.testing.assert_allclose(
            actual, expected, tolerance, tolerance, equal_nan=False, err_msg=name
        )
