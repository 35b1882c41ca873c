"""Runs a command for as long as this program's standard input stays open, which it does while its parent lives."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

STOP_SECONDS = 20


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)

    def watch() -> None:
        os.read(0, 1)
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_SECONDS)
        child.kill()

    threading.Thread(target=watch, daemon=True).start()
    status = child.wait()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)  # whatever it has left behind
    sys.exit(status)


if __name__ == "__main__":
    main()
