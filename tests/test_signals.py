"""Where a Ctrl-C may interrupt."""

import itertools
import signal
import sys
import threading

import pytest

from vramgov._signals import interruptible, is_interruptible, uninterruptible


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_it_is_held_until_the_outermost_scope_ends():
    done = []
    with pytest.raises(KeyboardInterrupt), uninterruptible():
        with uninterruptible():
            ctrl_c()
        done.append("all")
    assert done == ["all"]


def test_it_is_held_until_an_interruptible_part_begins_or_goes_on():
    with uninterruptible():
        ctrl_c()
        with pytest.raises(KeyboardInterrupt), interruptible():
            pytest.fail("the part has begun")
        assert not is_interruptible()
        with interruptible():
            with pytest.raises(KeyboardInterrupt), uninterruptible():
                ctrl_c()
                assert not is_interruptible()
            assert is_interruptible()


def test_a_second_one_is_not_held():
    with uninterruptible():
        ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()


def test_the_users_handler_gets_it_once_and_one_set_meanwhile_stays():
    calls = []
    signal.signal(signal.SIGINT, lambda number, _: calls.append(number))
    with uninterruptible():
        ctrl_c()
        assert not calls
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert calls == [signal.SIGINT]


def test_another_threads_scope_does_not_count():
    seen = []

    def work():
        with uninterruptible(), interruptible():
            seen.append(is_interruptible())

    with uninterruptible():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert seen == [False]


def test_at_any_instruction_it_arrives_once_and_leaves_nothing_behind():
    def step():
        with uninterruptible():
            with interruptible(), uninterruptible():
                is_interruptible()
            with interruptible():
                is_interruptible()

    for moment in itertools.count():
        countdown = itertools.count(moment, -1)

        def trace(frame, event, _, countdown=countdown):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(countdown) == 0:
                ctrl_c()
            return trace

        tracer = sys.gettrace()
        try:
            sys.settrace(trace)
            step()
        except KeyboardInterrupt:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, moment
            with interruptible():
                assert not is_interruptible(), moment  # no scope is still open
        else:
            break
        finally:
            sys.settrace(tracer)
    assert next(countdown) >= 0 and moment > 100  # the last run ended before its moment
