from django.contrib.auth.models import User
from django.db import IntegrityError, transaction
from django.db.models import Count, Exists, F, OuterRef, Subquery, Sum, Window
from django.db.models.functions import Rank, TruncYear
from django.test import TestCase, TransactionTestCase

from library.models import Author, Book


class Queries(TestCase):
    @classmethod
    def setUpTestData(cls):
        keats = Author.objects.create(name="Keats", details={"born": 1795})
        woolf = Author.objects.create(name="Woolf")
        titles = [(keats, "Odes", 9), (woolf, "Waves", 7), (woolf, "Orlando", 8)]
        books = Book.objects.bulk_create(Book(author=a, title=t, price=p, tags=[t[0]]) for a, t, p in titles)
        books[0].readers.add(User.objects.create(username="ada"))

    def names(self, authors):
        return list(authors.order_by("name").values_list("name", flat=True))

    def test_filters(self):
        self.assertEqual(self.names(Author.objects.filter(details__born__lt=1800)), ["Keats"])
        self.assertEqual(self.names(Author.objects.filter(books__title__icontains="AVE")), ["Woolf"])
        self.assertEqual(self.names(Author.objects.filter(books__tags__contains=["W"])), ["Woolf"])
        unread = Book.objects.filter(author=OuterRef("pk"), readers=None)
        self.assertEqual(self.names(Author.objects.filter(~Exists(unread))), ["Keats"])

    def test_annotations(self):
        dearest = Book.objects.filter(author=OuterRef("pk")).order_by("-price").values("title")[:1]
        authors = Author.objects.annotate(total=Sum("books__price"), best=Subquery(dearest)).order_by("name")
        self.assertEqual([(a.total, a.best) for a in authors], [(9, "Odes"), (15, "Orlando")])
        ranked = Book.objects.annotate(rank=Window(Rank(), order_by="price")).order_by("title")
        self.assertEqual([book.rank for book in ranked], [3, 2, 1])
        years = Book.objects.annotate(year=TruncYear("added")).values("year").annotate(count=Count("*"))
        self.assertEqual([year["count"] for year in years], [3])

    def test_changes(self):
        again = [Author(name="Keats", details={"born": 0}), Author(name="Eliot")]
        Author.objects.bulk_create(
            again, update_conflicts=True, unique_fields=["name"], update_fields=["details"]
        )
        self.assertEqual(Author.objects.select_for_update().get(name="Keats").details, {"born": 0})
        self.assertEqual(Book.objects.filter(author__name="Woolf").update(copies=F("copies") + 2), 2)
        with self.assertRaises(IntegrityError), transaction.atomic():
            Book.objects.update(copies=-1)
        Author.objects.get(name="Keats").delete()
        self.assertEqual([book.copies for book in Book.objects.iterator(chunk_size=1)], [3, 3])


class Commits(TransactionTestCase):
    reset_sequences = True

    def test_foreign_keys_are_checked_at_the_commit(self):
        with transaction.atomic():
            Book.objects.create(author_id=1, title="Early", price=1)
            self.assertEqual(Author.objects.create(name="Late").id, 1)
        with self.assertRaises(IntegrityError), transaction.atomic():
            Book.objects.create(author_id=2, title="Orphan", price=1)
