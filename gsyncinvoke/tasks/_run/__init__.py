"""The processes that run tasks: the dispatcher, the runners and their workers."""
