"""Real nodes on LocalStack, behind a proxy that fails as S3 and networks do. No acknowledged event is lost."""

import json
from collections import Counter
from dataclasses import replace
from email.utils import parsedate_to_datetime

import pytest

from tests.e2e.lines import assert_arrives, numbered
from tests.support import s3
from tests.support.fault_proxy import forward, lose_reply, refuse, reset, spare_one_key, truncate
from tests.support.processes import Fleet, wait_until

pytestmark = pytest.mark.slow
# Each of `padded`'s lines fills a segment.
SMALL_SEGMENTS = {"out": {"queue": {"segment_size": 100}}}
BLOCKING = {"out": {"queue": {"when_store_fails": "block"}}}


@pytest.fixture
def fleet(proxy, receiver, processes):
    receiver.down()
    fleet = Fleet(processes, s3.fresh_url(), receiver.url)
    fleet.configure(store={"options": {"endpoint_url": proxy.url}}, sources={"web": {"block_timeout": "30s"}})
    return fleet


def padded(count):
    return [line.ljust(90, b".") for line in numbered("a", count)]


def is_segment(call):
    return call.path.endswith(".seg")


def first_attempts(chosen):
    """Choose every other one of the like requests, so that each call fails once."""
    seen = Counter()

    def when(call):
        seen[call.method, call.path] += 1
        return chosen(call) and seen[call.method, call.path] % 2 == 1

    return when


def segments_in(fleet):
    return [key for key in fleet.keys("lanes") if key.endswith(".seg")]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(refuse(503, "SlowDown"), "SlowDown"), (reset, "connection closed"), (lose_reply, "connection closed")],
    ids=["slow-down", "reset", "reply-lost-after-the-write"],
)
def test_a_passing_fault_is_ridden_out_and_a_lasting_one_gives_503(fleet, proxy, receiver, fault, cause):
    node = fleet.start("a", destinations=BLOCKING)
    proxy.spoil(fault, first_attempts(lambda call: True))
    lines = node.send(numbered("a", 300), per_request=100)
    assert len(segments_in(fleet)) == 3  # A retry makes no second copy.

    proxy.spoil(fault, is_segment)
    reply = node.post(b"unsure\n")
    assert reply.status == 503
    assert fleet.store_url not in reply.text
    node.wait_for(containing=cause)
    node.kill()

    proxy.spoil(fault, first_attempts(lambda call: "lanes" in call.path or call.method == "POST"))
    fleet.start("a")
    receiver.up()
    fleet.wait_until_drained()
    assert receiver.lines == lines + [b"unsure"] * (fault is lose_reply)
    assert {"PUT", "GET"} <= {call.method for call in proxy.spoiled if is_segment(call)}


def test_truncated_reads_are_taken_neither_for_damage_nor_for_an_empty_lane(fleet, proxy, receiver):
    first = fleet.start("a")
    lines = first.send(numbered("a", 300), per_request=100)
    first.kill()

    listings = first_attempts(lambda call: "lanes" in call.path)
    proxy.spoil(truncate, lambda call: call.method == "GET" and (is_segment(call) or listings(call)))
    receiver.up()
    fleet.start("a")
    # More reads of one segment than a call makes, and each cut at the same byte.
    wait_until(lambda: max(Counter(x.path for x in proxy.spoiled if is_segment(x)).values(), default=0) > 4, "reads")
    assert (receiver.lines, len(segments_in(fleet))) == ([], 3)

    proxy.heal()
    assert_arrives(receiver, lines)
    fleet.wait_until_drained()
    assert not fleet.keys("damaged")


def test_a_key_that_a_bulk_delete_spares_is_reported_and_deleted_later(fleet, proxy, receiver):
    node = fleet.start("a", destinations=SMALL_SEGMENTS)
    lines = node.send(padded(10))
    denials = {"POST": spare_one_key("AccessDenied"), "DELETE": refuse(403, "AccessDenied")}
    proxy.spoil(lambda call: denials[call.method](call), lambda call: call.method in denials)
    receiver.up()
    assert "AccessDenied" in node.wait_for(containing="cannot record its progress").message
    assert proxy.spoiled[0].method == "POST"
    assert 0 < len(segments_in(fleet)) < len(lines)

    proxy.heal()
    lines += node.send([b"later"])
    fleet.wait_until_drained()
    assert receiver.lines == lines


def test_a_lane_of_more_than_a_thousand_keys_is_taken_up_whole(fleet, proxy, receiver):
    fleet.configure(destinations=SMALL_SEGMENTS, node={"heartbeat_interval": "10s"}, orphans={"threshold": "1h"})
    first = fleet.start("a")
    lines = first.send(padded(1010), per_request=250)
    first.kill()
    assert len(segments_in(fleet)) == len(lines)

    proxy.spoil(refuse(503, "SlowDown"), first_attempts(lambda call: "continuation-token" in call.path))
    fleet.start("a")
    receiver.up()
    assert_arrives(receiver, lines)
    fleet.wait_until_drained()
    assert proxy.spoiled, "no listing had a second page"


def test_expired_credentials_give_503_until_the_credentials_file_is_renewed(
    fleet, proxy, receiver, tmp_path, monkeypatch
):
    def issue(token):
        text = f"[relay]\naws_access_key_id=test\naws_secret_access_key=test\naws_session_token={token}\n"
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(tmp_path / "keys")

    issue("hunter1")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    node = fleet.start("a", store={"options": {"profile": "relay"}}, destinations=BLOCKING)
    before = node.send(numbered("a", 100))

    proxy.spoil(refuse(400, "ExpiredToken"), lambda call: call.headers["X-Amz-Security-Token"] == "hunter1")
    reply = node.post(b"refused\n")
    assert reply.status == 503
    assert fleet.store_url not in reply.text
    assert "the credentials have expired" in node.wait_for(containing="the store is failing").message

    issue("hunter2")
    node.wait_for(containing="the store works again")
    after = node.send(numbered("a", 100, start=100))
    receiver.up()
    assert_arrives(receiver, before + after)
    fleet.wait_until_drained()
    assert "hunter" not in node.stderr + reply.text


def age_in_store(put):
    """Return the age of the object that a call wrote, by the server's clock. This does not go through the proxy."""
    answer = forward(replace(put, method="HEAD", headers={}, body=b""))
    times = {name.lower(): value for name, value in answer.headers}
    return (parsedate_to_datetime(times["date"]) - parsedate_to_datetime(times["last-modified"])).total_seconds()


def test_after_an_outage_longer_than_the_threshold_only_the_dead_nodes_lane_is_adopted(fleet, proxy, receiver):
    threshold = 4.5
    fleet.configure(
        node={"heartbeat_interval": "1.5s"}, orphans={"threshold": f"{threshold}s", "scan_interval": "200ms"}
    )
    nodes = _, _, dead = fleet.start_all("abc")
    shares = [node.send(numbered(node.id, 100)) for node in nodes]

    proxy.spoil(reset)
    dead.kill()
    leases = {call.path: call for call in proxy.calls if call.method == "PUT" and "/nodes/" in call.path}.values()
    assert len(leases) == len(nodes)
    # S3 gives times in whole seconds, so allow one more.
    wait_until(lambda: min(map(age_in_store, leases)) > threshold + 1, "every lease to pass the threshold")

    # Node a is back first, and b's lease stays stale until a scan has seen the two so.
    def orphans_seen():
        scans = [json.loads(call.body) for call in proxy.calls if call.method == "PUT" and "scan.json" in call.path]
        return (scans and scans[-1]["orphans"] == 2) or fleet.logged("adoption")

    proxy.spoil(reset, lambda call: call.method == "PUT" and "/nodes/b" in call.path)
    wait_until(orphans_seen, "a scan that finds two silent nodes")
    proxy.heal()

    wait_until(lambda: fleet.logged("adoption", lane="c"), "the dead node's lane to be adopted")
    receiver.up()
    assert_arrives(receiver, *shares)
    fleet.wait_until_drained()
    claims = [call.path for call in proxy.calls if call.method == "PUT" and "/claims/" in call.path]
    assert {claim.split("~")[1] for claim in claims} == {"c"}
    assert len(receiver.lines) == sum(map(len, shares))
