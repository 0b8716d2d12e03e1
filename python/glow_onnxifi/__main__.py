"""The `glow-onnxifi` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python would hold back an interrupt until the command is over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["glow-onnxifi", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
