"""What the chart makes of its values, and which it refuses."""

import pytest
import yaml

from sharedpq.base.units import GB
from sharedpq.cli.settings import load_config
from sharedpq.routing.conditions import parse_condition
from tests.chart.helm import CHART, Failed, call, render, values_of

pytestmark = pytest.mark.chart
NAMES = sorted(file.name.removesuffix("-values.yaml") for file in (CHART / "ci").iterdir())
NO_STORE = {"store": {"url": "", "options": {}}}


def pod_of(objects, kind="Deployment", name="pq-sharedpq"):
    return objects[kind, name]["spec"]["template"]["spec"]


@pytest.mark.parametrize("name", NAMES)
def test_each_configuration_passes_sharedpqs_own_check(name, processes, tmp_path):
    call("helm", "lint", "--strict", CHART, "-f", CHART / f"ci/{name}-values.yaml")
    for file, text in render(values_of(name))["ConfigMap", "pq-sharedpq"]["data"].items():
        (tmp_path / file).write_text(text)
        checked = processes.run("check", "--offline", "--config", tmp_path / file, env={"HEC_TOKEN": "example"})
        assert "the configuration is valid" in checked.stdout


def test_values_reach_the_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("HEC_TOKEN", "example")
    changes = {"orphans": {"enabled": False}, "node": {"heartbeat_interval": "5s"}}
    objects = render(values_of("statefulset", config=changes, shutdown={"preStopSeconds": 10, "timeoutSeconds": 40}))
    (file := tmp_path / "relay.yaml").write_text(objects["ConfigMap", "pq-sharedpq"]["data"]["relay.yaml"])
    config, pod = load_config(file, None), pod_of(objects, "StatefulSet")
    assert (config.node.on_shutdown, config.node.heartbeat_interval, config.node.shutdown_timeout) == ("keep", 5, 40)
    assert (config.orphans.enabled, config.orphans.threshold) == (False, 600)
    assert config.destinations["splunk"].queue.max_size == 20 * GB
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "10"]
    assert pod["terminationGracePeriodSeconds"] == 55
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "s3-keys"}}]


def test_templates_and_conditions_pass_untouched(tmp_path):
    index, when = (
        "{{ $tag | x }}-{{ k8s.ns }}-{{ %Y.%m.%d }}",
        {"status": [500, "500", 10**6], "$tag": "on", "a": "1e3"},
    )
    search = {"type": "elasticsearch", "url": "http://search", "index": index, "when": when}
    objects = render(values_of("s3", config={"destinations": {"search": search}}))
    (file := tmp_path / "relay.yaml").write_text(objects["ConfigMap", "pq-sharedpq"]["data"]["relay.yaml"])
    found = load_config(file, None).destinations["search"]
    assert found.index == index and set(*found.when.alternatives) == set(*parse_condition(when).alternatives)


@pytest.mark.parametrize(("workers", "expected"), [(1, 1), (3, 3), ("auto", None)])
def test_workers_reach_the_configuration(tmp_path, workers, expected):
    text = render(values_of("s3", workers=workers))["ConfigMap", "pq-sharedpq"]["data"]["relay.yaml"]
    (file := tmp_path / "relay.yaml").write_text(text)
    assert load_config(file, None).node.workers == expected
    assert ("workers" in text) == (workers != 1)


@pytest.mark.parametrize(("keys", "expected"), [({}, False), ({"required_at_start": None}, "absent")])
def test_a_pod_starts_without_its_store_unless_the_key_is_taken_out_for_release_1(keys, expected):
    text = render(values_of("s3", config={"store": keys}))["ConfigMap", "pq-sharedpq"]["data"]["relay.yaml"]
    assert yaml.safe_load(text)["store"].get("required_at_start", "absent") == expected


def test_secrets_are_mounted_as_folders_so_that_a_rotation_reaches_the_pod():
    pod = pod_of(render(values_of("s3", secretFiles=["logs", "tls.example"])))
    mounts = {mount["name"]: mount for mount in pod["containers"][0]["volumeMounts"]}
    found = {x["secret"]["secretName"]: mounts[x["name"]]["mountPath"] for x in pod["volumes"] if "secret" in x}
    assert found == {"logs": "/run/secrets/logs", "tls.example": "/run/secrets/tls.example"}
    assert not any("subPath" in mount for mount in mounts.values())


def test_the_backlog_scales_the_fleet_only_if_asked():
    def triggers(**keda):
        objects = render(values_of("s3", keda={"enabled": True, "prometheusAddress": "http://p"} | keda))
        return {x["name"]: x["metadata"] for x in objects["ScaledObject", "pq-sharedpq"]["spec"]["triggers"]}

    assert triggers().keys() == {"intake"}
    drain = triggers(backlogBytesPerPod=500_000_000)["drain"]
    assert drain["threshold"] == "500000000"
    assert drain["query"].count('{job="pq-sharedpq-admin",namespace="logs"}') == 3


def test_each_source_gets_a_port():
    ports = render(values_of("nfs"))["Service", "pq-sharedpq"]["spec"]["ports"]
    assert {(x["port"], x["protocol"]) for x in ports} == {(8080, "TCP"), (5514, "TCP"), (5514, "UDP")}
    pull = {"sources": {"in": {"type": "amqp", "url": "amqp://mq", "queue_name": "logs"}}}
    pull["sources"] |= {kind: {"type": kind} for kind in ("kafka", "sqs", "s3", "my-feed")}
    pull["sources"]["own"] = {"type": "mypackage:Feed", "listen": "whatever it likes"}
    assert ("Service", "pq-sharedpq") not in render(values_of("s3", config=pull))


def test_the_migration_job_moves_a_backlog(processes, tmp_path):
    objects = render(values_of("nfs", migration={"enabled": True, "existingClaim": "old", "directory": "pq"}))

    def here(text):
        for mount in ("/old/", "/data/", "/etc/sharedpq/"):
            text = text.replace(mount, f"{tmp_path}{mount}")
        return text

    (config := tmp_path / "etc/sharedpq/migration.yaml").parent.mkdir(parents=True)
    config.write_text(here(objects["ConfigMap", "pq-sharedpq"]["data"]["migration.yaml"]))
    [container] = pod_of(objects, "Job", "pq-sharedpq-migrate-1")["containers"]
    assert {"/old", "/data"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
    processes.run("put", "logs", "--store", tmp_path / "old/pq", stdin=b"kept\n")
    processes.run(*map(here, container["args"]))
    assert "kept" in processes.run("peek", "logs", "--store", tmp_path / "data/sharedpq").stdout


def test_a_long_release_name_still_gives_valid_names():
    names = [name for release in ("a" * 53, "a" * 52 + "b") for _, name in render(values_of("nfs"), release)]
    assert max(map(len, names)) <= 63
    assert not set(names[: len(names) // 2]) & set(names[len(names) // 2 :])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (NO_STORE, "the pod's own disk"),
        ({"store": {"url": "/tmp/pq"}}, "the pod's own disk"),
        ({"store": {"url": "FILE:///tmp/pq"}}, "the pod's own disk"),
        ({"store": {"url": "", "allowPodDisk": True}, "scanner": {"enabled": True}}, "need a shared store"),
        ({"config": {"store": {"url": "./pq"}}}, "config.store.url is set by the chart; use store.url"),
        ({"config": {"node": {"id": "same"}}}, "config.node.id is set by the chart"),
        ({"store": {"volume": {"existingClaim": "mine"}}}, "set only one"),
        ({"store": {"volume": {"nfs": {"mountOptions": ["soft"]}}}}, "soft is unsafe"),
        ({"config": {"destinations": None}}, "needs a destination"),
        ({"config": {"sources": {"in": {"type": "tcp", "listen": "127.0.0.1:1"}}}}, "every interface"),
        ({"config": {"sources": {"in": {"type": "tcp", "listen": ":9477"}}}}, "the admin port has port 9477"),
        ({"keda": {"enabled": True, "prometheusAddress": "http://p", "minReplicas": 0}}, "needs scanner.enabled"),
        ({"migration": {"enabled": True}}, "migration.url"),
        ({"workers": 0}, "workers"),
        ({"config": {"node": {"workers": 2}}}, "config.node.workers is set by the chart; use workers"),
        ({"keda": {"backlogBytesPerPod": 1}}, "needs keda.enabled"),
        ({"replicas": -1}, "replicas"),
        ({"replicaCount": 3}, "replicaCount"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(changes, problem):
    with pytest.raises(Failed, match=problem):
        render(values_of("s3", **changes))


def test_the_pods_own_disk_is_allowed_if_it_is_meant():
    pod = pod_of(render(values_of("s3", store={"url": "", "allowPodDisk": True})))
    assert {"name": "store", "emptyDir": {}} in pod["volumes"]


def test_the_schema_and_the_defaults_have_the_same_keys():
    def compare(schema, values):
        assert schema["properties"].keys() - {"global"} == values.keys()
        for key, inner in schema["properties"].items():
            if "properties" in inner and key not in ("config", "probes"):
                compare(inner, values[key])

    compare(*(yaml.safe_load((CHART / name).read_text()) for name in ("values.schema.json", "values.yaml")))


def test_the_manuals_values_install(processes, tmp_path):
    manual = (CHART.parents[2] / "docs/kubernetes.md").read_text()
    values = yaml.safe_load(manual.partition("# values.yaml")[2].partition("```")[0])
    text = render(values)["ConfigMap", "pq-sharedpq"]["data"]["relay.yaml"]
    (tmp_path / "token").write_text("example")
    (file := tmp_path / "relay.yaml").write_text(
        text.replace(f"/run/secrets/{values['secretFiles'][0]}", str(tmp_path))
    )
    assert "is valid" in processes.run("check", "--offline", "--config", file).stdout
