"""The tutorial, typed into a shell with only its ports changed, and the program in the README."""

import contextlib
import os
import re
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.processes import PATIENCE, child_environment

ROOT = Path(__file__).parents[2]
END = "the command has ended with"


class Shell:
    def __init__(self, folder):
        environment = child_environment() | {"no_proxy": "127.0.0.1"}
        environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + environment["PATH"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._bash = subprocess.Popen(["bash"], cwd=folder, env=environment, text=True, process_group=0, **pipes)

    def run(self, command):
        """Return its exit code and its output."""
        print(f'{command}\nprintf "\\n{END} $?\\n"', file=self._bash.stdin, flush=True)
        lines = []
        for line in self._bash.stdout:
            if line.startswith(END):
                return int(line.removeprefix(END)), "".join(lines)
            lines.append(line)
        raise AssertionError(f"the shell ended in {command}: {lines}")

    def close(self):
        with self._bash:
            os.killpg(self._bash.pid, signal.SIGKILL)


def with_free_ports(text, ports):
    chosen = {port: free_port() for port in ports}
    return re.sub(rf"\b({'|'.join(ports)})\b", lambda found: str(chosen[found[0]]), text)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def shows(output, expected):
    """The page leaves lines out, and has `...` for what varies. Columns may be of any width."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = [re.escape(" ".join(line.split())).replace(r"\.\.\.", ".+") for line in expected.splitlines() if line]
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


@pytest.mark.slow
def test_the_tutorial_recovers_its_backlog(tmp_path):
    text = with_free_ports((ROOT / "docs/tutorial.md").read_text(), ["8081", "8082", "9000", "9481", "9482"])
    (config,) = blocks(text, "yaml")
    (tmp_path / "pq.yaml").write_text(config)
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(text, "console")), re.MULTILINE)
    assert len(steps) > 20

    with contextlib.closing(Shell(tmp_path)) as shell:
        for command, expected in steps:
            # A reader repeats a command that only looks, until it shows what the page does.
            only_looks = expected and "--data-binary" not in command
            deadline = time.monotonic() + (PATIENCE if only_looks else 0)
            while (result := shell.run(command))[0] or not shows(result[1], expected):
                assert time.monotonic() < deadline, f"$ {command}\n{result[1]}"
                time.sleep(0.2)


def test_the_program_in_the_readme_gets_its_event_back(processes):
    (program,) = blocks((ROOT / "README.md").read_text(), "python")
    process = processes.python(program)
    assert process.wait() == 0, process.stderr
    assert re.fullmatch(r"orders-\S+ \{'order': 17\}\n", process.stdout)
