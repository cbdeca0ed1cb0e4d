"""The table that opens docs/performance.md and stands in the README, worked out from that page's other tables."""

import re

RATIO = "Ratio (range)"
# The work, its section, the peer, the suite, a pattern for the rows' text, and the column.
LINES = [
    ("Look up one sample in 26 int8 DLRM tables", "26-tables", "FBGEMM", "grouped", "int8, batch 1,", RATIO),
    ("Look up 2048 samples in them", "26-tables", "FBGEMM", "grouped", "int8, batch 2048,", RATIO),
    ("Look up 1 to 2048 from an Arrow table", "from-a-data-frame", "TorchRec", "frames_beside_torchrec", "", RATIO),
    ("Look up random rows of one table, in cache", "one-table", "PyTorch", "in_cache", "", RATIO),
    ("The same in DRAM", "one-table", "PyTorch", "in_dram", "", RATIO),
    ("Quantize a million random rows", "packing", "PyTorch", "packing", "prepack 1M", RATIO),
    ("Fit ALS on Gowalla", "ready-models", "implicit or irspack", "als_with_given_settings", "Gowalla", RATIO),
    ("Fit ALS with tags on MovieLens, tuning included", "ready-models", "LightFM", "als_with_tags", "Time", "Gain"),
    ("Serve recommendations on Gowalla", "serving", "FastAPI and implicit", "service", "embedkit serve", "Gain"),
    ("Train a step on the DLRM tables with SGD or Adagrad", "training", "FBGEMM", "training", "^(SGD|Adagrad)", RATIO),
    ("The same with rowwise Adagrad", "training", "FBGEMM", "training", "^Rowwise", RATIO),
    ("Search 1M Gaussian rows exactly, with an `Index`", "search", "faiss", "top_k", "query, 1M rows, k", RATIO),
    ("The same for 512 queries, without one", "search", "faiss", "top_k", "512 queries, 1M", RATIO),
    ("Start Python and answer once from the DLRM tables", "serving", "TorchRec", "start_up", "", RATIO),
]  # fmt: skip


def _rows_of(table):
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("| "))
    return [dict(zip(header, row, strict=True)) for row in rows]


def at_a_glance(tables, page=""):
    """A row for each line above. `tables` has each suite's Markdown, and `page` goes before the anchors of links."""
    for work, anchor, peer, suite, pattern, column in LINES:
        cells = [row[column] for row in _rows_of(tables[suite]) if re.search(pattern, " ".join(row.values()))]
        ratios = sorted(float(cell.partition("×")[0]) for cell in cells if cell)
        ends = dict.fromkeys(f"{ratio:.0f}" if ratio >= 10 else f"{ratio:#.2g}" for ratio in ratios[:1] + ratios[-1:])
        speed = f"{' to '.join(ends)}×" if ratios else "Not reached"
        yield {"Work": f"[{work}]({page}#{anchor})", "Against": peer, "embedkit's speed": speed}
