"""Draws what each policy admits from the same traffic, by asking the real limiters."""

import sys

import tidegate
from matplotlib import rcParams
from matplotlib.figure import Figure

RATE = "10/second"
ADMITTED, REFUSED = "#1f7a8c", "#d9a5a0"
POLICIES = {
    "FixedWindow": tidegate.FixedWindow(RATE),
    "SlidingWindow": tidegate.SlidingWindow(RATE),
    "SlidingLog": tidegate.SlidingLog(RATE),
    "TokenBucket": tidegate.TokenBucket(RATE),
    "LeakyBucket": tidegate.LeakyBucket(RATE),
    "WarmUp, 2 s": tidegate.WarmUp(RATE, period=2),
}
# Each phase's first call, last call and gap, in milliseconds.
PHASES = {
    "a burst across\na window's edge": (750, 1250, 20),
    "a trickle": (2300, 3500, 400),
    "sustained overload": (4600, 7900, 25),
}
CALLS = [ms / 1000 for first, last, gap in PHASES.values() for ms in range(first, last + 1, gap)]


def admitted(policy):
    clock = tidegate.ManualClock()
    limiter = tidegate.Limiter(policy, clock=clock)
    for time in CALLS:
        clock.advance(time - clock.now())
        if limiter.allow():
            yield time


def main(path):
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tidegate"})
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    peaks = []
    for row, policy in enumerate(POLICIES.values()):
        times = list(admitted(policy))
        refused = axes.vlines(sorted({*CALLS} - {*times}), row - 0.1, row + 0.1, REFUSED, lw=1)
        passed = axes.vlines(times, row - 0.3, row + 0.3, ADMITTED, lw=1.3)
        peaks.append(max(sum(0 <= round(b - a, 6) < 1 for b in times) for a in times))
    for name, (first, last, _) in PHASES.items():
        axes.text((first + last) / 2000, -0.5, name, ha="center", va="bottom", fontsize=9)
    axes.set(xlim=(0.4, 8.1), ylim=(len(POLICIES) - 0.5, -1.3), xlabel="seconds")
    axes.set_yticks(range(len(POLICIES)), POLICIES)
    axes.vlines(range(1, 9), -0.45, len(POLICIES), "#999999", lw=0.6, linestyles=":", zorder=0)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(POLICIES)), map(str, peaks))
    right.set_ylabel("most admitted in any second")
    axes.spines["top"].set_visible(False)
    figure.legend([passed, refused], ["admitted", "refused"], loc="outside lower right", ncols=2)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    main(sys.argv[1])
