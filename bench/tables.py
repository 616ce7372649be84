"""Turns the runs of `python -m bench` into Markdown tables and a chart."""

from operator import itemgetter
from statistics import median

NAMES = {
    "foldline": "Foldline",
    "responses": "Foldline, Responses API",
    "anthropic": "Foldline, Anthropic API",
    "trio": "Foldline, trio",
    "postgres": "Foldline, PostgreSQL",
    "other": "Foldline, the other installation",
    "floor": "No framework",
    "strands": "Strands",
    "openai_agents": "OpenAI Agents",
    "pydantic_ai": "pydantic-ai",
    "langgraph": "LangGraph",
}


def name_of(target):
    driver, _, variant = target.partition(":")
    return NAMES.get(variant) or NAMES[driver]


def is_peer(name):
    return not name.startswith(("Foldline", "No framework"))


def markdown(header, rows):
    def cell(value):
        return value if isinstance(value, str) else f"{value:,.{0 if value >= 100 or isinstance(value, int) else 1}f}"

    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def compared(header, rows, more_is_better=False, times=None):
    """The rows, and below them how Foldline stands against the others in the first `times` columns, by default all."""
    ours, peers = rows.get("Foldline", [])[:times], [row for name, row in rows.items() if is_peer(name)]
    lines, sign = [[name, *row] for name, row in rows.items()], -1 if more_is_better else 1
    if ours and peers:
        best = map(max if more_is_better else min, zip(*peers, strict=True))
        lines.append(["Best peer's time / Foldline's", *(f"{(b / a) ** sign:.1f}x" for a, b in zip(ours, best))])  # noqa: B905
    for name, whose in (NAMES["floor"], "the floor's"), (NAMES["other"], "the other installation's"):
        if ours and (theirs := rows.get(name)):
            lines.append([f"Foldline's time / {whose}", *(f"{(a / b) ** sign:.2f}x" for a, b in zip(ours, theirs))])  # noqa: B905
    return markdown(header, [line + [""] * (len(header) - len(line)) for line in lines])


def medians(latency, field):
    """For each target, the median of all its turns at each size."""
    return {
        name_of(target): {
            size: median(sample[field] for run in runs for sample in run["sizes"][size]["samples"])
            for size in runs[0]["sizes"]
        }
        for target, runs in latency.items()
    }


def across_runs(by_target, *figures):
    return {name_of(t): [median(map(figure, runs)) for figure in figures] for t, runs in by_target.items()}


def tables(results):
    for title, field in ("A turn", "wall_ms"), ("First text", "first_text_ms"):
        if rows := medians(results.get("latency", {}), field):
            sizes = [f"{int(size):,} messages" for size in next(iter(rows.values()))]
            yield compared([f"{title}, p50 ms", *sizes], {name: list(row.values()) for name, row in rows.items()})
    if rates := across_runs(results.get("throughput", {}), lambda run: run["turns_per_s"]):
        yield compared(["100 sessions at once", "Turns a second"], rates, more_is_better=True)
    if rates and (crowd := across_runs(results.get("crowd", {}), lambda run: run["turns_per_s"])):
        rows = [[name, rate, f"{rate / rates[name][0]:.0%}"] for name, [rate] in crowd.items()]
        yield markdown(["1,000 sessions at once", "Turns a second", "Of the rate at 100"], rows)
    figures = (lambda run: median(sample["wall_ms"] for sample in run["samples"])), itemgetter("peak_mb")
    for scenario, sessions in ("fleet", 150), ("cold", 900):
        if rows := across_runs(results.get(scenario, {}), *figures):
            yield compared([f"{sessions} sessions of 1,000 messages", "A turn, p50 ms", "Peak MB"], rows, times=1)
    figures = itemgetter("cpu_ms_per_step"), (lambda run: run["mock"]["summary_calls"]), itemgetter("peak_mb")
    if rows := across_runs(results.get("transcripts", {}), *figures):
        yield compared(["50 real sessions at once", "CPU ms a step", "Summaries", "Peak MB"], rows, times=1)
    figures = (lambda run: run["imports"]["wall_ms"]), (lambda run: run["first_turn"]["wall_ms"])
    if rows := across_runs(results.get("startup", {}), *figures):
        rows = {name: [imports, imports + first] for name, (imports, first) in rows.items()}
        yield compared(["A new process, ms", "Import", "Import and first turn"], rows)
    for target, [run] in results.get("stall", {}).items():
        walls = [turn["wall_ms"] for turn in run["turns"][1:]]
        row = [name_of(target), str(run["mock"]["summary_calls"]), median(walls), max(walls)]
        yield markdown(["With a 2 s summarizer", "Summaries", "Median turn, ms", "Worst turn, ms"], [row])


def chart(latency, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    with pyplot.rc_context({"svg.fonttype": "none", "font.family": "sans-serif"}):
        figure, axes = pyplot.subplots(figsize=(7.5, 4), layout="constrained")
        for name, row in medians(latency, "wall_ms").items():
            if "," not in name:
                style = {
                    "Foldline": {"color": "black", "linewidth": 2.5},
                    "No framework": {"color": "grey", "ls": "--"},
                }
                axes.loglog([*map(int, row)], [*row.values()], marker="o", ms=4, label=name, **style.get(name, {}))
        axes.set(xlabel="Messages in context", ylabel="Median turn, ms")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path, metadata={"Date": None})
