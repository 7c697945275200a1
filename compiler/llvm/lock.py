"""The one lock around compiling. It is held across `fork`, so that no child inherits it taken."""

import os
import threading

COMPILING = threading.RLock()
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)
