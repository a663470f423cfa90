"""What is raised while the planner logs or warns reaches the program."""

import concurrent.futures
import gc
import logging
import warnings

import pytest
import torch
from commands import python

import clearhead

SWAPPED = torch.zeros(2048, 1, 1, 8)  # it earns a warning


def attend(q=SWAPPED, **options):
    return clearhead.attention(q, q, q, layout="bshd", causal=True, **options)


@pytest.fixture(params=["log", "warning"])
def raise_in_callback(request, monkeypatch, caplog):
    def arm(exception):
        def fail(*arguments, **keywords):
            raise exception

        if request.param == "log":
            monkeypatch.setattr(logging.getLogger("clearhead"), "handle", fail)
            warnings.simplefilter("ignore")
        else:
            monkeypatch.setattr(warnings, "showwarning", fail)
            warnings.simplefilter("always")
        torch.ops.clearhead._forget()

    gc.disable()  # Python drops any exception, a signal's too, that arrives during a callback of the collector
    with caplog.at_level(logging.INFO, "clearhead"), warnings.catch_warnings():
        yield arm
    gc.enable()


@pytest.mark.parametrize("exception", [KeyboardInterrupt(), SystemExit(7), TimeoutError("late")], ids=repr)
@pytest.mark.parametrize("way", ["direct", "recorded", "general", "compiled"])
def test_the_very_exception_is_raised(way, exception, raise_in_callback):
    function = torch.compile(attend, fullgraph=True, backend="eager") if way == "compiled" else attend
    q = SWAPPED.clone().requires_grad_(way == "recorded")
    with warnings.catch_warnings(action="ignore"):
        function(q, return_lse=way == "general")
    raise_in_callback(exception)
    with pytest.raises(type(exception)) as raised:
        function(q, return_lse=way == "general")
    assert raised.value is exception


def test_the_log_names_the_kernels(caplog):
    torch.ops.clearhead._forget()
    with caplog.at_level(logging.INFO, "clearhead"):
        for training in (True, False):
            attend(torch.zeros(1, 4, 1, 8, requires_grad=training), backend="reference", dropout=0.1)
    endings = [message.splitlines()[0].partition("; kernels: ")[2] for message in caplog.messages]
    assert endings == ["forward reference, backward reference", "forward reference, backward none"]


def test_an_error_on_another_thread_stays_there(raise_in_callback):
    raise_in_callback(OSError("the disk is full"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert "OSError: the disk is full" in str(pool.submit(attend).exception())


# The signal arrives while C++ runs, so Python handles it on entering the callback, before any line of it.
SIGNALLED = """
import signal, sys, torch, clearhead
signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(7))
q = torch.zeros(1, 1024, 1, 64)
clearhead.attention(q, q, q, layout="bshd", causal=True)
signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
clearhead.attention(q, q, q, layout="bshd", backend="reference")
print("The program went on.")
"""


def test_a_signal_during_the_first_call_of_a_plan_stops_the_program():
    finished = python("-c", SIGNALLED)
    assert (finished.returncode, finished.stdout) == (7, "")
