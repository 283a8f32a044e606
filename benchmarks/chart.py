"""Draws the 1 MiB hops, each beside its peer."""

OURS, PEER = "#0b7285", "#adb5bd"
FLOORS = "100 bytes", "floor", "pooled", "ipcmem queue"  # drawn only for a path with no other peer


def draw(rows, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    by_path = {}
    for row in rows:
        if "1 MiB," in row.path and row.path.endswith("hop") and (row.path not in by_path or row.peer not in FLOORS):
            by_path[row.path] = row
    hops = list(by_path.values())
    figure = Figure(figsize=(8, 0.9 + 0.7 * len(hops)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(hops):
        for shift, name, value, colour in ((-0.19, "ipcmem", row.ours, OURS), (0.19, row.peer, row.theirs, PEER)):
            bar = axes.barh(place + shift, value, 0.36, color=colour)
            axes.bar_label(bar, [f"{name}: {value:,.{int(value < 100)}f} µs"], padding=4, fontsize=9)
    axes.set_yticks(range(len(hops)), [row.path.removesuffix(", hop").replace(", ", "\n") for row in hops])
    axes.set(xscale="log", xlim=(1, 40 * max(row.theirs for row in hops)), xlabel="median hop in µs (log scale)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ipcmem"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
