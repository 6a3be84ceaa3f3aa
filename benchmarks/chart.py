"""Draws the chart of docs/performance.md from the rows that gpu.py writes.

python benchmarks/chart.py ROWS.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

rows = [row for row in json.loads(Path(sys.argv[1]).read_text()) if row["lead"]]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "refimpl", "font.size": 9})
figure, axes = plt.subplots(figsize=(8, 0.28 * len(rows) + 0.8), layout="constrained")
bars = axes.barh(
    ["{work}, {dtype}".format(**row) for row in rows], [row["lead"] for row in rows], color="#3b6ea5", left=0
)
axes.bar_label(bars, fmt="%.1fx", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.axvline(2, color="black", linewidth=0.8, linestyle=":")
axes.set(
    xscale="log",
    xlim=(0.8, 1.6 * max(row["lead"] for row in rows)),
    xlabel="Speed, relative to the fastest PyTorch set-up",
)
axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
axes.minorticks_off()
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], metadata={"Date": None})
