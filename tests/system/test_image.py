"""The image, run as a container runtime runs it: as PID 1 and its own user, on a read-only root."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.image import Image
from tests.support.processes import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600), pytest.mark.xdist_group("image")]

OUTSIDE_ADDRESS = "192.0.2.1"  # Not loopback, and only in the container's own network namespace.
ENTER = f"""
root=$1 volume=$2 user=$3 folder=$4; shift 4
ip link set lo up
ip address add {OUTSIDE_ADDRESS}/32 dev lo
mount --bind -o ro "$root" "$root"
mount -t proc proc "$root/proc"
mount -t tmpfs tmpfs "$root/tmp"
mount --rbind /dev "$root/dev"
[ -z "$volume" ] || mount --bind "$volume" "$root$folder"
exec chroot --userspec="$user" --groups= "$root" env --ignore-environment --chdir="$folder" "$@"
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Image(folder)
    shutil.rmtree(folder)


@pytest.fixture
def start(image, processes):
    def start(*arguments, entrypoint=None, volume="", env=()):
        config = image.config
        command = [*config["Env"], *env, *(entrypoint or config["Entrypoint"]), *(arguments or config["Cmd"])]
        places = image.root, volume, config["User"], config["WorkingDir"]
        unshare = "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"
        return processes.spawn(*unshare, "sh", "-ec", ENTER, "sh", *places, *command)

    return start


def first_process(container):
    return int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())


def test_the_demo_passes(start):
    demo = start("demo")
    assert (demo.wait(), demo.stderr) == (0, "")
    assert "PASS: 30,000 of 30,000" in demo.stdout


def test_it_is_not_root_cannot_write_and_has_sleep_the_extras_and_bytecode(image, start):
    extras = "confluent_kafka, cramjam, grpc, opentelemetry.proto, pamqp, s3fs"
    script = f"id -u; id -g; sleep 0 && python -c 'import {extras}' && echo found; touch /data/file"
    shell = start("-c", script, entrypoint=["sh"])
    assert (shell.wait(), shell.stdout.split()) == (1, ["65532", "65532", "found"])
    assert "Read-only file system" in shell.stderr
    sources = list((image.root / "opt/sharedpq/lib").rglob("*.py"))
    assert sources
    assert not [x for x in sources if not any(x.parent.glob(f"__pycache__/{x.stem}.*.pyc"))]


def test_sharedpq_adds_little_to_its_base(image):
    megabytes = sum(x.lstat().st_size for x in (image.root / "opt/sharedpq").rglob("*") if x.is_file()) / 2**20
    print(f"sharedpq adds {megabytes:.0f} MB")
    assert 0 < megabytes < 150


def test_with_no_arguments_it_takes_events_from_outside_and_stops_at_sigterm(image, start, processes, tmp_path):
    volume = tmp_path / "volume"
    processes.spawn("cp", "--archive", image.root / "data", volume).wait()  # As Docker fills a new volume.
    assert list(image.config["Volumes"]) == ["/data"]
    node = start(volume=volume, env=["SHAREDPQ_LOG_FORMAT=json"])
    node.wait_for("started")
    pid = first_process(node)
    assert f"NSpid:\t{pid}\t1\n" in Path(f"/proc/{pid}/status").read_text()
    post = f"import http.client as h; c = h.HTTPConnection('{OUTSIDE_ADDRESS}:8080'); c.request('POST', '/', 'hello')"
    sender = processes.spawn(
        "nsenter", "-t", pid, "--net", sys.executable, "-c", f"{post}; print(c.getresponse().status)"
    )
    assert (sender.wait(), sender.stdout) == (0, "200\n")
    wait_until(lambda: "hello" in node.stdout, "the event on standard output")
    os.kill(pid, signal.SIGTERM)
    assert node.wait(timeout=15) == 0
    assert any((volume / "sharedpq-data").iterdir())


def test_sigterm_stops_it_while_it_is_still_starting(start, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    os.mkfifo(pipe := volume / "config.yaml")
    node = start("run", "--config", "config.yaml", volume=volume)
    with pipe.open("w"):  # Returns once the node is reading its configuration.
        os.kill(first_process(node), signal.SIGTERM)
        assert node.wait(timeout=15) == 128 + signal.SIGTERM
