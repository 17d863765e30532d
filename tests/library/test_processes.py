"""The library across exits, kills, signals and forks."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest

import sharedpq
from sharedpq._library.portal import Portal
from tests.support.processes import child_environment


def run(path, code):
    script = "import os, signal, sys, sharedpq\nnode = sharedpq.open(sys.argv[1], node='a')\nqueue = node.queue('q')\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script + textwrap.dedent(code), path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, process_group=0, env=child_environment())


def backlog(path, count):
    events = []
    with sharedpq.open(path, node="a") as node:
        while batch := node.queue("q").get(timeout=20 if len(events) < count else 0):
            events += [event.data for event in batch]
            batch.ack()
    return events


def test_a_program_that_forgets_to_close_still_flushes(path):
    done = run(path, "queue.put(b'buffered', wait=False)")
    assert (done.returncode, done.stderr) == (0, "")
    assert list((path / "nodes").iterdir()) == []
    assert backlog(path, 1) == [b"buffered"]


def test_a_kill_loses_neither_stored_events_nor_an_open_batch(path):
    code = """
        queue.put_many([b'one', b'two'])
        assert queue.get(1, timeout=20)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run(path, code).returncode == -signal.SIGKILL
    assert backlog(path, 2) == [b"one", b"two"]


def test_an_interrupted_get_leaves_the_queue_usable(path):
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            queue.get()
        except KeyboardInterrupt:
            queue.put(b'after')
            print(queue.get(timeout=20)[0].data)
    """
    done = run(path, code)
    assert (done.stdout, done.stderr) == ("b'after'\n", "")


def test_ctrl_c_just_after_a_batch_was_taken_leaves_it_to_the_next_get(path):
    code = """
        from sharedpq._library import portal

        def interrupted(call, result=portal._Call.result):
            portal._Call.result = result
            result(call)
            raise KeyboardInterrupt

        queue = node.queue('strict', max_attempts=1)
        queue.put(b'taken')
        portal._Call.result = interrupted
        try:
            queue.get()
        except KeyboardInterrupt:
            print(queue.get(timeout=20)[0].data)
    """
    done = run(path, code)
    assert (done.stdout, done.stderr) == ("b'taken'\n", "")


def test_ctrl_c_while_a_batch_is_being_decided_leaves_it_to_the_next_get(node, monkeypatch):
    queue, send = node.queue("q", max_attempts=1), Portal.send

    def interrupted(portal, callback):
        monkeypatch.setattr(Portal, "send", send)
        raise KeyboardInterrupt

    queue.put(b"taken")
    for method, *arguments in [
        ["ack"],
        ["nack"],
        ["reject", "why"],
        ["__exit__", None, None, None],
        ["__exit__", ValueError, ValueError(), None],
    ]:
        batch = queue.get(timeout=5)
        assert batch, method
        monkeypatch.setattr(Portal, "send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            getattr(batch, method)(*arguments)
    assert queue.get(timeout=5)[0].data == b"taken"


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_inside_a_with_neither_finishes_the_events_nor_counts_as_an_attempt(node, interrupt):
    (queue := node.queue("q", max_attempts=1)).put(b"taken")
    with pytest.raises(interrupt), queue.get(timeout=20):
        raise interrupt
    assert [event.data for event in queue.get(timeout=5)] == [b"taken"]


def test_a_calls_task_is_not_freed_in_the_callers_thread(node):
    """That would run asyncio's weak reference callback there, and Python ignores a Ctrl-C that lands in one."""
    freed_in = []

    async def work():
        weakref.finalize(asyncio.current_task(), lambda: freed_in.append(threading.current_thread().name))

    for _ in range(50):
        node._here().portal.call(work)
    assert set(freed_in) == {"sharedpq"}


def test_a_node_with_a_default_id_opens_again_in_each_child_with_its_queues_options(path):
    code = """
        import threading
        node.close()
        os.chdir(sys.argv[1])
        node = sharedpq.open('.')
        queue = node.queue('q', max_size=1, when_full='drop_new')
        os.chdir('/')
        queue.put(b'parent', wait=False)
        here, there = os.pipe()
        for number in range(2):
            if not os.fork():
                threads = [threading.Thread(target=queue.put, args=[b'child %d' % number]) for _ in range(4)]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                print(node.id, node.queue('q').put(b'dropped'), flush=True)
                os.write(there, b'x')
                signal.pause()
        [os.read(here, 1) for _ in range(2)]
        print(node.id, len(os.listdir(sys.argv[1] + '/nodes')), flush=True)
        node.close()
        os.killpg(0, signal.SIGKILL)
    """
    *children, parent = [line.split() for line in run(path, code).stdout.splitlines()]
    assert len({parent[0], *(id for id, _ in children)}) == int(parent[1]) == 3
    assert [stored for _, stored in children] == ["False", "False"]
    assert sorted(backlog(path, 3)) == [b"child 0", b"child 1", b"parent"]


def test_a_signal_handler_may_close_the_node(path):
    code = """
        signal.signal(signal.SIGALRM, lambda *_: node.close())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            queue.get()
        except sharedpq.Closed:
            print('closed')
    """
    done = run(path, code)
    assert (done.stdout, done.stderr) == ("closed\n", "")


def test_a_forked_child_is_told_to_open_its_own_node_if_the_parents_has_a_chosen_id(path):
    code = """
        queue.put(b'parent before')
        if not os.fork():
            try:
                queue.put(b'never')
            except sharedpq.Error as error:
                print(error)
            node.close()
            with sharedpq.open(sys.argv[1], node='child') as own:
                own.queue('q').put(b'child')
            sys.exit()
        assert os.wait()[1] == 0
        assert len(os.listdir(sys.argv[1] + '/nodes')) == 1
        queue.put(b'parent after')
    """
    done = run(path, code)
    assert (done.returncode, done.stderr) == (0, "")
    assert "opened before a fork" in done.stdout
    assert sorted(backlog(path, 3)) == [b"child", b"parent after", b"parent before"]
