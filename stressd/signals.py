"""Holds a stop signal that comes during start-up until the supervisor can act on it.

Dying there would leave an earlier run's report standing.
"""

import signal

held: list[int] = []


def stop_signals() -> list[signal.Signals]:
    # nohup sets SIGHUP to be ignored, and it must stay so.
    hang_up = signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hang_up]


def hold() -> None:
    def handle(number: int, _frame: object) -> None:
        if len(held) > 1:  # one key press can arrive twice; a third means that we are stuck
            raise KeyboardInterrupt
        held.append(number)

    for number in stop_signals():
        signal.signal(number, handle)
