"""`e2e-accuracy`: the commands that work on saved results, without torch."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import environments, escape
from pytest_e2e_accuracy.reports.annotations import workflow_commands
from pytest_e2e_accuracy.reports.compare import compare
from pytest_e2e_accuracy.reports.document import Section, as_markdown, as_text
from pytest_e2e_accuracy.reports.history import history
from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.reports.incumbent_csv import read_csvs, write_csvs
from pytest_e2e_accuracy.reports.json_file import read_run, write_run
from pytest_e2e_accuracy.reports.junit import write_junit
from pytest_e2e_accuracy.reports.merge import merge
from pytest_e2e_accuracy.reports.overview import full_report, opening
from pytest_e2e_accuracy.result import Outcome, Result, RunResults, Status
from pytest_e2e_accuracy.selection.baselines.update import update_baseline
from pytest_e2e_accuracy.selection.durations import write_durations

FINE, REGRESSION_OR_LOST, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except InputError as error:
        _complain(str(error))
        return BAD_INPUT
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush must not complain too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _merge(arguments: argparse.Namespace) -> int:
    """Join shards and categories into one results file. Exits 1 if anything is lost."""
    run = merge({str(path): read_run(path) for path in arguments.inputs})
    write_run(arguments.output, run)
    if arguments.csv:
        write_csvs(arguments.csv, run)
    _print(as_text([*opening(run), *environments.machine_sections(run)]))
    ran = any(result.status is not Status.SKIPPED for result in run.results)
    return REGRESSION_OR_LOST if run.lost or run.lost_shards or not ran else FINE


def _compare(arguments: argparse.Namespace) -> int:
    """Hold each run against the one before it. Exits 1 on a regression or a lost case."""
    paths = [arguments.old, *arguments.new]
    runs = [_read_json_or_csv(path) for path in paths]
    distinct = len({path.name for path in paths} - {""}) == len(paths)
    labels = [path.name if distinct else str(path) for path in paths]
    comparison = compare(
        list(zip(labels, runs, strict=True)),
        every_case=arguments.all,
        against_first=arguments.against_first,
    )
    _show(comparison.sections, arguments)
    _annotate(comparison.regressions, runs[1:], arguments)
    return REGRESSION_OR_LOST if comparison.regressions or comparison.lost else FINE


def _report(arguments: argparse.Namespace) -> int:
    """Make reports from a results file. With no option, print its summary."""
    files = (arguments.html, arguments.junit)
    _check_apart(arguments.results, *files)
    if arguments.strict_junit and not arguments.junit:
        raise InputError("--strict-junit goes with --junit PATH")
    run = read_run(arguments.results)
    if arguments.html:
        write_html(arguments.html, run)
    if arguments.junit:
        write_junit(
            arguments.junit,
            run,
            red=_is_red,
            merge_into_existing=False,
            properties=not arguments.strict_junit,
        )
    if arguments.csv:
        write_csvs(arguments.csv, run)
    if arguments.markdown or not any((*files, arguments.csv, arguments.github_annotations)):
        _show(full_report(run), arguments)
    _annotate(list(filter(_is_red, run.results)), [run], arguments)
    return FINE


def _history(arguments: argparse.Namespace) -> int:
    """From a folder of past results: rates, first bad runs, and flaky marks to add or drop."""
    _show(history(arguments.folder), arguments)
    return FINE


def _update_baseline(arguments: argparse.Namespace) -> int:
    """Record a run's statuses in a baseline, keeping its order and comments."""
    run = _finished_cases(arguments.results)
    lines = update_baseline(arguments.baseline, run.results)
    lines += [f"{case_id}: not recorded: it was lost" for case_id in run.lost]
    _print(map(escape.log_line, lines or ["The baseline already agrees with the results."]))
    return FINE


def _durations(arguments: argparse.Namespace) -> int:
    """Write each case's time, to balance shards and to start the longest cases first."""
    _check_apart(arguments.results, arguments.output)
    write_durations(arguments.output, _finished_cases(arguments.results).results)
    return FINE


def _read_json_or_csv(path: Path) -> RunResults:
    if path.is_dir() or path.suffix.casefold() == ".csv":
        return read_csvs(path, lambda notice: _complain(f"note: {notice}"))
    return read_run(path)


def _check_apart(results: Path, *outputs: Path | None) -> None:
    targets = [path.resolve() for path in outputs if path]
    if results.resolve() in targets:
        raise InputError(f"that would overwrite the results in {results}")
    if len(set(targets)) < len(targets):
        raise InputError("each report needs a file of its own")


def _finished_cases(path: Path) -> RunResults:
    run = read_run(path)
    if not run.results:
        raise InputError(f"{path} holds no finished case")
    return run


def _is_red(result: Result) -> bool:
    return result.outcome is Outcome.FAILED


def _show(sections: Sequence[Section], arguments: argparse.Namespace) -> None:
    _print(as_markdown(sections).splitlines() if arguments.markdown else as_text(sections))


def _annotate(
    red: Sequence[Result], runs: Sequence[RunResults], arguments: argparse.Namespace
) -> None:
    if arguments.github_annotations:
        # GitHub reads both streams, and the Markdown may be on its way to the step summary.
        for line in workflow_commands(red, runs):
            print(line, file=sys.stderr if arguments.markdown else sys.stdout)


def _print(lines: Iterable[str]) -> None:
    print("\n".join(lines))


def _complain(message: str) -> None:
    print(escape.log_line(f"e2e-accuracy: {message}"), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="e2e-accuracy",
        description="Work on the results that pytest --e2e-json saved.",
        epilog="Exit codes: 0 fine, 1 a regression or a lost case, 2 bad input.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    merging = command("merge", _merge)
    merging.add_argument("inputs", nargs="+", type=Path, metavar="IN.json")
    merging.add_argument("-o", "--output", required=True, type=Path, metavar="ALL.json")

    comparing = command("compare", _compare)
    comparing.add_argument("old", type=Path, metavar="OLD", help="JSON, result CSV, or CSV folder")
    comparing.add_argument("new", nargs="+", type=Path, metavar="NEW")
    comparing.add_argument("--all", action="store_true", help="list the status of every case")
    comparing.add_argument(
        "--against-first", action="store_true", help="hold every NEW run against OLD"
    )

    reporting = command("report", _report)
    looking_back = command("history", _history)
    looking_back.add_argument("folder", type=Path, metavar="DIR")
    updating = command("update-baseline", _update_baseline)
    updating.add_argument("baseline", type=Path, metavar="BASELINE", help="a CSV file or a folder")
    timing = command("durations", _durations)
    timing.add_argument("-o", "--output", required=True, type=Path, metavar="FILE")

    for subparser in (reporting, updating, timing):
        subparser.add_argument("results", type=Path, metavar="RESULTS.json")
    reporting.add_argument("--html", type=Path, metavar="PATH", help="write one offline page")
    reporting.add_argument("--junit", type=Path, metavar="PATH", help="write junit XML")
    reporting.add_argument(
        "--strict-junit",
        action="store_true",
        help="leave properties out of the junit file, as the junit-10 schema requires",
    )
    for subparser in (merging, reporting):
        subparser.add_argument(
            "--csv", type=Path, metavar="DIR", help="write the CSVs of PyTorch's benchmark scripts"
        )
    for subparser in (comparing, reporting, looking_back):
        subparser.add_argument("--markdown", action="store_true", help="print Markdown for GitHub")
    for subparser in (comparing, reporting):
        subparser.add_argument(
            "--github-annotations",
            action="store_true",
            help="print workflow commands for new failures (to stderr with --markdown)",
        )
    return parser
