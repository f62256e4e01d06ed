"""``python -m alfbuf``."""

import sys

from alfbuf.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main())
