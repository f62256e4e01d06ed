"""`python -m tests.platforms macos|windows COMMAND...` runs a command on that simulated system."""

import os
import sys

from tests.platforms.commands import environment

os.execvpe(sys.argv[2], sys.argv[2:], environment(sys.argv[1]))
