from django.contrib.auth.models import User
from django.contrib.postgres.fields import ArrayField
from django.db import models


class Author(models.Model):
    name = models.CharField(max_length=40, unique=True, db_comment="As on the cover")
    details = models.JSONField(default=dict)


class Book(models.Model):
    author = models.ForeignKey(Author, models.CASCADE, related_name="books")
    title = models.CharField(max_length=80, db_index=True)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    copies = models.PositiveIntegerField(db_default=1)
    added = models.DateTimeField(auto_now_add=True)
    tags = ArrayField(models.TextField(), default=list)
    readers = models.ManyToManyField(User)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["author", "title"], name="one_title_each")]
        indexes = [models.Index(fields=["-added"], name="newest_first")]
