"""Whatever dies, fills up or is missing, each case is accounted for and the run is red."""

import shutil
import subprocess

import psutil
import pytest

from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.reports.merge import merge
from tests.plugin.project import (
    BROKEN,
    GOOD,
    OUTPUTS,
    QUICKEST,
    Project,
    finish,
    is_alive,
    wait_for,
)

STRAY = """
    import subprocess
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
    with open("strays.txt", "a") as file:
        print(stray.pid, file=file)
"""
KILLS_ITS_WORKER = (
    "os.kill(int(os.environ['WORKER_PID']), signal.SIGKILL); time.sleep(600)",
    "crash",
    "crashed while running",
)
# In the order in which they run: what build() does, the status, and a part of the message.
FAULTS = {
    "a_kills_its_worker": KILLS_ITS_WORKER,
    "a_kills_its_worker_too": KILLS_ITS_WORKER,
    "b_segfaults": ("import ctypes; ctypes.string_at(0)", "crash", "killed by SIGSEGV"),
    "c_is_killed": ("os.kill(os.getpid(), signal.SIGKILL)", "crash", "killed by SIGKILL"),
    "d_exits": ("raise SystemExit(0)", "crash", "exited with code 0 and no result"),
    "e_exits_hard": ("os._exit(0)", "crash", "exited with code 0 and no result"),
    "f_prints_gigabytes": ("for _ in range(2048): os.write(1, bytes(2**20))", "pass", ""),
    "g_leaves_a_stray": (STRAY, "pass", ""),
    "h_kills_the_fork_server": (
        """
        import psutil
        [server] = [p for p in psutil.Process().parent().children() if p.pid != os.getpid()]
        server.kill()
        """,
        "pass",
        "",
    ),
    "i_kills_the_supervisor_once": (
        f"{STRAY}\n    if attempt == 1: os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)",
        "pass",
        "",
    ),
    "j_hangs": (f"{STRAY}\n    time.sleep(600)", "timeout", "no result after"),
    "k_is_innocent": (GOOD, "pass", ""),
    "l_kills_the_last_worker": KILLS_ITS_WORKER,
}
EXCUSE = 'expect = "failure"\nstatus = "crash"\nreason = "a known bug"'
NO_WORKER_IS_REPLACED = """
    import os

    os.environ["WORKER_PID"] = str(os.getpid())

    def pytest_xdist_newgateway(gateway):
        if gateway.id not in ("gw0", "gw1", "gw2", "gw3"):
            gateway.remote_exec("import os; os.kill(os.getpid(), 9)")
            gateway.join()

    def pytest_collection_modifyitems(items):
        if os.environ["PYTEST_XDIST_WORKER"] == "gw3":
            items.pop()
"""


@pytest.fixture(scope="module")
def stricken(tmp_path_factory):
    models = {name: row[0] for name, row in FAULTS.items()}
    project = Project(tmp_path_factory.mktemp("faults"), **models, m_is_lost=GOOD)
    project.write("conftest.py", NO_WORKER_IS_REPLACED)
    (temp := project.path / "tmp").mkdir()
    # With one seat, a seat that was not given back would stop the run.
    options = ("-n3", "--e2e-cases-per-card=1", "--e2e-timeout=30", "--basetemp=pytest-temp")
    return project, project.run(*QUICKEST, *OUTPUTS, *options, env={"TMPDIR": str(temp)})


def test_each_fault_costs_at_most_its_own_case(stricken):
    project, result = stricken
    cases = project.cases()
    assert {model: case["status"] for model, case in cases.items()} == {
        model: row[1] for model, row in FAULTS.items()
    }
    for model, (_, _, message) in FAULTS.items():
        assert message in cases[model]["message"].partition("\n")[0]
    assert "supervisor was killed" in str(cases["i_kills_the_supervisor_once"]["attempts"])
    assert project.junit()[:-1] == [
        (model, "passed" if row[1] == "pass" else "failure") for model, row in FAULTS.items()
    ]
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_the_run_goes_on_until_no_worker_is_left(stricken):
    project, result = stricken
    result.stdout.fnmatch_lines_random(
        [
            "warning: going on without worker gw3: * disagree on selecting *",
            "warning: going on without worker gw?: none could be started in its place: *",
            "*! no worker is left !*",
        ]
    )
    assert project.junit()[-1] == ("m_is_lost", "error")


def test_the_faults_leave_no_process_and_no_file(stricken):
    project, _ = stricken
    strays = [int(pid) for pid in (project.path / "strays.txt").read_text().split()]
    assert len(strays) == 4
    assert not [pid for pid in strays if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]
    wait_for(lambda: not any((project.path / "tmp").iterdir()), seconds=60)
    assert not list(project.path.glob(".*.lock"))


def test_a_full_disk_and_no_network(tmp_path):
    namespaces = ["unshare", "--map-root-user", "--mount", "--net"]
    if not shutil.which("unshare") or subprocess.run([*namespaces, "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    fill = "if attempt == 1: os.system('cat /dev/zero > disk/filler')"
    project = Project(tmp_path, a=GOOD, b=fill)
    project.write("models/rules.toml", f'[[rule]]\nmodel = "b"\n{EXCUSE}')
    (tmp_path / "disk").mkdir()
    # The disk goes with the namespace, so what is on it is copied out.
    script = """
        mount -t tmpfs -o size=4m tmpfs disk && mkdir disk/tmp || exit 99
        TMPDIR=$PWD/disk/tmp "$@"; code=$?
        cp -a disk saved; exit $code
    """
    outputs = ("--e2e-json=disk/out.json", "--junitxml=disk/out.xml")
    result = project.run(*QUICKEST, *outputs, "-n1", under=[*namespaces, "sh", "-c", script, "sh"])
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*crash*the disk is full*", "cannot write disk/out.json: No sp*"])
    result.stderr.no_fnmatch_line("Traceback*")
    saved = read_run(tmp_path / "saved/out.json")
    assert (saved.results[0].case.model, len(saved.selected)) == ("a", 2)


def test_a_missing_compiler_is_one_message(tmp_path):
    project = Project(tmp_path, a=GOOD, b=GOOD)
    result = project.run("--e2e-suite=models", "--e2e-device=cpu", env={"CXX": "no-such-c++"})
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    [message] = filter(None, result.errlines)
    assert message.startswith("ERROR: Inductor needs a working C++ compiler, and 'no-such-c++'")
    assert not project.builds("a")


@pytest.mark.thorough
def test_two_runs_at_once_in_one_folder(tmp_path):
    waits = "while attempt == 2 and not Path('go').exists(): time.sleep(0.1)"
    project = Project(tmp_path, model=f"print('attempt', attempt)\n{waits}\n{BROKEN}")
    first = project.start(*QUICKEST, "--e2e-json=first.json", "--reruns=1", "-n0")
    try:
        wait_for(lambda: len(project.builds("model")) == 2 or first.poll() is not None)
        refused = project.run(*QUICKEST, "--e2e-json=./first.json")
        project.run(*QUICKEST, "--e2e-json=second.json", "-n0").assert_outcomes(failed=1)
    finally:
        project.write("go", "")
        finish(first).assert_outcomes(failed=1)

    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["ERROR: cannot write first.json: another run is writing it"])
    logs = [
        (tmp_path / attempt["artifacts"] / "log.txt").read_text().splitlines()[0]
        for name in ("first.json", "second.json")
        for attempt in project.cases(name)["model"]["attempts"]
    ]
    assert logs == ["attempt 1", "attempt 2", "attempt 3"]


def test_an_empty_shard_is_not_green_even_beside_passing_tests(tmp_path):
    project = Project(tmp_path, only=GOOD)
    project.write("test_own.py", "def test_own(): pass")
    result = project.run(*QUICKEST, *OUTPUTS, "--e2e-shard=2/2", "-n1", "test_own.py")
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stdout.fnmatch_lines(["Shard 2/2 is empty: the whole selection has 1 case."])
    alone = merge({"out.json": read_run(tmp_path / "out.json")})
    assert alone.lost == ["models_float32_inference::only"]


def test_a_conftest_that_leaves_with_0_does_not_make_the_run_green(pytester):
    Project(pytester.path, good=GOOD)
    pytester.makeconftest("import pytest\ndef pytest_configure(): pytest.exit('no card', 0)")
    result = pytester.runpytest(*QUICKEST)
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stderr.fnmatch_lines(["No case of the suite was run."])
