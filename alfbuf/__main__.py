"""``python -m alfbuf``."""

import sys

from alfbuf.cli import main

if __name__ == "__main__":
    sys.exit(main())
