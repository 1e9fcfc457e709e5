"""Spares each gunicorn process a third of a second.

gevent looks for plug-ins 25 times while it patches, and each time reads the entry points of every
installed package. The tests have over a hundred installed, so here they are read once.
"""

import sys

if any("gunicorn" in each for each in sys.orig_argv[1:3]):
    import functools
    from importlib import metadata

    read_all = functools.cache(metadata.entry_points)
    metadata.entry_points = lambda **wanted: read_all().select(**wanted) if wanted else read_all()
