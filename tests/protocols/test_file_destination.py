import asyncio
import contextlib
import errno
import gzip
import os
import shutil
import stat
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from msgspec.structs import replace

from sharedpq.base.errors import ConfigError
from sharedpq.base.threads import Inline
from sharedpq.cli.inputs import find_inputs, read_blocks
from sharedpq.contracts.destination import SendFailed
from sharedpq.format.block import Block, Origin
from sharedpq.payload.files import InputFormat
from sharedpq.protocols.file import destination as file
from tests.support import s3
from tests.support.live import running_relay, until


def block(*events, run="a-", first=0, at=1700000000.25):
    return replace(Block.of(events), time=at, origin=Origin(run, first))


@contextlib.asynccontextmanager
async def archive(path, **keys):
    [receiver] = file.Settings.parse({"type": "file", "path": str(path)} | keys).build(Inline())
    try:
        yield receiver
    finally:
        await receiver.close()


def files(folder):
    return sorted(folder.glob("*/[0-9]*"))


def read_back(pattern, **options):
    inputs = find_inputs([str(pattern)], options)
    blocks = [block for source in inputs for block in read_blocks(source, 1000, InputFormat.AUTO, pytest.fail)]
    return [event for block in blocks for event in block.events()]


@pytest.mark.parametrize(("compression", "suffix"), [("none", ".log"), ("gzip", ".gz"), ("zstd", ".zst")])
@pytest.mark.parametrize("place", ["directory", "s3", "s3fs"])
async def test_put_reads_the_archive_back_in_order_of_time(tmp_path, request, place, compression, suffix):
    options = {"endpoint_url": request.getfixturevalue("moto_endpoint")} if place != "directory" else {}
    options |= s3.THROUGH_S3FS if place == "s3fs" else {}
    path = s3.fresh_url() if options else tmp_path / "new" / "archive"
    async with archive(path, compression=compression, options=options) as out:
        await out.send([block(b"late", b"two\nlines", b'{\n"n":1}', first=2, at=1700100000)])
        await out.send([block(b"early", b"caf\xc3\xa9")])
    *text, value = read_back(f"{path}/2023-11-1?/*{suffix}", **options)
    assert text == [b"early", b"caf\xc3\xa9", b"late", b"two\\nlines"]
    assert value.replace(b" ", b"") == b'{"n":1}'


async def test_a_resent_batch_replaces_its_file_and_another_nodes_does_not(tmp_path):
    async with archive(tmp_path, format="ndjson", compression="gzip") as out:
        await out.send([block(b"x", b"y")])
        await out.send([block(b"x"), block(b"y", first=1)])
        [only] = files(tmp_path)
        assert only.match("2023-11-14/20231114T221320.250Z-*.ndjson.gz")
        assert gzip.decompress(only.read_bytes()) == b'{"message":"x"}\n{"message":"y"}\n'
        await out.send([block(b"x", b"y", run="b-")])
        await out.send([block(b"x")])
    assert len(files(tmp_path)) == 3


@pytest.mark.parametrize("failing", [stat.S_ISREG, stat.S_ISDIR], ids=["file", "folder"])
async def test_a_failed_sync_fails_every_send_that_shared_the_file(tmp_path, monkeypatch, failing):
    def fsync(descriptor):
        if failing(os.fstat(descriptor).st_mode):
            raise OSError(errno.EIO, "Input/output error")

    async with archive(tmp_path) as out:
        await out.send([block(b"first")])
        monkeypatch.setattr(os, "fsync", fsync)
        results = await asyncio.gather(*(out.send([block(b"x", first=n)]) for n in (1, 2, 3)), return_exceptions=True)
    assert all(isinstance(result, SendFailed) and "input/output error" in str(result) for result in results)


async def test_a_cancelled_write_delivers_nothing_for_those_who_shared_it(tmp_path):
    async with archive(tmp_path) as out:
        first, second = (asyncio.create_task(out.send([block(b"x", first=n)])) for n in (0, 1))
        await asyncio.sleep(0)
        first.cancel()
        with pytest.raises(SendFailed, match="interrupted"):
            await second


async def test_a_lost_mount_is_not_replaced(tmp_path):
    async with archive(path := tmp_path / "mounted") as out:
        await out.send([block(b"x")])
        shutil.rmtree(path)
        with pytest.raises(SendFailed, match="is the archive mounted"):
            await out.send([block(b"y", first=1)])
    assert not path.exists()


async def test_a_hung_disk_times_out(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: released.wait(10))
    async with archive(tmp_path, timeout=0.1) as out:
        with pytest.raises(SendFailed, match="no answer"):
            await out.send([block(b"x")])
    released.set()


async def test_a_missing_bucket_is_a_failure(moto_endpoint):
    async with archive("s3://missing/x", options={"endpoint_url": moto_endpoint}) as out:
        with pytest.raises(SendFailed, match="bucket"):
            await out.send([block(b"x")])


async def test_another_protocol_gets_folders_and_whole_files():
    class Remote(MemoryFileSystem):
        protocol = "remote"
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("remote://"))

        def pipe_file(self, path, value):
            assert self.isdir(self._parent(path))
            assert "/.sharedpq-" in path
            super().pipe_file(path, value)

    fsspec.register_implementation("remote", Remote, clobber=True)
    async with archive("remote://host/logs") as out:
        await out.send([block(b"x")])
    [(name, content)] = Remote.store.items()
    assert (name[-4:], content.getvalue()) == (".log", b"x\n")


async def test_a_trickle_shares_files(tmp_path, client):
    keys = {"type": "file", "path": str(path := tmp_path / "archive"), "flush_interval": "1s"}
    async with running_relay(tmp_path, {"out": keys}) as relay:
        started = time.monotonic()
        for number in range(200):
            await client.post(relay.addresses["web"], data=b"%d" % number)
        await until(lambda: sum(name.read_bytes().count(b"\n") for name in files(path)) >= 200)
        assert len(files(path)) <= 4 * (time.monotonic() - started + 1)
    assert sorted(map(int, read_back(path / "*/*"))) == list(range(200))


@pytest.mark.parametrize(
    ("keys", "age"), [({}, 7200), ({"batch": {"max_events": 2}}, 0), ({"queue": {"mode": "error"}}, 0)]
)
async def test_old_events_large_batches_and_waiting_senders_are_not_held(tmp_path, keys, age):
    async with archive(tmp_path, flush_interval="1h", **keys) as out, asyncio.timeout(20):
        for number in range(3):
            await out.send([block(b"x", first=number, at=time.time() - age)])
    assert len(files(tmp_path)) == 3


async def test_many_tiny_files_are_announced_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(file, "TOO_MANY", 3)
    async with archive(tmp_path, flush_interval=0) as out:
        for number in range(7):
            await out.send([block(b"x", first=number)])
    assert caplog.text.count("3 files of under") == 1


@pytest.mark.parametrize(
    ("path", "keys", "problem"),
    [
        (" ", {}, "is not a path"),
        ("memory://x", {}, "ends with the process"),
        ("nonesuch://x", {}, "fsspec cannot open"),
        ("s3://key:hunter2@bucket", {}, "the archive's URL cannot hold credentials"),
        ("archive", {"options": {"profile": "x"}}, "options are for URLs"),
    ],
)
def test_mistaken_settings_are_named(path, keys, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        file.Settings.parse({"type": "file", "path": path} | keys).build(Inline())
    assert "hunter2" not in str(caught.value)


def test_drain_to_an_archive(tmp_path, processes):
    store = ("--store", tmp_path / "store")
    processes.run("put", "out", *store, stdin=b"one\ntwo\n")
    processes.run("drain", "out", *store, "--to", (tmp_path / "archive").as_uri())
    assert read_back(tmp_path / "archive/*/*") == [b"one", b"two"]
