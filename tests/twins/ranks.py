"""Under mpirun, mxrec's side is sharded and trains on a share of each batch."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

import tensorflow as tf

from mxrec._comm import together

from . import programs

RANK, RANKS = together.rank_and_size()
# These write one file, which cannot hold a sharded table.
ONE_FILE_WAYS = (*programs.WHOLE_MODEL_WAYS, "weights_h5", "tf_checkpoint")


def share(batch):
    return tf.nest.map_structure(lambda x: x[RANK::RANKS], batch)


def of_all(value):
    return together.all_gather("twins", value)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(of_all(own)[0])
        of_all(None)


def adapted(program):
    """Ranks would refuse most programs somewhere. Three in four take the way out at once."""
    if RANKS == 1:
        return program

    def action(each):
        if isinstance(each, programs.Train):
            # Each rank would clip by the norm of its own share.
            each = dataclasses.replace(each, clips_by_hand=False)
            # Nothing would average the dense gradients.
            return dataclasses.replace(each, loop="explicit") if each.loop == "by_hand" else each
        if isinstance(each, programs.Export):
            return programs.Export("export_model")
        if isinstance(each, programs.Rewind):
            way = "checkpoint" if each.way in ONE_FILE_WAYS else each.way
            return programs.Rewind(way, action(each.train))
        if isinstance(each, programs.Move) and each.way in ONE_FILE_WAYS and program.seed % 4:
            return dataclasses.replace(each, way="checkpoint")
        return each

    return dataclasses.replace(program, actions=tuple(map(action, program.actions)))


def cause_to_refuse(program):
    """What ranks may refuse at any point of this program."""
    is_explicit = program.explicit or program.optimizer.may_be_refused
    if (
        RANKS > 1
        and is_explicit
        and any(t.clipping == "global_clipnorm" for t in program.model.tables)
    ):
        return "a global norm before averaging"
    return RANKS > 1 and program.optimizer.accumulation and "a save amid an accumulation"
