"""Real senders of syslog deliver through sharedpq, across an outage and a killed node."""

import logging
import re
import socket
from logging.handlers import SysLogHandler

import pytest

from tests.support.ports import free_port
from tests.support.processes import wait_until
from tests.support.syslog_daemons import start_rsyslog, start_syslog_ng

pytestmark = pytest.mark.system

RSYSLOG = """
global(workDirectory="{file.parent}")
module(load="imfile")
input(type="imfile" file="{file}" tag="app")
action(type="omfwd" target="127.0.0.1" port="{port}" protocol="tcp" TCP_Framing="{framing}"
       action.resumeRetryCount="-1" action.resumeInterval="1")
"""
SYSLOG_NG = """
options {{ time_reopen(1); use_dns(no); }};
log {{ source {{ file("{file}" flags(no-parse) follow-freq(0.1)); }};
       destination {{ {driver}("127.0.0.1" port({port}) transport("tcp")); }}; }};
"""
DAEMONS = {
    "rsyslog-lines": (start_rsyslog, RSYSLOG, {"framing": "traditional"}),
    "rsyslog-counted": (start_rsyslog, RSYSLOG, {"framing": "octet-counted"}),
    "syslog-ng-lines": (start_syslog_ng, SYSLOG_NG, {"driver": "network"}),
    "syslog-ng-counted": (start_syslog_ng, SYSLOG_NG, {"driver": "syslog"}),
}
LOGGERS = {"logger-udp": ["--udp"], "logger-lines": ["--tcp"], "logger-counted": ["--tcp", "--octet-count"]}
HANDLERS = {"python-udp": socket.SOCK_DGRAM, "python-tcp": socket.SOCK_STREAM}


def queued(node):
    return float(re.search(r'sharedpq_queued_events_total\{queue="out"\} (\S+)', node.admin("/metrics").text)[1])


def test_real_senders_deliver_across_an_outage_and_a_killed_node(local_fleet, receiver, processes, tmp_path):
    def start_node(name):
        local_fleet.config["sources"] = {
            "tcp": {"type": "syslog", "listen": f"127.0.0.1:{tcp}"},
            "udp": {"type": "syslog", "listen": f"127.0.0.1:{udp}", "protocol": "udp"},
        }
        return local_fleet.start(name)

    def send(round):
        messages = {name: [f"({name} {round} {n} é)" for n in range(20)] for name in (*DAEMONS, *LOGGERS, *HANDLERS)}
        for name in DAEMONS:
            with (tmp_path / name).open("a") as file:
                print(*messages[name], sep="\n", file=file)
        for name, flags in LOGGERS.items():
            port, text = udp if "udp" in name else tcp, "\n".join(messages[name]).encode()
            assert processes.spawn("logger", "-n", "127.0.0.1", "-P", port, *flags, stdin=text).wait() == 0
        for name, kind in HANDLERS.items():
            handler = SysLogHandler(("127.0.0.1", udp if "udp" in name else tcp), socktype=kind)
            for message in messages[name]:
                handler.emit(logging.makeLogRecord({"msg": message}))
            handler.close()
        return [message for sent in messages.values() for message in sent]

    receiver.down()
    tcp, udp = free_port(), free_port()
    first = start_node("first")
    for name, (start, config, keys) in DAEMONS.items():
        (tmp_path / name).touch()
        start(processes, config.format(file=tmp_path / name, port=tcp, **keys))
    sent = send("before")
    wait_until(lambda: queued(first) >= len(sent), "the first round to be stored")
    first.kill()
    start_node("second")
    sent += send("after")
    receiver.up()
    wait_until(lambda: len(receiver.lines) >= len(sent), "both rounds to arrive")
    whole = [re.fullmatch(r"<\d+>.*?(\([^()]*\))", line.decode()) for line in receiver.lines]
    assert sorted(found[1] for found in whole) == sorted(sent)
