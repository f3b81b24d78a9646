"""The `oxteam` command."""

import signal
import sys

from oxteam import _native


def main() -> None:
    # Python's handler would only note a Ctrl-C, for code that does not run until the command ends.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["oxteam", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
