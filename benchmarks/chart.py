"""The README's chart, drawn from the tables of docs/performance.md."""

import re

import matplotlib
from matplotlib.figure import Figure

GROUPS = {
    "frames_beside_torchrec": "26 tables from an {}",
    "in_dram": "one table in DRAM, {}",
    "als_with_given_settings": "ALS on {}",
    "training": "training with {}",
    "top_k": "search, {}",
}
ROW = re.compile(r"^\| (.*?)(?: \([^|]*\))? \| (\w+) \|.*?\| ([\d.]+)× \(([\d.]+)-([\d.]+)\)", re.MULTILINE)


def draw(tables, path):
    bars = [
        (f"{label.format(name.replace('`', ''))} (against {peer})", *map(float, ratios))
        for suite, label in GROUPS.items()
        for name, peer, *ratios in ROW.findall(tables[suite])
    ]
    labels, medians, lows, highs = zip(*bars, strict=True)
    figure = Figure(figsize=(8.5, 0.25 * len(bars) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if median >= 1 else "#c0504d" for median in medians]
    axes.barh(labels, [median - 1 for median in medians], left=1, color=colours)
    axes.hlines(labels, lows, highs, color="#222222", linewidth=0.8)
    for row, (median, high) in enumerate(zip(medians, highs, strict=True)):
        axes.text(max(high, 1) * 1.04, row, f"{median:.3g}×", va="center", fontsize=8)
    axes.set(xscale="log", xlim=(0.5, max(highs) * 1.5), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("peer time / embedkit time, one thread; lines show the range", fontsize=9)
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100) if tick < max(highs) * 1.5]
    axes.set_xticks(ticks, map(str, ticks))
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "embedkit"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
