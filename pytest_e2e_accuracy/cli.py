"""`e2e-accuracy`: the commands. None of them imports torch."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from io import StringIO, TextIOWrapper
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import NEEDS_WSL, InputError
from pytest_e2e_accuracy.reports import environments, escape
from pytest_e2e_accuracy.reports.against_baseline import Recorded
from pytest_e2e_accuracy.reports.annotations import workflow_commands
from pytest_e2e_accuracy.reports.compare import compare
from pytest_e2e_accuracy.reports.coverage import compared_any
from pytest_e2e_accuracy.reports.csv_folder import write_csvs
from pytest_e2e_accuracy.reports.document import Section, as_markdown, as_text
from pytest_e2e_accuracy.reports.history import history
from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.reports.incumbent_csv import holds_results, read_csvs
from pytest_e2e_accuracy.reports.json_file import read_run, write_run
from pytest_e2e_accuracy.reports.junit import write_junit
from pytest_e2e_accuracy.reports.merge import merge
from pytest_e2e_accuracy.reports.overview import full_report, opening
from pytest_e2e_accuracy.result import Outcome, Result, RunResults
from pytest_e2e_accuracy.selection.baselines.update import update_baseline
from pytest_e2e_accuracy.selection.durations import write_durations

FINE, REGRESSION_OR_LOST, BAD_INPUT = 0, 1, 2
LACKING = 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(argv)
        status: int = arguments.run(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has left.
        return 128 + signal.SIGPIPE
    except (InputError, OSError) as error:
        with suppress(InputError, OSError):  # Then only the exit code can tell.
            _complain(_cause(error))
        return BAD_INPUT
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # argparse passes over a failure to print its help.
    help_text = StringIO()
    try:
        with redirect_stdout(help_text):
            return _parser().parse_args(argv)
    finally:
        _print(help_text.getvalue().splitlines())


def _doctor(arguments: argparse.Namespace) -> int:
    """Say whether this machine can run a night, and what to install. Exits 1 if it cannot."""
    if sys.platform == "win32":
        _print([f"LACK  {NEEDS_WSL}"])
        return LACKING
    # Not above: the other commands need neither Unix nor psutil.
    from pytest_e2e_accuracy.doctor import examine

    settings = {name: getattr(arguments, name) for name in ("device", "backend")}
    lacks = 0
    for topic, is_fine, text in examine(Case("", "", imports=tuple(arguments.imports), **settings)):
        first, *rest = escape.lines(text)
        _print(
            [f"{'ok' if is_fine else 'LACK':6}{topic:14}{first}", *(f"{'':20}{x}" for x in rest)]
        )
        lacks += not is_fine
    _print([f"This machine {'cannot' if lacks else 'can'} run a night."])
    return LACKING if lacks else FINE


def _merge(arguments: argparse.Namespace) -> int:
    """Join shards and categories into one results file. Exits 1 if anything is lost."""
    run = merge({str(path): read_run(path) for path in arguments.inputs})
    write_run(arguments.output, run)
    if arguments.csv:
        write_csvs(arguments.csv, run)
    _print(as_text([*opening(run), *environments.machine_sections(run)]))
    says_nothing = not (compared_any(run) or any(map(_is_red, run.results)))
    return REGRESSION_OR_LOST if run.lost or run.lost_shards or says_nothing else FINE


def _compare(arguments: argparse.Namespace) -> int:
    """Hold each run against the one before it. Exits 1 on a regression, a loss or no check."""
    paths = [arguments.old, *arguments.new]
    runs = [_read_json_or_csv(path) for path in arguments.new]
    is_baseline = _is_csv(arguments.old) and not holds_results(arguments.old)
    if is_baseline:
        runs = Recorded(arguments.old, _note).before(runs, arguments.against_first)
    else:
        runs.insert(0, _read_json_or_csv(arguments.old))
    distinct = len({path.name for path in paths} - {""}) == len(paths)
    labels = [path.name if distinct else str(path) for path in paths]
    comparison = compare(
        list(zip(labels, runs, strict=True)),
        every_case=arguments.all,
        against_first=arguments.against_first,
        first_is_baseline=is_baseline,
    )
    _show(comparison.sections, arguments)
    _annotate(comparison.regressions, runs[1:], arguments)
    return REGRESSION_OR_LOST if comparison.regressions or comparison.incomplete else FINE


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


def _is_csv(path: Path) -> bool:
    return path.is_dir() or path.suffix.casefold() == ".csv"


def _read_json_or_csv(path: Path) -> RunResults:
    return read_csvs(path, _note) if _is_csv(path) else read_run(path)


def _check_apart(results: Path, *outputs: Path | None) -> None:
    targets = [os.path.realpath(path) for path in outputs if path]
    if os.path.realpath(results) in targets:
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
        _print(workflow_commands(red, runs), "stderr" if arguments.markdown else "stdout")


def _print(lines: Iterable[str], stream_name: str = "stdout") -> None:
    stream = getattr(sys, stream_name)
    if not (text := "".join(f"{line}\n" for line in lines)):
        return
    if stream is None:
        raise InputError(f"cannot write to {stream_name}: it is closed")
    if isinstance(stream, TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        # Python's last flush must not complain too.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise InputError(f"cannot write to {stream_name}: {error.strerror}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    return str(error)


def _complain(message: str) -> None:
    _print([escape.log_line(f"e2e-accuracy: {message}")], "stderr")


def _note(notice: str) -> None:
    _complain(f"note: {notice}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="e2e-accuracy",
        description="Examine this machine, or work on the results that pytest --e2e-json saved.",
        epilog="Exit codes: 0 fine, 1 a regression, a lost case, nothing checked or a lack, "
        "2 bad input or a failed write.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    examining = command("doctor", _doctor)
    examining.add_argument("--device", default="auto", type=str.lower, help="as --e2e-device")
    examining.add_argument("--backend", default="inductor", help="as --e2e-backend")
    examining.add_argument(
        "--import", dest="imports", action="append", default=[], help="as --e2e-import"
    )

    merging = command("merge", _merge)
    merging.add_argument("inputs", nargs="+", type=Path, metavar="IN.json")
    merging.add_argument("-o", "--output", required=True, type=Path, metavar="ALL.json")

    comparing = command("compare", _compare)
    comparing.add_argument(
        "old", type=Path, metavar="OLD", help="JSON, a result CSV, a baseline, or a folder of CSVs"
    )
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
