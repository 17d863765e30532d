"""Debian's RabbitMQ and an epmd of its own, on loopback ports, with all their files in one folder."""

from pathlib import Path

import trustme

from tests.support.ports import free_port
from tests.support.processes import Processes, wait_until

PROGRAMS = Path("/usr/lib/rabbitmq/bin")  # Those on PATH change to the system's account and folders.
USER, PASSWORD = "courier", "s3cret-word"
MAX_MESSAGE = 300_000
CONFIG = """[{rabbit, [
    {tcp_listeners, [{"127.0.0.1", %(port)d}]},
    {ssl_listeners, [{"127.0.0.1", %(tls_port)d}]},
    {ssl_options, [{certfile, "%(pem)s"}, {keyfile, "%(pem)s"}]},
    {default_user, <<"%(user)s">>}, {default_pass, <<"%(password)s">>},
    {max_message_size, %(max_message)d},
    {channel_tick_interval, 200}
]}].
"""


class RabbitMq:
    def __init__(self, folder):
        assert PROGRAMS.exists(), "install the Debian package rabbitmq-server"
        self._processes = Processes(folder)
        self.port, tls_port, self._epmd_port, node_port, ctl_port = (free_port() for _ in range(5))
        self.url = f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/"
        self.tls_url = f"amqps://{USER}:{PASSWORD}@127.0.0.1:{tls_port}/%2F"
        self.ca, pem, authority = str(folder / "ca.pem"), folder / "server.pem", trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        values = {"port": self.port, "tls_port": tls_port, "pem": pem, "max_message": MAX_MESSAGE}
        (folder / "rabbitmq.config").write_text(CONFIG % (values | {"user": USER, "password": PASSWORD}))
        (folder / "plugins").write_text("[].\n")
        self._env = {
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(ctl_port),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(ctl_port),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.config"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "none.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_LOGS": "-",
        }
        self._server = None

    def __enter__(self):
        try:
            self._processes.spawn("epmd", "-port", self._epmd_port, "-address", "127.0.0.1")
            self.start()
        except BaseException:
            self._processes.close()
            raise
        return self

    def __exit__(self, *exception):
        self._processes.close()

    def start(self):
        server = self._server = self._processes.spawn(PROGRAMS / "rabbitmq-server", env=self._env)
        wait_until(lambda: server.code is not None or "Server startup complete" in server.stdout, "RabbitMQ", 120)
        assert server.code is None, server.stdout[-3000:] + server.stderr[-3000:]

    def kill(self):
        self._server.kill()

    def evaluate(self, erlang):
        process = self._processes.spawn(PROGRAMS / "rabbitmqctl", "eval", erlang, env=self._env)
        assert process.wait() == 0, process.stdout + process.stderr
