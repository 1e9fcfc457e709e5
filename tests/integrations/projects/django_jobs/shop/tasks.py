"""No module imports this one at its top."""

from .models import Row
from .queue import tasks


@tasks.job
def finds(row_id):
    return Row.objects.filter(id=row_id).exists()
