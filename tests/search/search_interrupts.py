"""Pressing Ctrl-C during a call."""

import signal
import threading
import time

import pytest


def work_after_ctrl_c(call, delay):
    """Repeat `call` until Ctrl-C, and return the CPU seconds spent after it. Other programs do not add to those."""
    sent = []

    def interrupt():
        sent.append(time.process_time())
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, interrupt).start()
            while True:
                call()
    finally:
        signal.signal(signal.SIGINT, previous)
    return time.process_time() - sent[0]
