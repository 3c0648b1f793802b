"""What a run says of its own speed: its progress, and what kept its cores idle."""

from __future__ import annotations

from collections.abc import Mapping

_MOST_OF_A_RUN = 0.8
_NOTABLE_SHARE = 0.03
_ADVICE = {
    "card memory": "--e2e-size=shallow would help, or one more card",
    "host memory": "--e2e-size=shallow would help, or more memory",
    "a seat on a card": "a higher --e2e-cases-per-card would help",
    "a case that runs alone": "its notes say why; a rule in --e2e-rules can skip it",
}


def progress(
    done: int,
    running: int,
    total: int,
    seconds_left: float | None,
    waiting: Mapping[str, int] | None = None,
) -> str:
    """`running` includes the cases in `waiting`, which are counted by what they wait for."""
    waiting = waiting or {}
    parts = [f"{done} of {total} done", f"{max(0, running - sum(waiting.values()))} running"]
    parts += [f"{count} waiting for {what}" for what, count in waiting.items()]
    if seconds_left is not None and done < total:
        parts.append(f"about {duration(seconds_left)} left")
    return ", ".join(parts)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{f'{hours} h ' if hours else ''}{minutes} min"


def core_use(
    *,
    cores: int,
    workers: int,
    start_up: float,
    seconds: float,
    busy: float,
    idle: Mapping[str, float],
    unasked: float,
    has_card: bool,
    card_is_capped: bool = False,
    longest: tuple[str, float] = ("", 0.0),
) -> str:
    """`busy`, `idle` and `unasked` are in core-seconds, of the `seconds` after start-up.

    `longest` is a case's id and its seconds.
    """
    whole = cores * seconds
    advice = dict(_ADVICE)
    if card_is_capped:
        advice["card memory"] = "a higher --e2e-card-memory would help, or --e2e-size=shallow"
    losses = {f"waiting for {what}: {advice[what]}": lost for what, lost in idle.items()}
    without_worker = min(unasked, max(0, cores - workers) * seconds)
    losses[f"without a worker: more cases, or -n {cores}, would help"] = without_worker
    sets_the_pace = longest[1] > seconds * _MOST_OF_A_RUN
    tail = f", as {longest[0]} alone takes {duration(longest[1])}" * sets_the_pace
    losses[f"with no case left for them{tail}: more cases in one run would help"] = (
        unasked - without_worker
    )
    device = "the card's kernels" if has_card else "other programs or the disk"
    remedy = "--e2e-size=shallow" if has_card else "a quiet machine"
    losses[f"while cases waited for {device}: {remedy} would help"] = (
        whole - busy - sum(losses.values())
    )
    share = min(busy / whole, 1.0)
    line = f"Cores: {share:.0%} of {cores} busy after {duration(start_up)} of start-up"
    cause, lost = max(losses.items(), key=lambda loss: loss[1])
    # A case that has cores to spare uses them, so less may be lost than was free.
    lost_share = min(lost / whole, 1 - share)
    if lost_share < _NOTABLE_SHARE:
        return f"{line}; only more cores would help, as with --e2e-shard."
    return f"{line}; {lost_share:.0%} idle {cause}."
