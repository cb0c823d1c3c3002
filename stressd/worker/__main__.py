"""A worker's first moments. Only the supervisor runs this."""

import faulthandler
import os
import signal

# Terminals and schedulers signal the whole process group. Stopping is the supervisor's decision.
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
faulthandler.enable(all_threads=False)

# Keep the pipe to the supervisor clear of whatever a library or workload prints.
_pipe = os.dup(1)
os.dup2(2, 1)

from stressd.worker.main import main  # noqa: E402

main(_pipe)
