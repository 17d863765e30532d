"""Logging through a queue: with `LoggingHandler`, and with a program's own handler that calls `put`."""

import logging
import logging.config
import subprocess
import sys
import textwrap

import pytest

import sharedpq
from tests.support import s3
from tests.support.processes import wait_until

OWN_HANDLER = """
import logging, os, sys, sharedpq

class Handler(logging.Handler):
    def emit(self, record):
        try:
            queue.put(self.format(record), timeout=20)
        except sharedpq.StoreUnavailable:
            print("unavailable")

node = sharedpq.open(sys.argv[1], node="a", heartbeat_interval=0.2, min_free_space=0)
queue = node.queue("logs")
logging.basicConfig(level=logging.DEBUG, handlers=[Handler()], format="%(message)s")
"""


def run(url, *code):
    script = "\n".join(map(textwrap.dedent, code))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, str(url)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert done.returncode == 0, done.stderr
    return done


def stored(url, count):
    events = []
    with sharedpq.open(url, node="a", min_free_space=0) as node:
        while batch := node.queue("logs").get(timeout=20 if len(events) < count else 0):
            events += [event.data.decode() for event in batch]
            batch.ack()
    return events


@pytest.fixture
def logger():
    made = logging.Logger("application")
    yield made
    for handler in made.handlers:
        handler.close()


def test_a_handler_that_puts_does_not_hang_a_close(store_url):
    """At this level botocore logs from the threads that the `put` waits for."""
    done = run(store_url, OWN_HANDLER, "logging.info('one'); node.close()")
    assert (done.stdout, done.stderr) == ("", "")
    assert "one" in (events := stored(store_url, 1)) and len(events) < 10


@pytest.mark.parametrize("call", ["open(url, options=options).close()", "send(url, 'q', [1], options=options)"])
def test_a_handler_may_be_the_first_to_use_s3(moto_endpoint, call):
    """Until then botocore is not imported, so its loggers do not exist."""
    code = f"""
        import faulthandler, logging, sys, sharedpq
        faulthandler.dump_traceback_later(20, exit=True)
        url, options = sys.argv[1], dict(endpoint_url={moto_endpoint!r})

        class Handler(logging.Handler):
            def emit(self, record):
                if record.name == "root":
                    sharedpq.{call}
                    print("returned")

        logging.basicConfig(level=logging.DEBUG, handlers=[Handler()])
        logging.info("first")
    """
    assert run(s3.fresh_url(), code).stdout == "returned\n"


def test_a_handler_that_puts_does_not_hang_in_a_store_outage(path):
    code = """
        import time
        os.rename(sys.argv[1], sys.argv[1] + '.away')
        while not node._here().node._core.heartbeat.error:
            logging.info('during')
        os.rename(sys.argv[1] + '.away', sys.argv[1])
        while node._here().node._core.heartbeat.error:
            time.sleep(0.01)
        logging.info('after')
    """
    done = run(path, OWN_HANDLER, code)
    assert "unavailable" in done.stdout and done.stderr == ""
    assert "after" in stored(path, 1)


def test_a_handler_may_open_and_close_a_node_while_dictconfig_holds_its_lock(path):
    code = """
        import logging.config, sys, sharedpq

        class Handler(logging.Handler):
            def __init__(self):
                super().__init__()
                self.node = sharedpq.open(sys.argv[1], node="a", min_free_space=0)
                self.node.queue("logs").put("opened")

            def close(self):
                self.node.close()

        for _ in range(2):
            logging.config.dictConfig({"version": 1, "handlers": {"h": {"()": Handler}}, "root": {"handlers": ["h"]}})
    """
    assert (run(path, code).stderr, stored(path, 2)) == ("", ["opened"] * 2)


def test_our_threads_never_wait_for_a_handler(path, caplog):
    with sharedpq.open(path, min_free_space=0) as node, caplog.handler.lock:
        node._here().portal.send(lambda: logging.getLogger("sharedpq").warning("from the loop"))
        assert node.queue("q").put(b"stored meanwhile")
    wait_until(lambda: "from the loop" in caplog.text, "the record")


def test_a_call_from_our_own_thread_raises_and_does_not_wait(node, queue):
    errors = []

    def call():
        for method in lambda: queue.put(b"a"), queue.flush, queue.get, node.close:
            with pytest.raises(sharedpq.Error, match="wait for itself") as raised:
                method()
            errors.append(raised.value)

    node._here().portal.send(call)
    wait_until(lambda: len(errors) == 4, "each call to end")
    assert queue.put(b"the node still works")


def test_records_are_formatted_and_durable_after_a_flush(path, logger):
    logger.addHandler(handler := sharedpq.LoggingHandler(path, "logs", "INFO", flush_interval="1h", min_free_space=0))
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    for message in "one", "two\nlines \udcff":
        logger.debug("below the level")
        logger.info(message)
        handler.flush()
    assert (handler.pending, handler.dropped) == (0, 0)
    assert stored(path, 2) == ["INFO one", "INFO two\nlines \\udcff"]


def test_a_store_that_fails_blocks_no_caller_and_what_has_no_room_is_counted(flaky, logger, caplog):
    flaky.failures = 10**9
    logger.addHandler(handler := sharedpq.LoggingHandler(flaky.url, "logs", buffer_size=100 * 54, timeout=0.2))
    for number in range(1000, 2000):
        logger.warning("%d", number)
    wait_until(lambda: "keeps its records in memory" in caplog.text, "the warning")
    handler.flush()
    assert (handler.pending, handler.dropped) == (100, 900)
    flaky.failures = 0
    wait_until(lambda: not handler.pending and "has dropped 900 records" in caplog.text, "the records to be stored")
    assert stored(flaky.url, 100) == [str(number) for number in range(1000, 1100)]


def test_a_store_that_is_down_at_the_start_is_waited_for(path, logger, caplog):
    path.write_text("a file is in the way")
    logger.addHandler(handler := sharedpq.LoggingHandler(path, "logs", min_free_space=0))
    logger.warning("early")
    wait_until(lambda: "not a directory" in caplog.text, "the warning")
    path.unlink()
    wait_until(lambda: not handler.pending, "the record to be stored")
    assert stored(path, 1) == ["early"]


def test_a_mistake_is_raised_at_once(path):
    for arguments, options in [(["ftp://a", "logs"], {}), ([path, "a/b"], {}), ([path, "logs"], {"buffer_size": 0})]:
        with pytest.raises(sharedpq.ConfigError):
            sharedpq.LoggingHandler(*arguments, **options)


START = """
import logging, logging.config, os, sys, sharedpq
handler = sharedpq.LoggingHandler(sys.argv[1], "logs", flush_interval="1h", timeout=TIMEOUT, min_free_space=0)
logging.basicConfig(level=logging.INFO, handlers=[handler], format="%(message)s")
"""


def test_an_exit_flushes_also_after_dictconfig_and_in_a_forked_child(path):
    code = """
        logging.info('first')
        logging.config.dictConfig({'version': 1, 'disable_existing_loggers': False})
        logging.info('second')
        handler.flush()
        logging.info('buffered at the fork')
        if not os.fork():
            logging.info('child')
            sys.exit()
        assert os.wait()[1] == 0
    """
    assert run(path, START.replace("TIMEOUT", "20"), code).stderr == ""
    assert sorted(stored(path, 4)) == ["buffered at the fork", "child", "first", "second"]


def test_a_multiprocessing_child_flushes_as_it_ends(path):
    code = """
        import multiprocessing
        child = multiprocessing.get_context('fork').Process(target=logging.info, args=['child'])
        child.start(), child.join()
    """
    assert run(path, START.replace("TIMEOUT", "20"), code).stderr == ""
    assert path.exists() and stored(path, 1) == ["child"]


def test_the_writer_does_not_wait_for_the_lock_that_logging_shutdown_holds(path):
    code = """
        with handler.lock:
            logging.info('x' * 17_000_000)  # The writer logs that this one is dropped.
            for message in 'one', 'two':
                logging.info(message)
                handler.flush()
            logging.shutdown()
    """
    assert "1 log record did not reach" in run(path, START.replace("TIMEOUT", "5"), code).stderr
    assert {"one", "two"} < set(stored(path, 3))


def test_an_exit_in_an_outage_ends_and_says_what_was_lost(path):
    path.write_text("a file is in the way")
    done = run(path, START.replace("TIMEOUT", "0.3"), "logging.info('lost')")
    assert "did not reach queue logs" in done.stderr and "not a directory" in done.stderr
