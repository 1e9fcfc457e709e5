"""A shop whose queries run in a pool. A job reorders what is sold out, and a task raises prices.

python manage.py migrate
python manage.py restock tea coffee
gunicorn -k gevent -c python:gsyncinvoke.conf mysite.wsgi
python manage.py test
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    execute_from_command_line(sys.argv)
