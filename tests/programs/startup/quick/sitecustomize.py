"""Every process that the tests start runs this first.

Most of those processes spend their short lives importing torch and Ray, which makes many objects
and no garbage. Collecting less often, and not at all at the exit, saves part of that time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
