"""Draws the result of the sweep."""

from pathlib import Path
from typing import Any

PANELS = {"latency_us": ("Latency (µs)", "log"), "busbw_gb_s": ("Bus bandwidth (GB/s)", "linear")}


def _size_label(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB')[power]}"


def draw(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(10, 3.8), layout="constrained"), result["rows"]
    figure.suptitle(
        f"All-reduce of float32, {result['ranks']} ranks; ncclink on {result['engine']}",
        wrap=True,
    )
    ticks = sorted({row["bytes"] for row in rows})[::-2]
    for axes, (key, (label, scale)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for library, marker in zip(dict.fromkeys(r["library"] for r in rows), "os^D", strict=False):
            own = [row for row in rows if row["library"] == library]
            axes.plot(
                [r["bytes"] for r in own], [r[key] for r in own], marker=marker, label=library
            )
        axes.set(xscale="log", yscale=scale, xlabel="Message size", ylabel=label)
        axes.set_xticks(ticks, map(_size_label, ticks), fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100, metadata={"Software": None} if path.suffix == ".png" else None)
