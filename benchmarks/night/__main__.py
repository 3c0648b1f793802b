"""Records a night once, and replays it against fake cards.

python -m benchmarks.night record RESULTS.json...   updates the recording, peaks and durations
python -m benchmarks.night replay
python -m benchmarks.night before                   the design that this one replaced
"""

from __future__ import annotations

import argparse
import math
import statistics
from pathlib import Path

from benchmarks.night import before, recording, shipping
from benchmarks.night.replay import Outcome, Replay, Setting

_CORES_AND_HOST_GIB = {1: (16, 120), 2: (32, 240), 8: (64, 480)}


def record(files: list[Path]) -> None:
    records = recording.of_results(files, recording.read())
    recording.write(records)
    shipping.write_peaks(records)
    shipping.write_times(records)


def replay(night: recording.Night, seeds: int) -> None:
    print("| card | cards | cores | seconds | cores busy | smaller | repeated stages |")
    print("|---|---|---|---|---|---|---|")
    for gib in (16, 40, 80):
        for cards, (cores, host) in _CORES_AND_HOST_GIB.items():
            settings = (Setting(gib, cards, cores, host, noise=0.1, seed=n) for n in range(seeds))
            outcomes = sorted((Replay(night, s).run() for s in settings), key=lambda o: o.seconds)
            assert all(len(outcome.sizes) == len(night) for outcome in outcomes), "cases were lost"
            middle = statistics.median_low(range(seeds))
            print(f"| {gib} GB | {cards} | {cores} | {_cells(outcomes[middle])} |")


def _cells(outcome: Outcome) -> str:
    smaller = sum(size != "full" for size in outcome.sizes.values())
    repeated = outcome.events["stages repeated"]
    return f"{outcome.seconds:.0f} | {outcome.busy:.0%} | {smaller} | {repeated}"


def collapse(night: recording.Night) -> None:
    for ran_out in (before.RAN_OUT, ()):
        for until in (485, math.inf):  # The real run was stopped at 520 s, 35 of them start-up.
            outcome = before.replay(night, Setting(), until, ran_out)
            done = f"{len(outcome.sizes)} of {len(night)} cases in {outcome.seconds:.0f} s"
            print(f"With {len(ran_out)} cases run again alone: {done}, {outcome.busy:.0%} busy")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=("record", "replay", "before"))
    parser.add_argument("results", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, default=5, help="the median one is shown")
    parser.add_argument("--recording", type=Path, default=recording.RECORDING)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    if options.command == "record":
        record(options.results)
    elif not (night := recording.in_dtype(recording.read(options.recording), options.dtype)):
        parser.error(f"the recording has no case in {options.dtype}")
    elif options.command == "replay":
        replay(night, options.seeds)
    else:
        collapse(night)


if __name__ == "__main__":
    main()
