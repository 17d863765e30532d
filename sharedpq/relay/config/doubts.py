"""What is valid in a configuration's conditions and templates, and is probably a mistake."""

from collections.abc import Iterator

from sharedpq.contracts.destination import DestinationSettings
from sharedpq.relay.config.model import Config
from sharedpq.routing.conditions import Choices
from sharedpq.routing.rules import may_leave_events
from sharedpq.routing.slips import condition_slips
from sharedpq.routing.templates import Template

KNOWN_BY = {
    "$index": ("elasticsearch", "splunk_hec"),
    "$tag": ("fluent",),
    "$labels": ("loki",),
    "$topic": ("kafka",),
    "$key": ("kafka", "s3"),
    "$tenant": ("loki",),
    "$metadata": ("loki", "fluent", "splunk_hec"),
}


def routing_slips(config: Config) -> Iterator[str]:
    for name, destination in config.destinations.items():
        for key, text in destination.templates.items():
            yield from (f"destinations.{name}.{key}: {slip}" for slip in Template(text).slips())
        for key, condition in ("when", destination.when), ("unless", destination.unless):
            yield from (f"destinations.{name}.{key}.{x}" for x in (condition_slips(condition) if condition else ()))


def routing_gaps(config: Config) -> Iterator[str]:
    """These may well be meant, so only `check` tells of them."""
    for source in config.sources:
        rules = {name: config.destinations[name].rule for name in config.destinations_of(source)}
        if rules and may_leave_events(list(rules.values())):
            yield (
                f"events of source {source} that no destination's condition takes are dropped, with the reason "
                "no_route; unless that is meant, give a destination otherwise: true and no unless"
            )
        if not any(rule.when for rule in rules.values()) and len(rules) > 1:
            for name in (name for name, rule in rules.items() if rule.otherwise):
                yield f"destination {name} has otherwise, but no other destination of source {source} has a when"
    for name, destination in config.destinations.items():
        if "when" in destination.model_fields_set and not (destination.when or destination.otherwise):
            yield f"destinations.{name}.when is empty, so it leaves out no event"
        types = {key: source.type for key, source in config.sources.items() if name in config.destinations_of(key)}
        yield from (f"destination {name} {doubt}" for doubt in (_unknown_to(types, destination) if types else ()))


def _unknown_to(types: dict[str, str], destination: DestinationSettings) -> Iterator[str]:
    """`types` has the type of each source that feeds the destination."""
    conditions = filter(None, (destination.when, destination.unless))
    tests: list[Choices] = [x for condition in conditions for each in condition.alternatives for x in each]
    fields = [x.field for x in tests] + [x for text in destination.templates.values() for x in Template(text).fields]
    for field in sorted({field.partition(".")[0] for field in fields} & KNOWN_BY.keys()):
        if not set(KNOWN_BY[field]) & set(types.values()):
            yield f"uses {field}, which only sources of type {' or '.join(KNOWN_BY[field])} give, and has none"
    for test in tests:
        for wanted in sorted(test.texts - types.keys()) if test.field == "$source" and not test.globs else ():
            yield f"asks for the $source {wanted!r}, but its sources are named {', '.join(types)}"
