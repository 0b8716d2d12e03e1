"""An SVG bar chart of each engine's speed, relative to the faster peer."""

from html import escape

from .comparison import Comparison
from .engines import OURS, REFERENCE, TITLES

COLOURS = {OURS: "#d9541e", REFERENCE: "#5b7fa6", "openvino": "#a3b4c6"}
WIDTH, LABEL_WIDTH, PLOT_WIDTH = 860, 290, 510
TOP, BAR, GAP = 62, 13, 12


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(x: float, y: float, width: float, engine: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{COLOURS[engine]}"/>'


def speeds(comparison: Comparison) -> dict[str, float]:
    peer = comparison.best_peer("median_ms")
    return {
        engine: peer / measured.median_ms
        for engine, measured in comparison.measurements.items()
        if peer and (engine != OURS or comparison.is_accurate(OURS))
    }


def svg(comparisons: list[Comparison]) -> str:
    """Draws the results at the highest thread count."""
    threads = max(each.threads for each in comparisons)
    groups = [(each.case.title, speeds(each)) for each in comparisons if each.threads == threads]
    scale = PLOT_WIDTH / max((speed for _, group in groups for speed in group.values()), default=1)

    shapes = [text(LABEL_WIDTH, 20, f"Speed relative to the faster peer (threads: {threads}). Longer is better.")]
    for index, engine in enumerate(COLOURS):
        left = LABEL_WIDTH + 130 * index
        shapes += [bar(left, 32, BAR, engine), text(left + BAR + 5, 42, TITLES[engine])]
    y = TOP
    for title, group in groups:
        shapes.append(text(LABEL_WIDTH - 8, y + BAR * len(group) / 2 + 3, title, "end"))
        for engine, speed in group.items():
            width = speed * scale
            shapes += [bar(LABEL_WIDTH, y, width, engine), text(LABEL_WIDTH + width + 4, y + BAR - 3, f"{speed:.2f}")]
            y += BAR
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" style="font: 12px sans-serif">',
            f'<rect width="{WIDTH}" height="{y}" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
