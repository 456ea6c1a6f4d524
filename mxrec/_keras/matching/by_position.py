"""Checks that each part of a model gets its own weights from a file that matches by position.

Keras's and TensorFlow's files match by position. So mxrec adds a description of the model that
wrote the file, with each part's position. Before a load changes anything, the matcher finds each
part of the loading model in that description, and the two positions must agree.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import keras
import msgspec

from mxrec._checkpoint.manifest import Vocabulary
from mxrec._checkpoint.matcher import Part
from mxrec._keras.anchor import Anchor
from mxrec._keras.matching import vocabularies
from mxrec._keras.matching.naming import Names

WAY_OUT = (
    "Build the model as it was saved, or use mxrec.save_checkpoint, which matches by name. To "
    "rename layers, load the file into the old model, and pass its get_weights() to the new one's "
    "set_weights()."
)
_VERSION = 1


def _parts(model: keras.Layer, names: Names) -> list[tuple[Any, Part]]:
    anchors = (v for v in model.variables if isinstance(v, Anchor) and v.table.config.is_save)
    return [(anchor, names.table(anchor.table)) for anchor in anchors] + names.variables()


def describe(model: keras.Layer, positions: Mapping[int, Any]) -> str:
    """Returns the model's description, as JSON.

    `positions` maps the `id` of each saved variable to its position in the file.
    """
    names = Names(model)
    parts = [
        [positions[id(v)], vars(part)] for v, part in _parts(model, names) if id(v) in positions
    ]
    lookups = [msgspec.to_builtins(each) for each, _ in vocabularies.describe(model, names)]
    return json.dumps({"version": _VERSION, "parts": parts, "vocabularies": lookups})


def positions_of_tables(description: str) -> list[Any]:
    return [position for position, part in json.loads(description)["parts"] if part["is_table"]]


def misplaced(
    model: keras.Layer,
    positions: Mapping[int, Hashable],
    description: str,
    resolve: Callable[[Any], Hashable] = str,
) -> list[tuple[Any, str]]:
    """Returns each variable that would get another's weights, with a sentence that says whose.

    `resolve` turns a position of the description into one of `positions`.
    """
    content, names = json.loads(description), Names(model)
    if content["version"] != _VERSION:
        raise ValueError(f"The file is of version {content['version']!r}. Upgrade mxrec.")
    lookups = msgspec.convert(content["vocabularies"], list[Vocabulary])
    saved = {resolve(position): Part(**part) for position, part in content["parts"]}
    own, faults = [(v, part) for v, part in _parts(model, names) if id(v) in positions], []
    for is_table in (True, False):
        ours = [(variable, part) for variable, part in own if part.is_table == is_table]
        places = [position for position, part in saved.items() if part.is_table == is_table]
        pairs = names.match([part for _, part in ours], [saved[place] for place in places])
        for i, (variable, part) in enumerate(ours):
            position = positions[id(variable)]
            if position in saved and (i not in pairs or places[pairs[i]] != position):
                faults.append(
                    (variable, f"{part.title} would get the weights of {saved[position].title}")
                )
    way_out = "Give it the vocabulary that it was saved with."
    vocabularies.check(model, names, lookups, way_out, is_same_model=not faults)
    return faults


def refusal(faults: list[tuple[Any, str]]) -> ValueError:
    more = f", and so on for {len(faults) - 3} more" if len(faults) > 3 else ""
    return ValueError(
        "This file matches layers by their order, in which "
        f"{'; '.join(fault for _, fault in faults[:3])}{more}. {WAY_OUT}"
    )
