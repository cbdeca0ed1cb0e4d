"""Where earlier releases kept classes and functions. A pickle names each by its module, so those names must live on."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# {old module: {name: the module that has it now}}, all within embedkit.
MOVED = {
    "feature": {"Feature": "engine.feature"},
    "files": {"_reopen": "_system.files"},
    "gradients": {"embedding_bag_backward": "ops", "unary_embedding_bag_backward": "ops"},
    "protocols": dict.fromkeys(["Backend", "Block", "ProcessorState", "Worker"], "plugins.protocols"),
    "registry": {"make_processor": "plugins.registry"},
    "sizing": {},
    "sizing.choice": {"choose_formats": "tables.choice"},
    "table": dict.fromkeys(["Table", "TableSpec", "_unpickle"], "tables.table"),
}


def _find(old_module: str, name: str) -> Any:
    if name not in MOVED[old_module]:
        raise AttributeError(f"module 'embedkit.{old_module}' has no attribute {name!r}")
    return getattr(import_module(f"embedkit.{MOVED[old_module][name]}"), name)


def install() -> None:
    """Put a stand-in for each old module where `import` finds it."""
    for old_module in MOVED:
        stand_in = sys.modules[f"embedkit.{old_module}"] = ModuleType(f"embedkit.{old_module}")
        vars(stand_in).update(__getattr__=partial(_find, old_module), __path__=[])
