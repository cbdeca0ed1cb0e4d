"""`embedkit info` and `embedkit inspect`."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict

from .. import __version__
from .._checks.errors import blaming
from .._native.isa import selected as isa
from .._native.runtime import threads
from .._system.text import printable, show_bytes, show_table
from ..containers.container import Container
from ..containers.delta_file import Delta, read_delta
from ..containers.overwriting import DELTA, kind_at
from ..engine.layout import OutputLayout
from ..engine.versions import Version
from ..interop.checkpoint_files import is_model, open_checkpoint
from ..interop.state_dict import StateDict
from ..plugins.registry import registry
from ..storage.reader import ModelFile
from .common import Report


def info(arguments: Namespace) -> Report:
    """Show the instruction set, the threads and the plugins."""
    plugins = {
        plugin: {kind: sorted(factories) for kind, factories in offers.items()}
        for plugin, offers in registry.plugins().items()
    }
    data = {
        "version": __version__,
        "instruction_set": isa.active,
        "instruction_sets": isa.available,
        "byte_dot": isa.byte_dot,
        "openmp": threads.openmp,
        "threads": threads.default_threads(),
        "plugins": plugins,
    }
    rows = [[plugin, kind, ", ".join(names)] for plugin, offers in plugins.items() for kind, names in offers.items()]
    byte_dot = f", with {isa.byte_dot}" if isa.byte_dot else ""
    return Report(
        data,
        f"embedkit {__version__}\ninstruction set: {isa.active}, {isa.lanes} lanes{byte_dot} "
        f"(available: {', '.join(isa.available)})\n"
        f"threads: {data['threads']}{'' if threads.openmp else ' (built without OpenMP)'}\n\n"
        + show_table(["plugin", "kind", "names"], rows),
    )


def inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a model, a delta, or a checkpoint: safetensors, a folder of shards, .npz or .pt")
    parser.add_argument("--verify", action="store_true", help="read the whole model and check its checksums")


def _checkpoint_report(state: StateDict) -> Report:
    data, rows, first_names = [], [], dict[object, str]()
    for name, tensor in state.entries.items():
        first = first_names.setdefault(tensor.identity, name)
        entry = {"name": name, "dtype": tensor.dtype, "shape": tensor.shape, "bytes": tensor.nbytes}
        data.append(entry if first == name else entry | {"tied_to": first})
        rows.append([name, tensor, show_bytes(tensor.nbytes) if first == name else f"tied to {first}"])
    table = show_table(["tensor", "contents", "size"], rows)
    return Report({"tensors": data}, f"A checkpoint, not an embedkit model.\n\n{table}")


def _delta_report(delta: Delta) -> Report:
    tables = [
        {"name": spec.name, "rows": spec.rows, "changed": len(rows), "format": spec.format, "bytes": values.nbytes}
        for spec, rows, values in delta.tables
    ]
    vocabularies = [
        {"features": features, "admitted": int(arrays["occupied"].sum()), "freed": int((~arrays["occupied"]).sum())}
        for features, _, arrays in delta.vocabularies
    ]
    version = str(Version.checked(delta.version))
    rows = [
        [t["name"], t["rows"], t["changed"], t["format"], show_bytes(its.values.nbytes)]
        for t, its in zip(tables, delta.tables, strict=True)
    ]
    parts = [
        f"A delta from version {printable(delta.since):.80} to {version}. Checksums are right.",
        show_table(["table", "rows", "changed", "format", "size"], rows),
    ]
    if vocabularies:
        counts = [
            [", ".join(its.features), v["admitted"], v["freed"]]
            for v, its in zip(vocabularies, delta.vocabularies, strict=True)
        ]
        parts.append(show_table(["vocabulary of", "rows with a new id", "rows freed"], counts))
    if delta.parameters:
        parts.append(show_table(["learned parameter", "values"], [[n, v.size] for n, v in delta.parameters.items()]))
    if states := [{"name": state.name, "places": state.places} for state in delta.states]:
        parts.append(show_table(["new state of", "at"], [[its.name, ", ".join(its.places)] for its in delta.states]))
    data = {"since": delta.since, "version": version, "tables": tables, "vocabularies": vocabularies, "states": states}
    return Report(data | {"parameters": list(delta.parameters)}, "\n\n".join(parts))


def _keys(key: str | list[str]) -> str:
    return key if isinstance(key, str) else ", ".join(map(str, key))


def inspect(arguments: Namespace) -> Report:
    """List a model's tables and features, a delta's changes, or a checkpoint's tensors."""
    with blaming(arguments.file):
        if kind_at(arguments.file) == DELTA:
            return _delta_report(read_delta(Container(arguments.file)))
        if not arguments.verify and not is_model(arguments.file):
            return _checkpoint_report(open_checkpoint(arguments.file))
        model = ModelFile(Container(arguments.file))
        if arguments.verify:
            model.container.file.verify()
    tables = [entry | {"bytes": model.specs[entry["name"]].nbytes} for entry in model.manifest["tables"]]
    entries = model.manifest["features"]
    layout = OutputLayout(
        {entry["name"]: model.specs[entry["table"]].dim * (entry["length"] or 1) for entry in entries}
    )
    processors = [entry | {"bytes": model.bytes_of(entry)} for entry in model.manifest["processors"]]
    features, users = [], defaultdict(list)
    for entry in entries:
        span = layout.columns[entry["name"]]
        features.append(
            entry | {"processors": [processors[i] for i in entry["processors"]], "columns": [span.start, span.stop]}
        )
        for index in entry["processors"]:
            users[index].append(entry["name"])
    vocabularies = [{"features": users[i], "bytes": processors[i]["bytes"]} for i in model.vocabularies]
    table_rows = [[t["name"], t["rows"], t["dim"], t["format"], show_bytes(t["bytes"])] for t in tables]
    feature_rows = [
        [f["name"], "{}:{}".format(*f["columns"]), f["table"], _keys(f["key"]),
         f["pooling"] or f"sequence of {f['length']}", "" if f["padding_id"] is None else f["padding_id"],
         ", ".join(p["name"] for p in f["processors"])]
        for f in features
    ]  # fmt: skip
    parts = [
        f"Format version {model.format_version}, model version {model.version}. "
        f"Checksums {'are right' if arguments.verify else 'were not checked'}.",
        show_table(["table", "rows", "dim", "format", "size"], table_rows),
        show_table(["feature", "columns", "table", "key", "pooling", "padding", "processors"], feature_rows),
    ]
    if vocabularies:
        rows = [[", ".join(v["features"]), show_bytes(v["bytes"])] for v in vocabularies]
        parts.append(show_table(["vocabulary of", "size"], rows))
    if model.metadata:
        parts.append(show_table(["metadata", "value"], [map(repr, item) for item in model.metadata.items()]))
    total = sum(entry["bytes"] for entry in [*tables, *processors])
    parts.append(f"Tables and processors take {show_bytes(total)}.")
    data = {
        "format_version": model.format_version,
        "version": str(model.version),
        "verified": arguments.verify,
        "tables": tables,
        "features": features,
    }
    return Report(data | {"vocabularies": vocabularies, "bytes": total, "metadata": model.metadata}, "\n\n".join(parts))
