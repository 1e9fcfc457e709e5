"""The lock around imports that wait until gevent has patched the process.

gevent replaces the lock that Python takes for each module. Real threads that contend for that
replacement can wait for ever, so ours take turns at a real lock and never meet there.
"""

import _thread
import os

# gevent leaves this class alone. Greenlets of one thread all pass, so none can block its hub.
import_lock = _thread.RLock()
os.register_at_fork(after_in_child=import_lock._at_fork_reinit)  # type: ignore[attr-defined]
