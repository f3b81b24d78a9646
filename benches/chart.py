"""Draw oxteam's leads over its peers as a bar chart."""

from __future__ import annotations

from html import escape

LEFT, BARS, ROW, TOP = 230, 440, 26, 44


def draw(leads: list[tuple[str, str, float]]) -> str:
    """An SVG with a bar for each workload, peer and ratio."""
    unit, height = BARS / max(ratio for *_, ratio in leads), TOP + ROW * len(leads) + 24
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + BARS + 70} {height}"'
        ' font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="24" font-weight="bold">'
        "oxteam's rows per second, as a multiple of each peer's</text>",
    ]
    for row, (workload, peer, ratio) in enumerate(leads):
        y, width = TOP + ROW * row, unit * ratio
        color = "#b7410e" if peer == "PaddlePaddle" else "#8a94a0"
        if row == 0 or leads[row - 1][0] != workload:
            parts.append(f'<text x="10" y="{y + 14}" font-weight="bold">{escape(workload)}</text>')
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(peer)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="18" fill="{color}"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{y + 14}">{ratio:.1f}x</text>',
        ]
    level = f"{LEFT + unit:.0f}"
    parts += [
        f'<path d="M{level} {TOP - 6}V{height - 24}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 8}" text-anchor="middle">as fast</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
