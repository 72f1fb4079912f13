import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loops.runtime.signals import STOP_SIGNALS, Interrupted, StopSignal


def handlers():
    return [signal.getsignal(number) for number in STOP_SIGNALS]


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGUSR1, 128 + signal.SIGUSR1)],
)
def test_a_signal_sets_the_flag_and_exit_raises_with_its_status(number, status):
    before = handlers()
    with pytest.raises(Interrupted) as caught, StopSignal() as stop:
        assert not stop.requested
        signal.raise_signal(number)
        assert stop.requested
        stop.exit()
    assert caught.value.code == pickle.loads(pickle.dumps(caught.value)).code == status
    assert isinstance(caught.value, SystemExit) and not isinstance(caught.value, Exception)
    assert handlers() == before


def test_only_a_second_sigint_stops_at_once():
    with StopSignal() as stop:
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        assert stop.received == signal.SIGTERM
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_signal_after_the_last_look_is_not_lost():
    with pytest.raises(Interrupted, match="SIGTERM"), StopSignal() as stop:
        assert not stop.requested
        signal.raise_signal(signal.SIGTERM)


def test_off_the_main_thread_no_handler_is_set_and_a_request_still_works():
    def inside():
        with StopSignal() as stop:
            stop.request()
            return handlers(), stop.requested

    with ThreadPoolExecutor() as pool:
        assert pool.submit(inside).result() == (handlers(), True)


def test_a_forked_child_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def wait():
        ready.set()
        while True:
            threading.Event().wait(0.05)

    with StopSignal() as stop:
        child = context.Process(target=wait)
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        assert (child.exitcode, stop.requested) == (-signal.SIGTERM, False)


def test_exit_without_a_request_is_a_mistake():
    with pytest.raises(RuntimeError, match="No stop was requested"):
        StopSignal().exit()
