"""``python -m anynpu`` is the ``anynpu`` command."""

import sys

from anynpu._cli import main

if __name__ == "__main__":
    sys.exit(main())
