"""`python -m shardruntime`, which is also how `torchrun -m` starts it."""

import sys

from shardruntime.cli import main

if __name__ == "__main__":
    sys.exit(main())
