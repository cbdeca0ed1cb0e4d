"""Finds the parts of a table that is kept as a folder, and the values that Hive partitions give them.

pyarrow's datasets are not used: they follow links into the same files twice, read a table format's stale files, and
would make a folder of CSV vocabularies need pyarrow.
"""

import os
from collections import deque
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# In these formats a log says which of the files belong to the table.
_LOGS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table", "_spark_metadata": "a Spark stream's output"}
_ICEBERG_FILES = (".metadata.json", ".metadata.json.gz", "version-hint.text")


class Found(NamedTuple):
    parts: list[tuple[str, dict[str, str | None]]]  # each file's path and partition values, in name order
    repeats: list[str]  # links that were passed over, because what they lead to is read under another name


def is_hidden(name: str) -> bool:
    """Whether a name is like _SUCCESS, _temporary or .part-0.crc. A partition, such as _day=1, is not hidden."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def _refuse_logged_table(folder: Path) -> None:
    kind = next((kind for log, kind in _LOGS.items() if (folder / log).exists()), None)
    if (folder / "metadata").is_dir() and any(n.endswith(_ICEBERG_FILES) for n in os.listdir(folder / "metadata")):
        kind = "an Iceberg table"
    if kind:
        raise ValueError(f"{folder} is {kind}, whose files include deleted or unfinished rows; export it as Parquet")


def _refuse_table_above(folder: Path) -> None:
    """A partition of a table, or Iceberg's data folder, has the same stale files as the table."""
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        _refuse_logged_table(folder)


def _partition(folders: tuple[str, ...]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    # Bytes that are not UTF-8 stay apart from real characters, to be refused if the column is read.
    return {
        unquote(name): None if value == HIVE_NULL else unquote(value, errors="surrogateescape") for name, value in pairs
    }


def find_parts(path: str) -> Found:
    """A file alone, or each file under a folder, once."""
    if not os.path.isdir(path):
        return Found([(path, {})], [])
    root = Path(path)
    files, repeats = list[Path](), list[str]()
    seen: set[object] = set(root.resolve().parents)
    # Links wait until last, so that a file is read under its own name, and with its own partition values.
    waiting = deque([root])
    while waiting:
        entry = waiting.popleft()
        real, is_folder = entry.resolve(strict=True), entry.is_dir()
        identity: object = real
        if not is_folder and entry.is_symlink() and real not in seen:
            # Stores that keep each content once link equal parts of different partitions to one file.
            identity = real, *_partition(entry.relative_to(root).parts[:-1]).items()
        if identity in seen:
            repeats.append(str(entry))
            continue
        seen.add(identity)
        if not is_folder:
            if not entry.is_file():
                raise ValueError(f"{entry} is a pipe or a device, which cannot be a part of a folder")
            files.append(entry)
            continue
        _refuse_logged_table(entry)
        if entry is root or entry.is_symlink():
            _refuse_table_above(real)
        for child in sorted(child for child in entry.iterdir() if not is_hidden(child.name)):
            (waiting.append if child.is_symlink() else waiting.appendleft)(child)
    if not files:
        raise ValueError(f"{path} has no Parquet or CSV files")
    return Found([(str(file), _partition(file.relative_to(root).parts[:-1])) for file in sorted(files)], repeats)
