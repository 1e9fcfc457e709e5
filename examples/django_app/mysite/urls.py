from django.urls import path
from shop import views

urlpatterns = [
    path("", views.products),
    path("buy/<name>", views.buy),
    path("prices", views.raise_prices),
    path("prices/<int:task_id>", views.progress),
]
