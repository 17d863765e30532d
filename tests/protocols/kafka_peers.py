"""The mock cluster as the far end of the conformance suites. SIGSTOP makes it hang."""

import asyncio
import functools

from confluent_kafka import KafkaError

from sharedpq.protocols.kafka.producing import Producing
from tests.protocols import peers
from tests.protocols.conformance import SECRET, numbers_in
from tests.support.kafka import MockKafka
from tests.support.live import until
from tests.support.sources import LoneSource

# The mock has no SASL, so this login always fails.
LOGIN = {"security.protocol": "sasl_plaintext", "sasl.mechanism": "PLAIN", "sasl.username": "user"}
LOGIN |= {"sasl.password": SECRET, "debug": "conf,security,broker"}


class KafkaReceiver(peers.Peer):
    is_reached = False

    async def open(self):
        self._kafka, self._state = self.enter_context(MockKafka()), "up"
        self.keys |= {"brokers": self._kafka.brokers, "topic": self._kafka.new_topic()}

        def send(producing, attempt, send=Producing.send):
            self.is_reached = True
            send(producing, attempt)

        self.monkeypatch.setattr(Producing, "send", send)

    def secret_keys(self):
        return self.keys | {"options": LOGIN}

    def become(self, state):
        self._state = state
        self._kafka.resume()
        error = KafkaError.LEADER_NOT_AVAILABLE if state == "down" else 0
        self._kafka.call("topic_set_error", self.keys["topic"], error)
        if state == "hung":
            self._kafka.cut_off()

    @property
    def received(self):
        if (state := self._state) == "hung":
            return set()
        self.become("up")
        try:
            return numbers_in(b"".join(self._kafka.values(self.keys["topic"])))
        finally:
            self.become(state)


class KafkaSender(peers.Sender):
    """A record is acknowledged when its offset is committed. Kafka refuses nothing: what is not read waits there."""

    async def open(self):
        self._kafka, self._produced, self._is_blocked = self.enter_context(MockKafka()), 0, False
        self._topic = self._kafka.new_topic()
        self.keys |= self._kafka.source(self._topic)

    def secret_keys(self):
        return self.keys | {"options": LOGIN}

    async def connect(self, relay):
        self.relay = relay
        source = relay.source if isinstance(relay, LoneSource) else relay._sources["in"]
        await until(lambda: source._pull._problem is None)

    async def offer(self, event):
        self._kafka.produce(self._topic, [event])
        self._produced += 1
        is_committed = functools.partial(self._is_committed, self._produced)
        try:
            await until(is_committed, peers.PUSHED_BACK)
        except TimeoutError:
            return False
        return True

    def _is_committed(self, count):
        return self._kafka.committed(self._topic) >= count

    async def be_refused(self, event):
        while not self._is_blocked:
            self._is_blocked = not await self.offer(event)
        self._kafka.produce(self._topic, [event])
        await asyncio.sleep(0)

    async def hang(self):
        self._kafka.cut_off()

    async def show_secret(self):
        """Reload the source with a login, and wait until the broker has turned that down."""
        config = self.relay.config
        source = type(config.sources["in"]).parse(self.secret_keys())
        await self.relay.reload(config.model_copy(update={"sources": {"in": source}}))
        await until(lambda: KafkaError._AUTHENTICATION in self.relay._sources["in"]._reported)
        return repr(source)


RECEIVERS = {"kafka": lambda: KafkaReceiver}
SENDERS = {"kafka": functools.partial(KafkaSender, type="kafka")}
