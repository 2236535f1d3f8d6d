"""A command that starts in a copy of its parent behaves as one that starts afresh."""

import os
import subprocess
import sys

import psutil
import pytest

from decklog.testing import wait

COMMAND = """
import os, sys, time
marks = []

def main():
    own_session = os.getsid(0) == os.getpid()
    print(marks, sys.argv[1:], os.environ["WORD"], os.environ.get("OLD"), os.getcwd(), own_session)
    if sys.argv[1] == "raise":
        raise ValueError("no")
    if sys.argv[1] == "stay":
        print(os.getpid(), flush=True)
        time.sleep(600)
    sys.exit(int(sys.argv[1]))

if __name__ == "__main__":
    main()
"""
PARENT = """
import os, signal, sys, threading, command, psutil
from decklog.process.spare import Spare

def run(process):
    process.start()
    process.wait_exited(timeout_seconds=600)
    print(process.returncode, flush=True)

env = os.environ | {"WORD": "given"}
os.environ["OLD"] = "left out"
command.marks.append("copied")
spare = Spare("command", command.main)
"""


@pytest.fixture
def start(tmp_path):
    def start(program):
        (tmp_path / "command.py").write_text(COMMAND)
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "PYTHONUNBUFFERED": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", PARENT + program], env=env, cwd="/", **pipes)

    return start


@pytest.mark.parametrize(("word", "status"), [("2", "2"), ("raise", "1")])
def test_first_start_is_a_copy_and_the_next_is_afresh(start, tmp_path, word, status):
    output, errors = start(f"""
print("once")
with spare:
    command.marks.append("too late")
    os.chdir({str(tmp_path)!r})
    process = spare.process([{word!r}], env)
    run(process)
    run(process)
""").communicate()
    rest = f"[{word!r}] given None {tmp_path} True"
    assert output.splitlines() == ["once", f"['copied'] {rest}", status, f"[] {rest}", status]
    assert errors.count("ValueError: no") == (2 if word == "raise" else 0)


def test_no_copy_is_made_of_a_process_with_threads(start):
    output, _ = start("""
threading.Thread(target=threading.Event().wait, daemon=True).start()
with spare:
    run(spare.process(["0"], env))
""").communicate()
    assert output.splitlines() == ["[] ['0'] given None / True", "0"]


def test_copy_that_is_unused_or_killed_leaves_nothing_behind(start):
    assert start("""
with spare:
    print(len(psutil.Process().children()))
with spare:
    psutil.Process().children()[0].kill()
    run(spare.process(["0"], env))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with spare:
    pass
print(len(psutil.Process().children()))
""").communicate() == ("1\n-9\n0\n", "")


def test_copy_shows_its_own_command_line_and_dies_with_its_parent(start):
    with start("with spare: run(spare.process(['stay'], env))") as parent:
        try:
            parent.stdout.readline()
            copy = psutil.Process(int(parent.stdout.readline()))
            assert " ".join(copy.cmdline()).split() == ["command", "stay"]
        finally:
            parent.kill()
        wait(lambda: not copy.is_running() or copy.status() == psutil.STATUS_ZOMBIE)
