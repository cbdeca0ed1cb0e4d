"""The compiled kernels and their drivers. Nothing here is public."""

from importlib.util import find_spec

if find_spec(f"{__name__}.isa.selected") is None:
    raise ImportError(
        f"embedkit's kernels are not built in {__path__[0]}. Run `pip install -e .` in the checkout, "
        "or start Python outside it to use an installed copy."
    )
