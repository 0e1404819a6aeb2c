"""The comparison as an SVG: a panel for each workload, and a pair of bars for each library."""

from html import escape

from pages import WAYS
from roster import CLIENTS
from workloads import WORKLOADS

_COLUMNS, _PANEL, _LABEL, _BAR, _ROW = 2, 460, 165, 220, 27
_COLOURS = {"ours": ("#0b57d0", "#6aa3f5"), "peer": ("#5f6670", "#b4bac2")}
# One slow library would flatten all the other bars.
_LONGEST = 6


def svg(parts):
    durable, plain = parts["on_sqlite"], parts["streaming"] | parts["crowd"]
    panels = [(f"{WORKLOADS[n].title}, stored", _bars(each)) for n, each in durable.items()]
    panels += [(WORKLOADS[name].title, _bars(each)) for name, each in plain.items()]
    started = [(title, [(each, "", _colour(title))]) for title, each in parts["starts"].items()]
    panels.append(("Start-up", started))
    height = 44 + _ROW * max(len(rows) for _, rows in panels)
    size = _COLUMNS * _PANEL + 16, 36 + height * -(-len(panels) // _COLUMNS)
    legend = "CPU, ms. Dark bars are sync, light ones async; an arrow marks one cut short."
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" '.format(*size)
            + 'font-family="sans-serif" font-size="11" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="12" y="20" font-size="12">{legend}</text>',
            *(
                _panel(*panel, at % _COLUMNS * _PANEL, 36 + at // _COLUMNS * height)
                for at, panel in enumerate(panels)
            ),
            "</svg>\n",
        ]
    )


def _colour(command):
    return _COLOURS["ours" if command.startswith("turnkeep") else "peer"][0]


def _bars(figures):
    rows = {}
    for key, own in figures.items():
        if (client := CLIENTS[key]).role in _COLOURS:
            colour = _COLOURS[client.role][WAYS.index(client.way)]
            bar = own.cpu, "" if own.peak else "over ", colour
            rows.setdefault(client.title, []).append(bar)
    return sorted(rows.items(), key=lambda row: min(row[1]))


def _panel(title, rows, left, down):
    lengths = sorted(bar[0] for _, bars in rows for bar in bars)
    full = min(lengths[-1], _LONGEST * lengths[len(lengths) // 3])
    shapes = [f'<text x="12" y="14" font-size="13" font-weight="bold">{escape(title)}</text>']
    for row, (label, bars) in enumerate(rows):
        top = 26 + row * _ROW
        name = escape(label.replace('python -c "', "").strip('"'))
        shapes.append(f'<text x="{_LABEL}" y="{top + 15}" text-anchor="end">{name}</text>')
        for at, (seconds, prefix, colour) in enumerate(bars):
            x, y = _LABEL + 6, top + at * 11 + 6 * (len(bars) == 1)
            width = _BAR * min(seconds / full, 1)
            words = f"{'→ ' * (seconds > full)}{prefix}{seconds * 1000:,.0f}"
            shapes += [
                f'<rect x="{x}" y="{y}" width="{width:.1f}" height="10" fill="{colour}"/>',
                f'<text x="{x + width + 4:.1f}" y="{y + 9}" font-size="10">{words}</text>',
            ]
    return "\n".join([f'<g transform="translate({left},{down})">', *shapes, "</g>"])
