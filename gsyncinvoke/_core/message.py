"""What a caller asks a worker to run."""

from typing import Any

# The action; the target (None: the driver's method of that name; a string: a function's
# "module:name"; else the function); the arguments; the keyword arguments; and one value for each
# of the pool's integrations.
Message = tuple[str, Any, tuple[Any, ...], dict[str, Any], tuple[Any, ...]]
# A message before its integrations have run.
Invocation = tuple[str, Any, tuple[Any, ...], dict[str, Any]]

# The action that opens a session.
SESSION = "<session>"
# The target of a batch, whose arguments are the pickled messages of its callers.
BATCH = ...
