"""A progress bar, if tqdm is installed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def progress(total: int | None, unit: str, wanted: bool | None = None) -> Iterator[Callable[[int], object]]:
    """A function that advances the bar. By default it is drawn only on a terminal or in a notebook."""
    if wanted is None:
        wanted = bool(sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules) and find_spec("tqdm"))
    if not wanted:
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, unit_scale=unit == "B", leave=False) as bar:
        yield bar.update
