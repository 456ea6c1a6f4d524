"""Bag reduction written out from its definition, in NumPy and float64."""

import numpy as np


def _divisor(mode, weights):
    return {"sum": 1.0, "mean": weights.sum(), "sqrtn": np.sqrt((weights**2).sum())}[mode]


def _kept(bags, weights, padding):
    for b, bag in enumerate(bags):
        ids = np.array(bag, np.int64)
        scales = np.ones(len(bag)) if weights is None else np.array(weights[b], np.float64)
        keep = np.array([i != padding for i in bag], bool)
        yield ids[keep], scales[keep]


def reduce_bags(matrix, bags, mode, weights=None, padding=None):
    matrix = np.asarray(matrix, np.float64)
    output = np.zeros((len(bags), matrix.shape[1]))
    for b, (ids, scales) in enumerate(_kept(bags, weights, padding)):
        if len(ids) and mode == "max":
            output[b] = matrix[ids].max(axis=0)
        elif len(ids) and _divisor(mode, scales) != 0:
            output[b] = scales @ matrix[ids] / _divisor(mode, scales)
    return output


def matrix_gradient(matrix, bags, mode, upstream, weights=None, padding=None):
    matrix = np.asarray(matrix, np.float64)
    gradient = np.zeros_like(matrix)
    for b, (ids, scales) in enumerate(_kept(bags, weights, padding)):
        if len(ids) and mode == "max":
            gradient[ids[matrix[ids].argmax(axis=0)], np.arange(matrix.shape[1])] += upstream[b]
        elif len(ids) and _divisor(mode, scales) != 0:
            np.add.at(gradient, ids, np.outer(scales / _divisor(mode, scales), upstream[b]))
    return gradient


def weights_gradient(matrix, bags, mode, upstream, weights, padding=None):
    """By central differences, so that it shares no algebra with the kernel. Flat."""
    gradient = []
    for b, bag in enumerate(bags):
        for nudge in 1e-6 * np.eye(len(bag)):
            above, below = (
                reduce_bags(matrix, [bag], mode, [weights[b] + sign * nudge], padding)[0]
                for sign in (1, -1)
            )
            gradient.append((above - below) @ upstream[b] / 2e-6)
    return np.array(gradient)


def random_bags(rng, rows, count=7, longest=6, width=None):
    lengths = rng.integers(0, longest + 1, count) if width is None else [width] * count
    return [rng.integers(0, rows, length).tolist() for length in lengths]
