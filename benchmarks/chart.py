"""One picture of the results: a panel of bars for each workload."""

import re

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.race import median

_COLOURS = {"ours": "#0b63ce", "peer": "#8a94a0", "gathering peer": "#8a94a0"}
_TITLES = {
    "remote": "remote (first epoch)",
    "text": "text, tokenizers 1.x (tokens)",
    "text-0.23": "text, tokenizers 0.23 (tokens)",
}
_LEFT_TO_THE_TABLES = r"\.|stream"
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "aioloader"}


def draw(results, path):
    with rc_context(_STYLE):
        columns = min(len(results), 2)
        rows = -(-len(results) // columns)
        figure = Figure(figsize=(4.6 * columns, 1.5 * rows + 0.3), layout="constrained")
        for place, (name, result) in enumerate(results.items(), 1):
            _panel(figure.add_subplot(rows, columns, place), name, result["contenders"])
        figure.suptitle(
            "Thousands of samples a second in the second epoch (longer is better)", fontsize=10
        )
        figure.savefig(path, dpi=110, metadata={"Date": None})


def _label(name):
    name = name.replace("-gather", "-own-gather").replace("-labels", " (labels)")
    return name.replace("-", ", ", 1).replace("-", " ")


def _panel(axes, name, contenders):
    bars = sorted(
        (median(one) / 1e3, _label(who), _COLOURS[one["kind"]])
        for who, one in contenders.items()
        if median(one) and not re.search(_LEFT_TO_THE_TABLES, who)
    )
    rates, names, colours = ([bar[field] for bar in bars] for field in range(3))
    labels = [f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}" for rate in rates]
    axes.bar_label(axes.barh(names, rates, color=colours, height=0.72), labels, padding=3)
    axes.set_title(_TITLES.get(name, name), loc="left", fontweight="bold", fontsize=10)
    axes.margins(x=0.16)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
