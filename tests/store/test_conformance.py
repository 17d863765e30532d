"""What every backend promises, seen through the async store."""

import asyncio
import random
import time
import uuid

import pytest

from sharedpq.base.tasks import each
from sharedpq.store.backends import s3
from sharedpq.store.contract import Missing
from sharedpq.store.urls import open_store
from tests.support.s3 import THROUGH_S3FS, fresh_url

LANE = "lanes/main~a"


@pytest.fixture(
    params=[
        *("memory", "filesystem", "s3-moto", "s3fs-moto", "s3-localstack"),
        *(pytest.param(name, marks=pytest.mark.garage) for name in ("s3-garage", "s3a-garage", "s3fs-garage")),
        *(pytest.param(name, marks=pytest.mark.azurite) for name in ("az-key", "az-sas")),
        pytest.param("gs-fake", marks=pytest.mark.gcs),
    ]
)
def address(request, tmp_path):
    kind, _, server = request.param.partition("-")
    if kind == "az":
        return fresh_url(kind), request.getfixturevalue("azure_options")[server]
    if kind == "gs":
        return fresh_url(kind), request.getfixturevalue("gcs").options
    kind, choice = ("s3a", THROUGH_S3FS) if kind == "s3fs" else (kind, {})
    if server == "garage":
        return fresh_url(kind), request.getfixturevalue("garage_options") | choice
    if server:
        return fresh_url(kind), {"endpoint_url": request.getfixturevalue(f"{server}_endpoint")} | choice
    return f"memory://{uuid.uuid4()}" if kind == "memory" else str(tmp_path / "store"), {}


@pytest.fixture
async def opened(address):
    stores = []

    async def open_one(suffix=""):
        stores.append(await open_store(address[0] + suffix, address[1]))
        return stores[-1]

    yield open_one
    for store in stores:
        store.close()


@pytest.fixture
async def store(opened):
    store = await opened()
    await store.prepare(["lanes", "nodes"])
    return store


async def fill(store, names):
    await each(names, lambda name: store.put(f"{LANE}/{name}", b"x"))


async def test_a_store_that_was_never_made_is_empty(opened):
    store = await opened()
    for folder in ("", "lanes", LANE):
        assert await store.names(folder) == []
    with pytest.raises(Missing):
        await store.read("format")
    await store.delete([f"{LANE}/one"])
    await store.tidy(LANE, time.time(), remove=True)
    assert abs(await store.now() - time.time()) < 3


async def test_a_put_is_read_back_whole(store):
    noise = random.Random(1).randbytes(3_000_000)
    for key, parts in {
        "format": [b"one"],
        "nodes/a~1.json": [b"a", b"", bytes(range(256))],
        f"{LANE}/empty.done": [],
        f"{LANE}/large.seg": [noise, noise],
        f"{LANE}/many.seg": [b"%d," % number for number in range(5000)],
    }.items():
        await store.put(key, *parts)
        assert (await store.read(key)).body == b"".join(parts)


async def test_another_node_sees_each_change_at_once(store, opened):
    other, key = await opened(), f"{LANE}/one"
    assert await other.names(LANE) == []
    with pytest.raises(Missing):
        await other.read(key)
    for body in (b"first", b"the second", b"3"):
        await store.put(key, body)
        assert await other.names(LANE) == ["one"]
        assert (await other.read(key)).body == body
    await store.delete([key])
    assert await other.names(LANE) == []
    with pytest.raises(Missing):
        await other.read(key)


async def test_a_reader_never_sees_half_a_put(store):
    bodies = [bytes([number]) * 50_000 for number in range(10)]
    await store.put("nodes/a", bodies[0])

    async def rewrite():
        for body in bodies:
            await store.put("nodes/a", body[:10], body[10:])

    writer = asyncio.create_task(rewrite())
    while not writer.done():
        assert (await store.read("nodes/a")).body in bodies
    await writer


async def test_preparing_again_keeps_what_is_there(store):
    await fill(store, ["one"])
    await store.prepare(["lanes", "nodes"])
    assert await store.names(LANE) == ["one"]


async def test_a_listing_is_one_level_without_hidden_names(store):
    for key in (f"{LANE}/one", f"{LANE}/.nfs0001", f"{LANE}-2/two", "lanes/stray"):
        await store.put(key, b"x")
    assert await store.names("lanes") == ["main~a", "main~a-2", "stray"]
    assert await store.names("lanes", after="main~a-2") == ["stray"]
    assert await store.names(LANE) == ["one"]
    assert await store.names("lanes/stray") == []


async def test_pages_ascend_and_honour_after_and_limit(store, monkeypatch):
    monkeypatch.setattr(s3, "MAX_KEYS", 4)
    monkeypatch.setattr(store.backend, "page_size", 4, raising=False)
    names = [f"{number:03}.seg" for number in range(11)]
    await fill(store, [*reversed(names), ".a", ".b", ".c", ".d", ".e"])

    assert [name async for page in store.pages(LANE) for name in page] == names
    assert await store.names(LANE, after=names[2]) == names[3:]
    assert await store.names(LANE, after="002") == names[2:]
    assert await store.names(LANE, after=names[-1]) == []
    assert await store.names(LANE, limit=0) == []
    assert await store.names(LANE, limit=1) == names[:1]
    assert await store.names(LANE, after=names[0], limit=6) == names[1:7]


async def test_a_delete_takes_exactly_the_named_objects(store):
    await fill(store, ["a", "ab", "a*", "b c+é%41", "d"])
    await store.delete([f"{LANE}/{name}" for name in ("a", "a*", "never", "b c+é%41")])
    await store.delete([])
    assert await store.names(LANE) == ["ab", "d"]


async def test_stores_with_a_common_prefix_stay_apart(store, opened):
    await store.put("format", b"x")
    neighbour = await opened("2")
    await neighbour.prepare([])
    await neighbour.put("other", b"y")
    assert await neighbour.names("") == ["other"]
    assert "other" not in await store.names("")


async def test_tidying_spares_objects_and_a_removed_lane_can_be_written_again(store):
    await fill(store, ["one"])
    await store.tidy(LANE, time.time() + 60, remove=True)
    assert await store.names(LANE) == ["one"]
    await store.delete([f"{LANE}/one"])
    await store.tidy(LANE, time.time() + 60, remove=True)
    assert await store.names("lanes") == []
    await fill(store, ["late"])
    assert await store.names(LANE) == ["late"]


async def test_an_object_is_stamped_on_the_clock_that_now_reads(store):
    before = await store.now()
    await store.put("nodes/a", b"x")
    written_at = (await store.read("nodes/a")).written_at
    assert before - 1.1 <= written_at <= await store.now() + 1.1
    assert set(await store.names("")) <= {"lanes", "nodes"}


async def test_space_is_unlimited_or_plausible(store):
    space = await store.space()
    assert space is None or 0 < space.free <= space.total
