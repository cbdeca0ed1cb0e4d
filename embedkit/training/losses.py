"""Losses, each with its gradients."""

import math
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.drivers import softmax
from .._native.runtime.arrays import as_integers, loan_of
from .._native.runtime.threads import check_threads
from ..processors.known_ids import bits_of, raw_ids


def softmax_loss(
    queries: ArrayLike,
    items: ArrayLike,
    *,
    ids: ArrayLike | None = None,
    query_ids: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    log_q: ArrayLike | None = None,
    temperature: float = 1.0,
    threads: int | None = None,
) -> tuple[float, Array, Array]:
    """The cross-entropy of each query choosing its own item among all `items`, and its gradients.

    Item `b` is the positive of query `b`, and all other items are its negatives. A logit is
    `query · item / temperature - log_q`, computed in float32. A negative whose logit is more than 50 below the
    query's largest counts as having no probability. Memory grows with the number of items, not with queries × items.

    Args:
        queries: A vector for each query.
        items: A vector for each query's positive, in the same order, and then any number of further negatives.
        ids: An integer or a text for each item. An item with the id of a query's positive is not its negative.
        query_ids: An integer or a text for each query, such as its user. The positives of queries with the same id are
            not each other's negatives. Give them whenever a user can occur twice in a batch.
        weights: For each query, a factor of 0 or more on its loss.
        log_q: For each item, the logarithm of its chance of being sampled. It corrects for popular items being
            negatives more often.
        temperature: A positive number that divides the dot products.
        threads: At most this many. The result has the same bits with any number.

    Returns:
        `(loss, grad_queries, grad_items)`: the loss summed over the queries, and its float32 gradients.

    Raises:
        ValueError: Shapes do not match, a value is not finite, the temperature is not positive, or a logit or a
            gradient is too large for float32.

    Example:
        >>> loss, to_queries, to_items = ek.training.softmax_loss([[1, 0]], [[0, 2], [0, -2]])
        >>> round(loss, 3), to_queries.tolist(), to_items.tolist()
        (0.693, [[0.0, -2.0]], [[-0.5, 0.0], [0.5, 0.0]])
    """
    queries, items = _matrix(queries, "queries"), _matrix(items, "items")
    _check_shapes(queries, items)
    temperature = _temperature(temperature)
    same_query = None
    if ids is not None:
        ids = _one_for_each(_id_numbers(ids, "ids"), len(items), "ids", "items")
    if query_ids is not None:
        same_query = _rings(_one_for_each(_id_numbers(query_ids, "query_ids"), len(queries), "query_ids", "queries"))
    if weights is not None:
        weights = _one_for_each(_floats(weights, "weights"), len(queries), "weights", "queries")
        if (place := coerce.first_true(~((weights >= 0) & (weights < np.inf)))) is not None:
            raise ValueError(f"weights[{place}] is {weights[place]}; a weight must be finite and not negative")
    if log_q is not None:
        log_q = _one_for_each(_floats(log_q, "log_q"), len(items), "log_q", "items")
    if len(queries) == 0:
        check_threads(threads)
        return 0.0, np.zeros(queries.shape, np.float32), np.zeros(items.shape, np.float32)
    result = softmax.loss_and_gradients(queries, items, ids, log_q, same_query, weights, temperature, threads)
    return result or _reject_values(queries, items, log_q, temperature)


def _floats(value: Any, what: str) -> Array:
    if type(value) is not np.ndarray or value.dtype != np.float32 or not value.flags.carray:
        value = coerce.floats(value, what)
    floats: Array = value
    loan_of(floats, what)
    return floats


def _matrix(value: Any, what: str) -> Array:
    """Float32 rows that are each contiguous. They may lie apart, as the halves from `np.hsplit` do."""
    matrix = coerce.array(value, what)
    if matrix.ndim != 2:
        raise ValueError(f"{what} must be 2-D, with a vector in each row, not of shape {matrix.shape}")
    loan_of(matrix, what)
    if matrix.dtype == np.float32 and matrix.strides[1] == 4 and matrix.flags.aligned:
        return matrix
    return coerce.floats(matrix, what)


def _check_shapes(queries: Array, items: Array) -> None:
    if queries.shape[1] != items.shape[1]:
        raise ValueError(f"queries have width {queries.shape[1]}, but items have width {items.shape[1]}")
    if len(items) < len(queries):
        raise ValueError(f"there are {len(queries)} queries, but only {len(items)} items; each needs its positive")
    if len(items) > softmax.MOST_ITEMS:
        raise ValueError(f"there are {len(items):,} items, but softmax_loss takes at most {softmax.MOST_ITEMS:,}")


def _temperature(value: Any) -> float:
    temperature = require.number(value, "temperature")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    return temperature


def _one_for_each(values: Array, count: int, what: str, owners: str) -> Array:
    if values.shape != (count,):
        raise ValueError(f"{what} must have one value for each of the {count} {owners}, not shape {values.shape}")
    return values


def _id_numbers(ids: Any, what: str) -> Array:
    """Integer ids as they are, or the hash of each text."""
    is_integers = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu"
    return as_integers(ids, what) if is_integers else bits_of(raw_ids(ids, what))


def _rings(ids: Array) -> Array:
    """For each position, the next one with the same id. After the last comes the first."""
    order, following = np.argsort(ids, kind="stable"), np.empty(len(ids), np.int32)
    ordered = ids[order]
    is_last = np.append(ordered[1:] != ordered[:-1], True)[: len(ids)]
    following[order] = np.where(is_last, order[np.searchsorted(ordered, ordered)], np.roll(order, -1))
    return following


def _reject_values(queries: Array, items: Array, log_q: Array | None, temperature: float) -> NoReturn:
    """Find out why the kernel met a logit or a gradient that is not finite."""
    for values, what in [(queries, "queries"), (items, "items"), (log_q, "log_q")]:
        if values is not None:
            faults.check_finite(values, what, what)
    largest_query, largest_item = (np.abs(values).max(initial=0) for values in (queries, items))
    raise ValueError(
        f"a logit or a gradient is too large for float32: queries reach {largest_query:.3g}, items reach "
        f"{largest_item:.3g}, and the temperature is {temperature:.3g}; scale the vectors down or raise the temperature"
    )


def binary_labels(labels: Any, what: str = "labels") -> Array:
    """Labels of 0 and 1, -1 and 1, or booleans, as booleans."""
    values = coerce.array(labels, what)
    if values.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {values.shape}")
    if values.dtype == bool:
        return values
    given = values
    if values.dtype.kind not in "iuf":  # objects, as pandas and Arrow give for a column with missing values
        values = np.array([float(its) if isinstance(its, Real | np.bool_) else math.nan for its in given.tolist()])
    is_positive, negative = values == 1, -1 if (values == -1).any() and not (values == 0).any() else 0
    if (row := coerce.first_true(~is_positive & (values != negative))) is not None:
        label = shown(given[row : row + 1].tolist()[0])
        raise ValueError(f"{what}, row {row}: {label} is no label; use 0 and 1, -1 and 1, or booleans")
    return np.asarray(is_positive)


def sample_weights(weights: Any, count: int, what: str = "weights") -> Array:
    """One finite float32 of 0 or more for each sample."""
    values = coerce.floats(weights, what)
    if values.shape != (count,):
        raise ValueError(f"{what} must have the shape ({count},), not {values.shape}")
    if (row := coerce.first_true(~(np.isfinite(values) & (values >= 0)))) is not None:
        raise ValueError(f"{what}, row {row}: the weight is {values[row]}, but must be finite and not negative")
    return values


def logistic_loss(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> tuple[float, Array]:
    """The cross-entropy of clicks and misses, and its gradient.

    Args:
        logits: For each sample, the logarithm of the odds of a click.
        labels: 0 and 1, -1 and 1, or booleans.
        weights: For each sample, a factor of 0 or more on its loss.

    Returns:
        `(loss, grad)`: the loss summed over the samples, and its float32 gradient for each logit.

    Raises:
        ValueError: The shapes differ, a label is something else, or a logit or a weight is not finite.

    Example:
        >>> loss, grad = ek.training.logistic_loss([0.0, 0.0], [1, 0])
        >>> round(loss, 3), grad.tolist()
        (1.386, [-0.5, 0.5])
    """
    values, is_positive = coerce.floats(logits, "logits"), binary_labels(labels)
    if values.shape != is_positive.shape:
        raise ValueError(f"logits have the shape {values.shape}, but labels have {is_positive.shape}")
    faults.check_finite(values, "logits", "logits")
    signs = 1 - 2 * is_positive.astype(np.float64)
    wrongness = signs * values
    losses = np.maximum(wrongness, 0) + np.log1p(np.exp(-np.abs(wrongness)))
    grad = signs * np.exp(wrongness - losses)
    if weights is not None:
        factors = sample_weights(weights, len(values))
        losses, grad = losses * factors, grad * factors
    return float(losses.sum()), grad.astype(np.float32)
