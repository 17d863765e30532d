"""The `s3` source, against a fake that can fail."""

import asyncio
import gzip
import io
import json
import random
import zlib

import pytest
from aiohttp import web

from sharedpq.base.memory import MemoryBudget
from sharedpq.base.tasks import monotonic
from sharedpq.base.units import KB, MB
from sharedpq.cli.inputs import Input, read_blocks
from sharedpq.format.codecs import zstd
from sharedpq.payload import json_values
from sharedpq.payload.files import InputFormat
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.s3 import download, events
from sharedpq.protocols.s3.notifications import NewObject, read_notification
from sharedpq.routing.fields import Fields
from tests.protocols.aws_peers import logged, pulling
from tests.support.fake_aws import BUCKET, etag_of, fake_aws, record, s3_error
from tests.support.live import until

LINES = [b"%d %s" % (number, random.Random(number).randbytes(500).hex().encode()) for number in range(3000)]
TEXT = b"\n".join([*LINES, b""])
GZIPPED = b"".join(gzip.compress(part, 1) for part in (TEXT[:999], TEXT[999:]))  # A line spans the two members.


@pytest.fixture
async def aws(monkeypatch):
    monkeypatch.setattr(download, "RETRY_LIMIT", 0.01)
    monkeypatch.setattr(events, "BATCH_SIZE", 100 * KB)
    async with fake_aws() as server:
        yield server


def from_bridge(key, kind="Object Created", **fields):
    detail = {"bucket": {"name": BUCKET}, "object": {"key": key, **fields}}
    return json.dumps({"source": "aws.s3", "detail-type": kind, "detail": detail})


def from_sns(text):
    return json.dumps({"Type": "Notification", "Message": text})


async def settled(aws, lone):
    """Wait until each message has been deleted or left."""
    await until(lambda: all(message.hidden_for for message in aws.messages.values()) and not lone.source._held)


@pytest.mark.parametrize("wrap", [str, from_sns, lambda text: "\ufeff" + text])
def test_notifications_are_read_in_each_wrapping(wrap):
    def read(text):
        return read_notification(wrap(text).encode())

    records = [
        record("a b+é%.log", versionId="v1", eTag="e"),
        record("gone", name="ObjectRemoved:Delete"),
        record("c", name="s3:ObjectCreated:CompleteMultipartUpload", versionId=None),
    ]
    created = [NewObject(BUCKET, ("a b+é%.log",), "v1", "e"), NewObject(BUCKET, ("c",), None, None)]
    assert read(json.dumps({"Records": records})) == (created, ["ObjectRemoved:Delete"])
    assert read('{"Service":"Amazon S3","Event":"s3:TestEvent"}') == ([], ["s3:TestEvent"])
    bridged = from_bridge("a+b", etag="e", **{"version-id": "v"})
    assert read(bridged) == ([NewObject(BUCKET, ("a b", "a+b"), "v", "e")], [])
    assert read(from_bridge("a", "Object Deleted")) == ([], ["Object Deleted"])


@pytest.mark.parametrize(
    "text",
    [
        *("text", "[]", "{}", '{"Records":[]}', '{"Records":[{"eventName":"ObjectCreated:Put","s3":{}}]}'),
        '{"Records":[{"eventName":"INSERT","dynamodb":{}}]}',
        '{"Type":"SubscriptionConfirmation","Message":"Visit the URL"}',
        '{"source":"aws.s3","detail-type":"Object Created"}',
        from_sns("text"),
        from_bridge("a", "AWS API Call via CloudTrail"),
        pytest.param('{"detail":' + "[" * 100_000, id="deep"),
    ],
)
def test_anything_else_is_not_taken_for_a_notification(text):
    with pytest.raises(BadInput):
        read_notification(text.encode())


async def test_objects_are_read_as_put_reads_files(aws):
    objects = {
        "crlf é+ x.log": b"\xef\xbb\xbfone\r\n\r\ntwo",
        "members.gz": GZIPPED,
        "no-ending": zstd.compress(b"three\n") + zstd.compress(b"four\n"),
        "array.json.gz": gzip.compress(b'[{"a":\n1},\n{"a":2}]'),
        "rows.json": b'{"a":1}\n{"a":2}{"a":3}\n',
        "wide.txt": "five\n".encode("utf-16"),
        "empty": b"",
        "folder/": b"",
    }
    aws.objects |= objects
    aws.announce(*(record(key, data) for key, data in objects.items()))
    async with pulling(aws.keys("s3")) as lone:
        await until(lambda: not aws.messages)
    got = [(Fields(x).json("$key")[0], event) for x in lone.intake.blocks for event in x.events()]
    assert got == [
        (json.dumps(key, ensure_ascii=False).encode(), event)
        for key, data in objects.items()
        for block in read_blocks(Input(key, lambda data=data: io.BytesIO(data)), MB, InputFormat.AUTO, pytest.fail)
        for event in block.events()
    ]
    assert len(set(lone.intake.ids)) == len(got) == len(LINES) + 10
    assert json.loads(lone.intake.blocks[0].attributes)["bucket"] == BUCKET


@pytest.mark.parametrize("data", [TEXT, GZIPPED, zstd.compress(TEXT)], ids=["plain", "gzip", "zstd"])
async def test_a_download_goes_on_where_it_broke_and_gives_the_same_ids(aws, data):
    demands = []

    async def note(key, request):
        demands.append((request.http_range.start, request.headers.get("If-Match")))

    async with pulling(aws.keys("s3")) as lone:
        aws.upload("a", data)
        await until(lambda: not aws.messages)
        aws.on_get, aws.cut_after = note, lambda key, start: 150_001 if start else 1
        aws.upload("a", data)
        await until(lambda: not aws.messages)
    assert lone.intake.events == LINES * 2
    assert lone.intake.ids[:3000] == lone.intake.ids[3000:] and lone.intake.ids[2999].endswith("-2999")
    assert len(demands) > 2 * download.MAX_FAILURES
    assert all(start and etag == f'"{etag_of(data)}"' for start, etag in demands[1:])


@pytest.mark.parametrize("fault", ["cut", "ignores Range", "503"])
async def test_a_download_that_cannot_go_on_is_left_and_its_redelivery_repeats_nothing(aws, caplog, fault):
    async def spoil(key, request):
        if "Range" in request.headers and fault != "cut":
            whole = web.Response(body=TEXT, headers={"ETag": f'"{etag_of(TEXT)}"'})
            return s3_error(503, "SlowDown") if fault == "503" else whole
        return None

    aws.on_get, aws.cut_after = spoil, lambda key, start: 0 if start else MB + 5000
    message = aws.upload("a", TEXT)
    async with pulling(aws.keys("s3")) as lone:
        await settled(aws, lone)
        assert message.hidden_for == 60 and aws.calls["GetObject"] <= download.MAX_FAILURES
        assert lone.intake.events == LINES[: len(lone.intake.events)] != []
        aws.cut_after = lambda key, start: None
        aws.show(message)
        await until(lambda: message.is_deleted)
    assert lone.intake.events == LINES and len(set(lone.intake.ids)) == len(LINES)
    assert "s3://logs/a" in logged(caplog, "message_left")[0]


@pytest.mark.parametrize("change", ["replaced", "replaced, and If-Match is ignored", "deleted", "new version"])
async def test_an_object_that_changes_during_its_download_is_never_spliced(aws, caplog, change):
    other, version = TEXT.upper().replace(b" ", b"_"), {"versionId": "v1"} if change == "new version" else {}

    async def change_it(key, request):
        if start := request.http_range.start:
            aws.objects["a"], aws.cut_after = None if change == "deleted" else other, lambda key, start: None
            if "ignored" in change:
                headers = {"ETag": f'"{etag_of(other)}"', "Content-Range": f"bytes {start}-{len(other) - 1}/*"}
                return web.Response(status=206, body=other[start:], headers=headers)
        return None

    aws.objects["a"] = aws.objects["a", "v1"] = TEXT
    aws.on_get, aws.cut_after = change_it, lambda key, start: MB + 5000
    aws.announce(record("a", TEXT, **version))
    async with pulling(aws.keys("s3")) as lone:
        await until(lambda: not aws.messages)
    new = other.splitlines() if "replaced" in change else []
    old = len(lone.intake.events) - len(new)
    assert lone.intake.events == LINES[:old] + new and (old == len(LINES) if version else 0 < old < len(LINES))
    assert len(set(lone.intake.ids)) == len(lone.intake.events)
    assert len(logged(caplog, "object_replaced")) == (not version)


async def test_an_object_that_was_replaced_before_it_is_read_has_the_ids_of_its_new_content(aws, caplog):
    async with pulling(aws.keys("s3")) as lone:
        for announced, found in (b"old", b"old"), (b"old", b"new"), (b"new", b"new"):
            aws.objects["a"] = found
            aws.announce(record("a", announced))
            await until(lambda: not aws.messages)
    old, early, new = lone.intake.ids
    assert lone.intake.events == [b"old", b"new", b"new"] and old != early == new
    assert len(logged(caplog, "object_replaced")) == 1


async def test_max_event_never_gives_two_events_one_id(aws, monkeypatch):
    """With a small limit the first array is taken for all that there is, and with a large one it is an event."""
    monkeypatch.setattr(json_values, "WHOLE", 0)
    arrays = b"[%s]\n[2]" % b",".join([b'"%s"' % (b"x" * 98)] * 11_000)
    async with pulling(aws.keys("s3", format="json", max_event=100)) as lone:
        message = aws.upload("arrays", arrays)
        await settled(aws, lone)
        await lone.update(max_event="2MB")
        aws.show(message)
        await until(lambda: message.is_deleted)
    assert lone.intake.events[11_000:] == arrays.split(b"\n") and len(set(lone.intake.ids)) == 11_002


async def test_only_what_is_known_to_be_gone_or_unwanted_is_deleted_and_nothing_blocks_the_rest(aws, caplog):
    refusals = {
        "denied\x1b[2J": lambda: s3_error(403, "AccessDenied"),
        "glacier": lambda: s3_error(403, "InvalidObjectState"),
        "no-bucket": lambda: s3_error(404, "NoSuchBucket"),
        "proxy": lambda: web.Response(status=404),
        "web-page": lambda: web.Response(text="Welcome"),
        "brotli": lambda: web.Response(body=b"\x0b\x01", headers={"ETag": "e", "Content-Encoding": "br"}),
        "deflate": lambda: web.Response(body=zlib.compress(b"a"), headers={"ETag": "e", "Content-Encoding": "deflate"}),
    }
    invalid = {"cut.gz": gzip.compress(b"a")[:-3], "bad.json": b"[1,]", "long": b"x" * 101, "a.xz": b"\xfd7zXZ\0"}
    encoded = {"zipped": gzip.compress(b"zipped"), "mislabelled": b"mislabelled"}

    async def answer(key, request):
        if key in encoded:
            return web.Response(body=encoded[key], headers={"ETag": "e", "Content-Encoding": "gzip"})
        return refusals[key]() if key in refusals else None

    aws.on_get, aws.objects["beside"] = answer, b"beside"
    left = [aws.upload(key, data) for key, data in (dict.fromkeys(refusals, b"x") | invalid).items()]
    left += [aws.send("no notification"), aws.announce(record("glacier"), record("beside"))]
    for each in record("gone"), record("beside", versionId="v0"), record("beside", name="ObjectTagging:Put"):
        aws.announce(each)
    aws.announce(*map(record, encoded))
    async with pulling(aws.keys("s3", max_event=100, concurrency=2)) as lone:
        await settled(aws, lone)
    assert list(aws.messages.values()) == left and {(x.receive_count, x.hidden_for) for x in left} == {(1, 60)}
    assert sorted(lone.intake.events) == [b"beside", b"mislabelled", b"zipped"]
    assert [len(logged(caplog, event)) for event in ("message_left", "object_gone", "ignored")] == [len(left), 2, 1]
    assert "s3://logs/denied\\x1b[2J" in caplog.text and "must be restored" in caplog.text


async def test_with_dead_letter_only_what_no_retry_would_mend_is_kept_and_deleted(aws):
    async def deny(key, request):
        return s3_error(403, "AccessDenied") if key == "denied" else None

    aws.on_get = deny
    aws.upload("long", b"a\n%s\nb\n" % (b"x" * 101))
    corrupt, text = aws.upload("cut.gz", gzip.compress(b"c\nd")[:-3]), aws.send("text")
    aws.objects["bad.json"] = b"[1,]"
    denied = aws.announce(record("bad.json"), record("denied"))
    async with pulling(aws.keys("s3", max_event=100, on_invalid="dead_letter", concurrency=1)) as lone:
        await settled(aws, lone)
    assert list(aws.messages.values()) == [denied]
    assert lone.intake.events == [b"a", b"b", b"c"] and [id[-2:] for id in lone.intake.ids] == ["-0", "-2", "-0"]
    assert lone.intake.letters == [b"x" * 101, corrupt.body.encode(), text.body.encode()]
    assert "s3://logs/cut.gz" in lone.intake.letter_blocks[1].reason


async def test_a_key_from_eventbridge_may_be_encoded_or_not(aws, caplog):
    aws.objects |= {"a b": b"a b", "c+d": b"c+d", "e f": b"e f", "e+f": b"e+f"}
    for key, content in ("a+b", b"a b"), ("c+d", b"c+d"), ("e+f", b"e+f"), ("g+h", b""):
        aws.send(from_bridge(key, etag=etag_of(content)))
    async with pulling(aws.keys("s3")) as lone:
        await until(lambda: not aws.messages)
    assert sorted(lone.intake.events) == [b"a b", b"c+d", b"e+f"] and len(logged(caplog, "object_gone")) == 1


async def test_a_bucket_may_be_in_another_region(aws):
    async def redirect(key, request):
        if "/ap-south-1/" not in request.headers["Authorization"]:
            return s3_error(301, "PermanentRedirect", **{"x-amz-bucket-region": "ap-south-1"})
        return None

    aws.on_get = redirect
    aws.upload("a", b"far")
    async with pulling(aws.keys("s3")) as lone:
        await settled(aws, lone)
    assert lone.intake.events == [b"far"]


async def test_a_hung_download_holds_back_only_its_own_group_and_a_stop_gives_it_back(aws):
    async def hang(key, request):
        if key == "hung":
            await asyncio.Event().wait()

    aws.on_get = hang
    waiting = [aws.upload("hung", b"hung", "a"), aws.upload("behind", b"behind", "a")]
    others = [aws.upload(f"{number}", b"%d" % number, "b") for number in range(12)]
    async with pulling(aws.keys("s3", "q.fifo", visibility_timeout=2)) as lone:
        await until(lambda: others[-1].is_deleted and waiting[1].hidden_for == 2)
        await lone.source.stop(monotonic() + 2)
        assert list(aws.visible()) == waiting
    assert lone.intake.events == [b"%d" % number for number in range(12)]


async def test_large_objects_take_turns_in_a_small_budget_and_small_ones_do_not_wait(aws, monkeypatch):
    for key, data in {"a": TEXT, "b": TEXT, "c": TEXT, "small": b"small"}.items():
        aws.upload(key, data)
    monkeypatch.setattr(events, "BATCH_SIZE", MB)
    async with pulling(aws.keys("s3", visibility_timeout=2), is_open=False, memory=MemoryBudget(20 * MB)) as lone:
        await until(lambda: lone.intake.waiting >= 2 and aws.calls["ChangeMessageVisibilityBatch"])
        assert lone.intake.waiting == 2 and 3 * MB < lone.intake.memory.receiving.used < 5 * MB
        lone.intake.is_open.set()
        await until(lambda: not aws.messages)
    assert len(lone.intake.events) == 3 * len(LINES) + 1


async def test_a_large_object_does_not_wait_for_small_ones_which_may_never_all_be_done(aws):
    aws.upload("small", b"small")
    async with pulling(aws.keys("s3"), is_open=False, memory=MemoryBudget(20 * MB)) as lone:
        await until(lambda: lone.intake.waiting == 1)
        aws.upload("large.json", b"[%s]" % b",".join([b'"%s"' % line for line in LINES]))
        await until(lambda: lone.intake.waiting == 2)
