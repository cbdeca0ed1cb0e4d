"""Plans drawn at random, with every built-in strategy and with mixtures that only a plugin would make."""

from itertools import pairwise

from random_models import pick

from embedkit import sharding
from embedkit.sharding import Block
from embedkit.tables import formats


def _spans(rng, size, multiple=1):
    cuts = {multiple * int(cut) for cut in rng.integers(size // multiple + 1, size=rng.integers(3))}
    return [range(*span) for span in pairwise(sorted({0, size, *cuts}))]


def _on_some(rng, rows, columns, workers):
    chosen = rng.permutation(len(workers))[: pick(rng, [1, 1, 2])]
    return [Block(rows, columns, workers[index].name) for index in chosen]


def mixture(rng):
    """Blocks of rows, each with its own blocks of columns, and some of those replicated."""

    def strategy(spec, workers):
        multiple = formats.LAYOUTS[spec.format].column_multiple
        yield [
            block
            for rows in _spans(rng, spec.rows)
            for columns in _spans(rng, spec.dim, multiple)
            for block in _on_some(rng, rows, columns, workers)
        ]

    return strategy


def halves_of_columns(spec, workers):
    edges = sorted({0, spec.dim // 8 * 4, spec.dim})
    pairs = zip(pairwise(edges), (workers[0], workers[-1]), strict=False)
    yield [Block(range(spec.rows), range(*span), worker.name) for span, worker in pairs]


STRATEGIES = ["table_wise", "row_wise", "replicated", halves_of_columns]


def plan_of(tables, size, strategies):
    """With one strategy for all the tables, or a list with one for each."""
    strategies = strategies if isinstance(strategies, list) else [strategies] * len(tables)
    named = {table.name: [strategy] for table, strategy in zip(tables, strategies, strict=True)}
    workers = [sharding.Worker(f"w{rank}", "1GiB") for rank in range(size)]
    return sharding.plan([t.spec for t in tables], workers, strategies=named)


def draw_plan(rng, tables, size):
    """Or None, for the backend to make one."""
    if rng.random() < 0.1:
        return None
    return plan_of(tables, size, [pick(rng, [*STRATEGIES, mixture(rng), mixture(rng)]) for _ in tables])
