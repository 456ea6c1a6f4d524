"""Generates clicks that have something to learn in them."""

import numpy as np
import tensorflow as tf

from mxrec.demo.clicks import Clicks

_USERS, _ITEMS, _TAGS = 5_000, 20_000, 50
_MOST_TAGS_AN_ITEM = 4
_FACTORS = 4


def generate(seed: int, samples: int = 200_000) -> Clicks:
    """A click is likelier where a user's hidden tastes match those of the item and its tags."""
    random = np.random.default_rng(seed)

    bag_sizes = random.integers(1, _MOST_TAGS_AN_ITEM + 1, _ITEMS)
    tags = _skewed(random, _TAGS, bag_sizes.sum())
    tag_factors = random.normal(size=(_TAGS, _FACTORS))
    from_tags = np.add.reduceat(tag_factors[tags], bag_sizes.cumsum() - bag_sizes)
    item_factors = from_tags / bag_sizes[:, None] + random.normal(0, 0.5, (_ITEMS, _FACTORS))
    user_factors = random.normal(size=(_USERS, _FACTORS))
    user_biases, item_biases = random.normal(0, 0.7, _USERS), random.normal(0, 0.7, _ITEMS)

    users, items = _skewed(random, _USERS, samples), _skewed(random, _ITEMS, samples)
    match = (user_factors[users] * item_factors[items]).sum(axis=1)
    logits = match + user_biases[users] + item_biases[items] - 1
    bags = tf.RaggedTensor.from_row_lengths(_ids(random, _TAGS)[tags], bag_sizes)
    return Clicks(
        users=_ids(random, _USERS)[users],
        items=_ids(random, _ITEMS)[items],
        tags=tf.gather(bags, items),
        labels=(logits > random.logistic(size=samples)).astype(np.float32),
    )


def _skewed(random: np.random.Generator, choices: int, count: int) -> np.ndarray:
    """Numbers below `choices` by Zipf's law: a few are common, and most are rare."""
    weights = 1 / (np.arange(choices) + 10)
    return random.choice(choices, count, p=weights / weights.sum())


def _ids(random: np.random.Generator, count: int) -> np.ndarray:
    return random.integers(2**63, size=count, dtype=np.int64)
