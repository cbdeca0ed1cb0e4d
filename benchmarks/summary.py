"""The table that opens docs/performance.md and stands in the README, worked out from that page's other tables."""

import re

RATIO = "Ratio (range)"
# The work, its section, the peer, the suite, a pattern for the rows' text, and the column.
LINES = [
    ("Look up one sample in 26 int8 tables", "26-tables", "FBGEMM", "grouped", "int8, batch 1,", RATIO),
    ("Look up 2048 samples in them", "26-tables", "FBGEMM", "grouped", "int8, batch 2048,", RATIO),
    ("Look up in one table of width 64, in cache", "one-table", "PyTorch", "in_cache", "", RATIO),
    ("Look up in one table of width 64, in DRAM", "one-table", "PyTorch", "in_dram", "", RATIO),
    ("Quantize a million rows", "packing", "PyTorch", "packing", "prepack 1M", RATIO),
    ("Train a step with SGD or Adagrad", "training", "FBGEMM", "training", "^(SGD|Adagrad)", RATIO),
    ("Train a step with rowwise Adagrad", "training", "FBGEMM", "training", "^Rowwise", RATIO),
    ("Train a step on two ranks", "several-ranks", "TorchRec", "several_ranks", "", RATIO),
    (
        "Train to LightFM's best NDCG", "a-hybrid-model", "LightFM", "hybrid_model", "LightFM WARP embedkit",
        "Peer / this, training",
    ),
    (
        "Train to implicit's best NDCG", "a-hybrid-model", "implicit", "hybrid_model", "no tags embedkit",
        "Peer / this, training",
    ),
    ("Search 1M rows exactly, one query with an `Index`", "search", "faiss", "top_k", "one query, 1M rows, k", RATIO),
    ("Search 1M rows exactly, 512 queries", "search", "faiss", "top_k", "512 queries, 1M", RATIO),
    ("Send a server 1% of the rows", "live-models", "A full export", "deltas", "^1% of", RATIO),
    ("Start Python and answer once", "serving", "TorchRec", "start_up", "", RATIO),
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
