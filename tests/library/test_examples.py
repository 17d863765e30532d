"""The programs in examples/, under their real servers, and killed."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sharedpq
from tests.support.processes import Node, request, wait_until

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
MANUAL = EXAMPLES.parent / "docs/library.md"


def address_of(server):
    return wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.stderr), "the server to listen")[0]


def post(url, value):
    return request("POST", url, json.dumps(value).encode(), {"Content-Type": "application/json"}).status


def dead_letters(path, queue):
    with sharedpq.open(path, node="reader") as node:
        return [(letter.json(), letter.reason) for letter in node.queue(queue).dead_letters()]


def test_the_fastapi_outbox_survives_an_outage_a_kill_and_a_bad_order(processes, receiver, path):
    def start():
        arguments = "-m", "uvicorn", "--app-dir", EXAMPLES / "fastapi-outbox", "--port", 0, "app:app"
        return processes.spawn(sys.executable, *arguments, env={"STORE": str(path), "WEBHOOK": receiver.url})

    receiver.down()
    server, orders = start(), [{"item": "tea", "count": number} for number in range(20)]
    assert {post(address_of(server) + "/orders", order) for order in orders} == {202}
    wait_until(lambda: receiver.requests, "a failed delivery")
    server.kill()
    receiver.script(lambda request: 400 if json.loads(request.body) == orders[5] else 200)
    server = start()
    wait_until(lambda: len(receiver.accepted) == 19, "the orders")
    assert list(map(json.loads, receiver.lines)) == orders[:5] + orders[6:]
    assert receiver.requests[0].headers["idempotency-key"] == receiver.accepted[0].headers["idempotency-key"]
    server.stop()
    assert (dead_letters(path, "orders"), list((path / "nodes").iterdir())) == (
        [(orders[5], "the webhook answered 400")],
        [],
    )


def test_flask_under_gunicorn_with_preload_loses_no_click_of_a_killed_worker(processes, path):
    folder, environment = EXAMPLES / "flask-gunicorn", {"STORE": str(path), "HOME": str(processes.folder)}
    arguments = "-m", "gunicorn", "--preload", "--workers", 2, "--bind", "127.0.0.1:0", "--pythonpath", folder
    server = processes.spawn(sys.executable, *arguments, "app:app", env=environment)
    url, pages = address_of(server) + "/clicks", [f"/{number}" for number in range(60)]

    def workers():
        return list(map(int, re.findall(r"Booting worker with pid: (\d+)", server.stderr)))

    wait_until(lambda: len(workers()) == 2, "the workers")
    assert {post(url, click) for click in [{"no": "page"}, *({"page": page} for page in pages[:30])]} == {202}
    for worker in workers():
        os.kill(worker, signal.SIGKILL)
    wait_until(lambda: len(workers()) == 4, "new workers")
    assert {post(url, {"page": page}) for page in pages[30:]} == {202}
    server.kill()
    consumer = processes.spawn(sys.executable, folder / "consumer.py", env=environment)
    wait_until(lambda: sorted(consumer.stdout.split()) == sorted(pages), "every click, once")
    wait_until(lambda: "as a dead letter" in consumer.stderr, "the bad click to be given up")
    assert consumer.stop() == 0
    assert dead_letters(path, "clicks") == [({"no": "page"}, "it failed 3 attempts alone; the last: KeyError: 'page'")]


def test_a_relay_delivers_what_a_killed_program_had_logged(processes, receiver, path):
    folder, environment = EXAMPLES / "logging-relay", {"STORE": str(path), "WEBHOOK": receiver.url}
    command, pipes = [sys.executable, folder / "app.py"], dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as program:
        for line in "one", "two":
            print(line, file=program.stdin, flush=True)
            assert program.stdout.readline() == "stored\n"
        program.kill()
    arguments = "run", "--config", folder / "relay.yaml", "--node", "relay", "--admin", "127.0.0.1:0"
    relay = processes.start(*arguments, env=environment, kind=Node)
    wait_until(lambda: len(receiver.lines) == 2 or relay.code is not None, "the records")
    assert [(x["level"], x["message"]) for x in map(json.loads, receiver.lines)] == [("INFO", "one"), ("INFO", "two")]


@pytest.mark.parametrize("program", re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL), ids=len)
def test_each_program_of_the_manual_runs(processes, program):
    process = processes.python(program)
    assert process.wait() == 0, process.stderr
    assert (processes.folder / "pq/format").exists()
