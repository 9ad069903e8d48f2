"""`python -m fxmeta`."""

import sys

from fxmeta.cli import main

if __name__ == "__main__":
    sys.exit(main())
