"""``python -m pynlmeode``: the same as the ``pynlmeode`` command."""

import sys

from pynlmeode.cli import main

if __name__ == "__main__":
    sys.exit(main())
