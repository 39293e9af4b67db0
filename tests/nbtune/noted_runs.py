"""Which process ran which config. Apart from its tests, so that a worker imports it quickly."""

import json
import os
import threading


def note_run(way):
    """Logs the run. In a worker, it then does what the file `trouble` says of this config."""
    is_here = os.environ["TEST_PROCESS"] == str(os.getpid())
    with open("runs", "a") as log:
        log.write(f"{way} {'here' if is_here else 'apart'}\n")
    with open("trouble") as file:
        trouble = None if is_here else json.load(file).get(way)
    if trouble == "crash":
        os._exit(3)
    if trouble == "hang":
        threading.Event().wait()
    if trouble == "raise":
        raise MemoryError("no room")


def runs():
    """The runs since the last look."""
    with open("runs", "r+") as log:
        found = log.read().splitlines()
        log.truncate(0)
    return found


def trouble(**ways):
    with open("trouble", "w") as file:
        json.dump(ways, file)
