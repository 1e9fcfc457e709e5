from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=80, unique=True)
    cents = models.PositiveIntegerField(default=100)
    stock = models.PositiveIntegerField(default=0)
