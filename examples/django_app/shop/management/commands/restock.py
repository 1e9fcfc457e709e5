from django.core.management import BaseCommand
from shop.pools import shop

import gsyncinvoke


class Command(BaseCommand):
    help = "Put ten of each product in stock."

    def add_arguments(self, parser):
        parser.add_argument("names", nargs="+")

    def handle(self, names, **options):
        # Workers of its own. To use those of the running server, write gsyncinvoke.connect().
        with gsyncinvoke.serving("shop.pools", run_tasks=False):
            for name in names:
                shop.invoke().restock(name, 10)
