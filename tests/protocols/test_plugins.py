"""Plug-ins in a relay: how they are found and configured, and what they can and cannot do to the node."""

import asyncio
import itertools
import logging
import pickle
import sys
import types
from pathlib import Path

import pydantic
import pytest

from sharedpq import ConfigError, plugin
from sharedpq.protocols.plugin import guard, loading, source
from sharedpq.relay.config.changes import describe
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.parts import check_parts
from tests.protocols.conformance import SECRET, lease_text, totals
from tests.support.live import QUICK_RETRY, running_relay, until
from tests.support.sending import dead_letters, failure_of, send_once


@pytest.fixture
def named(monkeypatch):
    """It gives a class a place in a module, and returns the `type` that names it."""
    monkeypatch.setitem(sys.modules, "My_plugins", module := types.ModuleType("My_plugins"))
    monkeypatch.setattr(source, "FIRST_BACKOFF", 0.01)

    def name(cls):
        setattr(module, cls.__name__, cls)
        return f"My_plugins:{cls.__name__}"

    yield name
    loading.load.cache_clear()


class Keep(plugin.Destination):
    events = []

    async def send(self, events):
        self.events.extend(events)


@pytest.fixture
def out(named, monkeypatch):
    monkeypatch.setattr(Keep, "events", [])
    return {"out": {"type": named(Keep)}}


def kept():
    return [event.data for event in Keep.events]


def parse(**keys):
    return Config.parse({"destinations": {"out": keys}}, typed=True)


async def post(client, relay, *lines):
    async with client.post(relay.addresses["web"], data=b"\n".join(lines)) as reply:
        assert reply.status == 200


def with_keys(relay, **sections):
    parsed = Config.parse(sections)
    return relay.config.model_copy(update={name: getattr(parsed, name) for name in sections})


class Login(pydantic.BaseModel):
    user: str
    pin: pydantic.SecretStr


class Typed(plugin.Destination):
    def __init__(self, path: Path, ports: list[int] = (), login: Login | None = None, verify=True, token: int = 0):
        self.made = path, ports, login and login.pin.get_secret_value(), verify

    async def send(self, events):
        raise ValueError(self.made)


async def test_keys_are_converted_by_their_annotations_and_secrets_are_masked(named):
    keys = {"path": "db://me:hunter2@host", "ports": ["1", "2"], "verify": "false"}
    failure = await failure_of({"type": named(Typed), **keys})
    assert "(PosixPath('db:/me:***@host'), [1, 2], None, False)" in str(failure)
    failure = await failure_of({"type": named(Typed), "path": "a", "login": {"user": "me", "pin": SECRET}})
    assert "***" in str(failure) and SECRET not in str(failure)


@pytest.mark.parametrize("url", ["https://host/in?table=logs&api_key={}#top", "https://{}@host/in?table=logs"])
async def test_a_token_in_a_url_is_masked(named, url):
    class Hook(plugin.Destination):
        def __init__(self, url: str):
            self._url = url

        async def send(self, events):
            raise OSError(f"503 from {self._url}")  # HTTP clients quote the URL like this.

    failure = await failure_of({"type": named(Hook), "url": url.format(SECRET)})
    assert f"503 from {url.format('***')}" in str(failure)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "out.path: is required"),
        ({"path": "a", "prots": []}, "out.prots: unknown key; did you mean 'ports'"),
        ({"path": "a", "own_keys": {}}, "out.own_keys: unknown key"),
        ({"path": "a", "ports": ["1", "x"]}, "out.ports.1: should be a valid integer"),
        ({"path": "a", "token": SECRET}, "out.token: should be a valid integer"),
        ({"path": "a", "batch": {"max_events": "0"}}, "out.batch.max_events: should be greater than 0"),
        ({"type": "nowhere.at_all:Table"}, "out.type: cannot load .*No module named 'nowhere'.*PYTHONPATH"),
        ({"type": "My_plugins:typed"}, "has no attribute 'typed'"),
        ({"type": "./table.py:Table"}, "not a file's path"),
        ({"type": f"https://me:{SECRET}@host"}, "write a plug-in like"),
        ({"type": "pathlib:Path"}, "is not a subclass of sharedpq.plugin.Destination"),
        ({"type": "sharedpq.plugin:Source"}, "is not a subclass of sharedpq.plugin.Destination"),
        ({"type": "sharedpq.plugin:Destination"}, "does not define send"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(named, keys, message):
    with pytest.raises(ConfigError, match=message) as raised:
        parse(**{"type": named(Typed)} | keys)
    assert SECRET not in str(raised.value)


def test_a_mistake_in_the_plug_in_is_named(named, tmp_path, monkeypatch):
    class Blocking(plugin.Destination):
        def send(self, events): ...

    class Clashing(Keep):
        def __init__(self, queue: str = "jobs"): ...

    (tmp_path / "exits.py").write_text("raise SystemExit('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    cases = {named(Blocking): "must be an `async def`", named(Clashing): "parameter queue", "exits:A": "no driver"}
    for name, message in cases.items():
        with pytest.raises(ConfigError, match=message):
            parse(type=name)


async def test_an_entry_point_keeps_its_spelling_and_yields_to_built_in_types(out, tmp_path, monkeypatch):
    (folder := tmp_path / "mine-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[sharedpq.destinations]\nMy-Db = My_plugins:Keep\nstdout = no:No\n")
    monkeypatch.syspath_prepend(tmp_path)
    await send_once({"type": "My-Db"}, b"a")
    assert kept() == [b"a"]
    assert parse(type="stdout").destinations["out"].format == "lines"
    with pytest.raises(ConfigError, match=r"is not a type.*My-Db"):
        parse(type="my_db")


def test_settings_reach_workers_and_a_reload_names_the_key(named):
    config = parse(type=named(Typed), path="a")
    assert pickle.loads(pickle.dumps(config)) == config
    assert describe(config, parse(type=named(Typed), path="b")) == ["changed destinations.out.path"]


async def test_a_timeout_of_its_own_is_the_plug_ins(named):
    class Slow(plugin.Destination):
        def __init__(self, timeout: int):
            assert timeout == 500

        async def send(self, events):
            await asyncio.Event().wait()

    failure = await failure_of({"type": named(Slow), "timeout": "500", "send_timeout": "10ms"})
    assert "did not return in 10ms" in str(failure)


async def test_only_the_refused_event_becomes_a_dead_letter(named, out, tmp_path, client):
    class Picky(Keep):
        async def send(self, events):
            if any(event.data == b"bad" for event in events):
                raise plugin.Refused("it is bad")
            await super().send(events)

    async with running_relay(tmp_path, {"out": {"type": named(Picky)}}) as relay:
        await post(client, relay, b"a", b"b", b"bad", b"c")
        await until(lambda: totals(relay).dead.events and len(kept()) == 3)
        assert (kept(), await dead_letters(relay)) == ([b"a", b"b", b"c"], {b"bad": "it is bad"})


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt, asyncio.CancelledError, TimeoutError])
async def test_no_exception_stops_the_node_or_loses_an_event(named, out, tmp_path, client, caplog, kind):
    starts, sends, closed = itertools.count(), itertools.count(), []

    class Faulty(Keep):
        def __init__(self):
            if next(starts) < 2:
                raise kind("in init")

        async def send(self, events):
            if next(sends) < 2:
                raise kind("in send")
            await super().send(events)

        async def close(self):
            closed.append(True)
            raise kind("in close")

    async with running_relay(tmp_path, out) as relay:
        check_parts(config := with_keys(relay, destinations={"out": {"type": named(Faulty), "retry": QUICK_RETRY}}))
        await relay.reload(config)
        await post(client, relay, b"a")
        await until(lambda: totals(relay).delivered.events)
    assert (relay.failure, kept(), closed) == (None, [b"a"], [True])
    assert [x.getMessage().split()[-1] for x in caplog.records if x.exc_info] == ["init", "send", "close"]


async def test_calls_that_ignore_cancellation_neither_pile_up_nor_delay_a_stop(named, tmp_path, client, monkeypatch):
    monkeypatch.setattr(guard.Guard.close, "__defaults__", (0.1,))
    calls, may_end = [], asyncio.Event()

    class Stubborn(plugin.Destination):
        async def send(self, events):
            calls.append(asyncio.current_task())
            while not may_end.is_set():
                try:
                    await may_end.wait()
                except asyncio.CancelledError:
                    continue

        async def close(self):
            await self.send([])

    try:
        keys = {"type": named(Stubborn), "timeout": "10ms", "concurrency": 2}
        async with running_relay(tmp_path, {"out": keys}) as relay:
            await post(client, relay, b"a")
            await until(lambda: sum(relay.node.requests["out"].replies.values()) >= 5)
            assert len(calls) == 2 and "did not return" in lease_text(relay)
        assert (len(calls), totals(relay).delivered.events) == (3, 0)
    finally:
        may_end.set()
        await asyncio.wait(calls)


@pytest.mark.parametrize("kind", [ValueError, SystemExit, asyncio.CancelledError])
async def test_a_source_is_run_again_after_an_exception_but_not_after_a_return(named, out, tmp_path, caplog, kind):
    class Flaky(plugin.Source):
        runs = 0

        async def run(self, intake):
            self.runs += 1
            await intake.put([{"run": self.runs}])
            if self.runs < 3:
                raise kind("broken")

    caplog.set_level(logging.INFO)
    async with running_relay(tmp_path, out, {"in": {"type": named(Flaky)}}) as relay:
        await until(lambda: "source in has ended" in caplog.text and len(kept()) == 3)
    assert (relay.failure, kept()) == (None, [b'{"run":%d}' % run for run in (1, 2, 3)])
    assert len({event.id for event in Keep.events}) == 3
    assert caplog.text.count("Traceback") == 1 and 'raise kind("broken")' in caplog.text


@pytest.mark.parametrize("on_invalid", ["reject", "dead_letter"])
async def test_max_event_applies_to_a_put(named, out, tmp_path, monkeypatch, on_invalid):
    monkeypatch.setattr(source, "PART_SIZE", 10)
    refusals, sound = [], [b"a"] * 20

    class Large(plugin.Source):
        async def run(self, intake):
            try:
                await intake.put([*sound, b"x" * 101])
            except plugin.Refused as error:
                refusals.append(str(error))
            await intake.put(["end"])

    keys = {"type": named(Large), "max_event": 100, "on_invalid": on_invalid}
    async with running_relay(tmp_path, out, {"in": keys}) as relay:
        await until(lambda: b"end" in kept())
        letters = await dead_letters(relay)
    if on_invalid == "reject":
        assert (kept(), letters) == ([b"end"], {}) and "max_event" in refusals[0]
    else:
        assert (kept(), list(letters), refusals) == ([*sound, b"end"], [b"x" * 101], [])


async def test_an_endless_put_is_read_only_as_far_as_there_is_room(named, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "PART_SIZE", 10_000)
    numbers = itertools.count()

    class Endless(plugin.Source):
        async def run(self, intake):
            await intake.put(b"%1000d" % number for number in numbers)

    stored = {"out": {"type": "queue", "retry": {}, "queue": {"max_size": "64KB"}}}
    async with running_relay(tmp_path, stored, {"in": {"type": named(Endless)}}) as relay:
        await until(lambda: relay.node.queues["out"].admission.is_full)
        assert next(numbers) < 100
    assert relay.node.context.memory.receiving.used == 0


async def test_a_stop_lets_a_put_finish_and_be_acknowledged(named, out, tmp_path):
    acknowledged, ends = [], []

    class Busy(plugin.Source):
        async def run(self, intake):
            try:
                for number in itertools.count():
                    await intake.put([str(number)])
                    await asyncio.sleep(0.001)
                    acknowledged.append(number)
            finally:
                ends.append("run")

        async def close(self):
            ends.append("close")

    async with running_relay(tmp_path, out, {"in": {"type": named(Busy)}}, node={"shutdown_timeout": "20s"}) as relay:
        async with asyncio.timeout(30):
            while not relay.node.queues["out"].admission.buffered:
                await asyncio.sleep(0)
    assert len(acknowledged) == totals(relay).queued.events > 0
    assert ends == ["run", "close"]


async def test_a_reload_replaces_a_source_only_for_its_own_keys_and_never_runs_two(named, out, tmp_path):
    steps = []

    class Named(plugin.Source):
        def __init__(self, listen: str):
            self._name = listen

        async def run(self, intake):
            steps.append(f"run {self._name}")
            await asyncio.Event().wait()

        async def close(self):
            await asyncio.sleep(0.01)
            steps.append(f"close {self._name}")

    keys = {"type": named(Named), "listen": "a"}
    async with running_relay(tmp_path, out, {"in": keys}) as relay:
        await until(lambda: steps)
        await relay.reload(with_keys(relay, sources={"in": keys | {"max_event": 10}}))
        await relay.reload(with_keys(relay, sources={"in": keys | {"listen": "b"}}))
        await until(lambda: "run b" in steps)
    assert steps == ["run a", "close a", "run b", "close b"]
