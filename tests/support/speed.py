"""Settings that make the tests' processes faster, and change no result."""

import os
from pathlib import Path

QUICK_STARTUP = Path(__file__).parents[1] / "programs" / "startup" / "quick"


def speed_up_processes():
    """Call this before pytest starts its workers, which then get these settings too."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ.update(
        PYTHONPATH=os.pathsep.join(dict.fromkeys([str(QUICK_STARTUP), *inherited])),
        # Ray lowers its workers' priority, and a test beside them would then starve them.
        RAY_worker_niceness="0",
    )
