"""Run a command on the stand-in GPU."""

import argparse
import os

from ._environment import with_standin


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.standin", description=__doc__)
    parser.add_argument("--device", dest="devices", help="T4, A100, L4 or H100, or a comma list")
    parser.add_argument("--memory-bytes", type=int, help="each device's memory")
    parser.add_argument("--l2-bytes", type=int, help="the L2 size reported; 0 for the real model's")
    parser.add_argument("--order", choices=["forward", "reverse"], help="the order threads run in")
    parser.add_argument("--races", action=argparse.BooleanOptionalAction, help="find races")
    parser.add_argument("--idle", action="store_true", default=None, help="run no kernel")
    parser.add_argument("--host-launch-us", type=float, help="the host's cost of a launch")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = {
        name: value for name, value in vars(parser.parse_args()).items() if value is not None
    }
    if not (command := options.pop("command")):
        parser.error("no command given")
    try:
        os.execvpe(command[0], command, with_standin(options))
    except OSError as error:
        parser.error(f"cannot run {command[0]}: {error.strerror}")


main()
