"""The code of docs/from-tfra.md gives TFRA's own results, on files that TFRA wrote."""

import json
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import FIXTURES, ROOT, assert_close

TFRA = json.loads((FIXTURES / "tfra" / "expected.json").read_text())
BATCH = [tf.constant(TFRA["users"], tf.int64), tf.constant(TFRA["bags"])]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs the guide's blocks, but for the one that has the text `without`."""
    shutil.copytree(FIXTURES / "tfra", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(without=None):
        page = (ROOT / "docs" / "from-tfra.md").read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        kept = [block for block in blocks if not (without and without in block)]
        assert len(kept) == len(blocks) - bool(without)
        exec("".join(kept), names := {"np": np})
        return names

    return run


@pytest.mark.parametrize("other_way", ["tags.npz", "load_checkpoint"])
def test_string_keys_arrive_whole_by_either_way(follow, other_way):
    table = follow(without=other_way)["tags"].table
    strings, rows = (part.numpy().tolist() for part in table.export(strings=True))
    expected = dict(zip(TFRA["tags"], TFRA["tag rows"], strict=True))
    assert dict(zip(map(bytes.decode, strings), rows, strict=True)) == expected


def test_all_shards_arrive_and_the_model_predicts_as_before(follow):
    guide = follow(without="optimizer_state")
    assert guide["users"].table.size() == len(TFRA["users"])
    assert guide["users"].table.lookup(BATCH[0]).numpy().tolist() == TFRA["user rows"]
    assert_close(guide["model"](BATCH), TFRA["predictions"], 1e-6)


def test_the_next_step_is_tfras_only_with_the_state_carried(follow):
    def distance_after_a_step(guide):
        guide["model"].train_on_batch(BATCH, np.array(TFRA["clicks"]))
        return np.abs(guide["users"].table.lookup(BATCH[0]) - TFRA["user rows after a step"]).max()

    assert distance_after_a_step(follow()) < 1e-6
    assert distance_after_a_step(follow(without="optimizer_state")) > 1e-4


def test_files_of_another_dim_are_refused(follow):
    guide = follow()
    with pytest.raises(ValueError, match="cannot reshape"):
        guide["read_shards"](guide["prefix"], 4)
