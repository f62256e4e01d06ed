"""Python imports this as it starts, if this folder is on its path."""

import os
import traceback

try:
    from tests.platforms import simulation

    simulation.start(os.environ["SIMULATED_SYSTEM"])
except BaseException:  # which Python would only print, and then go on as Linux
    traceback.print_exc()
    os._exit(1)
