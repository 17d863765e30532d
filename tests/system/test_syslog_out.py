"""A real rsyslog receives from a node."""

import json
from datetime import datetime

import pytest

from tests.support.ports import free_port
from tests.support.processes import wait_until
from tests.support.syslog_daemons import start_rsyslog

pytestmark = pytest.mark.system
CONFIG = """
global(parser.escapeControlCharactersOnReceive="off")
module(load="im{protocol}")
input(type="im{protocol}" address="127.0.0.1" port="{port}" ruleset="received")
template(name="fields" type="list" option.jsonf="on") {{
  property(outname="pri" name="pri" format="jsonf")
  property(outname="time" name="timereported" dateFormat="rfc3339" format="jsonf")
  property(outname="host" name="hostname" format="jsonf")
  property(outname="app" name="app-name" format="jsonf")
  property(outname="text" name="msg" format="jsonf")
}}
ruleset(name="received") {{ action(type="omfile" file="{file}" template="fields") }}
"""


@pytest.mark.parametrize(
    ("keys", "line_feed"),
    [({"framing": "newline"}, "#012"), ({"framing": "octet_counting"}, "\n"), ({"protocol": "udp"}, "\n")],
    ids=["newline", "octet_counting", "udp"],
)
def test_rsyslog_gets_every_message_across_a_restart(tmp_path, processes, local_fleet, keys, line_feed):
    def received(count):
        wait_until(lambda: file.exists() and file.read_text().count("\n") >= count, f"{count} messages")
        return [json.loads(line) for line in file.read_text().splitlines()]

    protocol, file = keys.get("protocol", "tcp"), tmp_path / "received"
    config = CONFIG.format(protocol=protocol, port=(port := free_port()), file=file)
    rsyslog = start_rsyslog(processes, config)
    retry = {"initial": "100ms", "max_interval": "400ms"}
    local_fleet.config["destinations"] = {
        "out": {"type": "syslog", "address": f"127.0.0.1:{port}", "retry": retry} | keys
    }
    store_event = "import sharedpq, sys\nwith sharedpq.open(sys.argv[1]) as node: node.queue('out').put(b'two\\nlines')"
    library = processes.python(store_event, local_fleet.store_url)
    assert library.wait() == 0, library.stderr
    node = local_fleet.start("a")
    node.send([b"<34>1 2020-01-02T03:04:05Z router su - - - as it came", b"12 caf\xc3\xa9"])

    found = {message.pop("text"): message for message in received(3)}
    assert found.keys() == {"as it came", "12 café", f"two{line_feed}lines"}
    assert found["as it came"] == {"pri": "34", "time": "2020-01-02T03:04:05Z", "host": "router", "app": "su"}
    intake = datetime.fromisoformat(found["12 café"].pop("time")).timestamp()
    assert intake == pytest.approx(node.wait_for("started").time, abs=60)
    assert found["12 café"] == {"pri": "13", "host": "127.0.0.1", "app": "web"}

    assert rsyslog.stop() == 0
    sent = node.send([b"while down %d" % number for number in range(50)], per_request=10)
    node.wait_for("destination", health="failing")
    start_rsyslog(processes, config)
    sent += node.send([b"afterwards"])
    wait_until(lambda: {x["text"].encode() for x in received(3)[3:]} == set(sent), "every message after the restart")
