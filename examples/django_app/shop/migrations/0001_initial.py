from django.db import migrations, models

# ruff: noqa: RUF012


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Product",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=80, unique=True)),
                ("cents", models.PositiveIntegerField(default=100)),
                ("stock", models.PositiveIntegerField(default=0)),
            ],
        ),
    ]
