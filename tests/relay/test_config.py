import textwrap

import pytest

from sharedpq.base.errors import ConfigError
from sharedpq.base.units import parse_duration, parse_size
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.yaml import parse_yaml, read_text

OUT = "destinations:\n  out:\n    type: http\n    url: http://localhost:9000/\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (path := tmp_path / "sharedpq.yaml").write_bytes(textwrap.dedent(text).encode(encoding))
        return Config.parse(parse_yaml(read_text(path), path), typed=True)

    return load


@pytest.mark.parametrize("text", ["5GB", "5 GB", "5gb", "5GiB", "5Gi", "5g", "5120 MB", "5368709120", 5368709120])
def test_sizes(text):
    assert parse_size(text) == 5 * 2**30


@pytest.mark.parametrize(
    ("text", "seconds"), [("250ms", 0.25), ("1h30m", 5400), ("1H 30 m", 5400), ("7d", 604800), ("0", 0)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_as_people_save_it_means_the_same(load, encoding, ending):
    clean = load(OUT + "    queue: {mode: always_on, max_size: 5GB, strict_ordering: true}\n")
    loose = (
        "\n"
        + OUT.replace("http\n", "HTTP\n")
        + "\n    queue: {mode: Always On, max_size: 5 gb, strict_ordering: Yes}\n"
    )
    assert load(loose.replace("\n", ending), encoding).destinations == clean.destinations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("orphans: {treshold: 5m}", "orphans.treshold: unknown key; did you mean 'threshold'?"),
        ("orphans: {threshold: 20}", "orphans.threshold: 20 needs a unit, such as 20s or 20m"),
        ("orphans: {threshold: 20s}", "orphans.threshold: must be at least three heartbeats (30s)"),
        ("node: {id: a}\nnode: {id: b}", "node: the key is repeated, on line 2"),
        ("node: {id: a/b}", "node.id: 'a/b' is not a valid name"),
        ("node: {on_shutdown: handof}", "did you mean 'handoff'?"),
        ("store: {url: '${SHAREDPQ_UNSET}'}", "store.url: the environment variable SHAREDPQ_UNSET is not set"),
        ("node: {workers: null}", "node.workers: an empty value is not a number from 1 to 64"),
        ("orphans:\n  threshold:", "orphans.threshold: an empty value is not a duration"),
        (OUT + "    queue: {ordering: ~}", "queue.ordering: an empty value is not a choice; choose from newest_first"),
        ("workers: 2", "workers: unknown key; did you mean 'node.workers'?"),
        ("max_sise: 1GB", "max_sise: unknown key; choose from admin"),
        (OUT + "    ordering: oldest_first", "out.ordering: unknown key; did you mean 'queue.ordering'?"),
        (OUT + "    max_size: 1GB", "out.max_size: unknown key; did you mean 'batch.max_size' or 'queue.max_size'?"),
        ("store: ./data", "store: should hold keys and values"),
        ("- a", "should hold keys such as"),
        ("a: [", "line 1 is not valid YAML"),
        ("a: &a [*a]", "nested too deeply"),
        (OUT + "    queue: {max_sise: 1GB}", "destinations.out.queue.max_sise: unknown key; did you mean 'max_size'?"),
        (OUT + "    queue: {max_size: lots}", "destinations.out.queue.max_size: 'lots' is not a size"),
        (OUT + "    queue: {drain_rate: 5}", "destinations.out.queue.drain_rate: needs ordering: newest_first"),
        (OUT + "    token: ''", "destinations.out.token: is empty"),
        (OUT.replace("type: http", "type: htp"), "destinations.out.type: 'htp' is not a type; did you mean 'http'?"),
        (OUT.replace("http://", ""), "destinations.out.url.0: is not an HTTP URL"),
        (OUT.replace("out:", "source.x:"), "is reserved"),
        (OUT + "  two: {type: stdout, queue: {name: out}}", "destination out already has that queue"),
        (OUT + "sources: {web: {type: http, destinations: [uot]}}", "there is no destination 'uot'"),
    ],
)
def test_a_mistake_is_named_with_its_key(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert message in str(raised.value)


def test_references_expand_inside_values_after_parsing(load, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    monkeypatch.setenv("TRICKY", "a: {b} #c")
    extra = f"    token: ${{file:{tmp_path}/token}}\n"
    extra += "    headers:\n      X-A: ${TRICKY}\n      X-B: $${x}\n      X-C: 0123\n"
    out = load(OUT + extra + "    concurrency: ${SHAREDPQ_UNSET:-3}\n").destinations["out"]
    assert (out.token.get_secret_value(), out.concurrency) == ("s3cret", 3)
    assert [value.get_secret_value() for value in out.headers.values()] == ["a: {b} #c", "${x}", "0123"]


@pytest.mark.parametrize(
    "line", ['    token: "s3cret', '    token: "s3cret\\nx"', "    token: [s3cret]", "    url: ftp://u:s3cret@h"]
)
def test_an_error_never_repeats_a_secret(load, line):
    with pytest.raises(ConfigError) as raised:
        load("destinations:\n  out:\n    type: http\n" + line)
    assert "s3cret" not in str(raised.value)


def test_only_a_bulk_source_can_stand_in_for_an_index():
    search = {"search": {"type": "elasticsearch", "url": "http://127.0.0.1:1"}}
    Config.parse({"sources": {"a": {"type": "elasticsearch"}}, "destinations": search})
    with pytest.raises(ConfigError, match=r"destinations.search.index: is required, since .* source b \(tcp\)"):
        Config.parse({"sources": {"a": {"type": "elasticsearch"}, "b": {"type": "tcp"}}, "destinations": search})


def test_another_name_for_a_type_leads_to_it():
    with pytest.raises(ConfigError, match="did you mean 'elasticsearch'"):
        Config.parse({"destinations": {"out": {"type": "OpenSearch"}}})
