"""SQLAlchemy, and Alembic and pandas on top of it."""

import datetime
import enum
import uuid
from decimal import Decimal

import pandas as pd
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata, produce_migrations
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql


class Genre(enum.Enum):
    poetry = 1
    prose = 2


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "author"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str] = orm.mapped_column(sa.String(40), unique=True, comment="As on the cover")
    token: orm.Mapped[uuid.UUID] = orm.mapped_column(default=uuid.uuid4)
    since: orm.Mapped[datetime.datetime] = orm.mapped_column(server_default=sa.func.now())
    books: orm.Mapped[list["Book"]] = orm.relationship(order_by="Book.title", cascade="all, delete-orphan")


class Book(Base):
    __tablename__ = "book"
    id: orm.Mapped[int] = orm.mapped_column(sa.BigInteger, sa.Identity(), primary_key=True)
    author_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("author.id"), index=True)
    title: orm.Mapped[str] = orm.mapped_column(server_default="untitled")
    genre: orm.Mapped[Genre]
    price: orm.Mapped[Decimal] = orm.mapped_column(sa.Numeric(8, 2), sa.CheckConstraint("price >= 0"))
    tags: orm.Mapped[list[str] | None] = orm.mapped_column(postgresql.ARRAY(sa.Text))
    details: orm.Mapped[dict | None] = orm.mapped_column(postgresql.JSONB)


@pytest.fixture(params=["psycopg", "psycopg2"])
def connect(request):
    return lambda database: sa.create_engine(
        database.url(f"postgresql+{request.param}"), poolclass=sa.NullPool
    )


def reflected(engine):
    with engine.connect() as connection:
        inspector = sa.inspect(connection)
        found = {"enums": inspector.get_enums("*")}
        for schema in (None, "sales", "Audit Trail"):
            for part in ("table_names", "view_names", "sequence_names"):
                found[schema, part] = sorted(getattr(inspector, f"get_{part}")(schema))
            constraints = ("pk_constraint", "foreign_keys", "unique_constraints", "check_constraints")
            for part in ("columns", "indexes", "table_comment", *constraints):
                each = getattr(inspector, f"get_multi_{part}")(schema, kind=sa.engine.ObjectKind.ANY)
                found |= {(table, part): repr(value) for table, value in each.items()}
        return found


def test_reflection_is_that_of_postgres(connect, shop):
    assert reflected(connect(shop.kindred)) == reflected(connect(shop.postgres))


def test_the_orm_writes_reads_and_upserts(connect, empty):
    engine = connect(empty.kindred)
    Base.metadata.create_all(engine)
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        odes = Book(
            title="Odes", genre=Genre.poetry, price=Decimal("9.50"), tags=["old"], details={"pages": 80}
        )
        session.add_all([Author(name="Keats", books=[odes]), Author(name="Woolf")])
        session.commit()
        woolf = session.scalars(sa.select(Author).where(Author.name == "Woolf").with_for_update()).one()
        woolf.books += [Book(title=title, genre=Genre.prose, price=7) for title in ("Waves", "Orlando")]
        upsert = postgresql.insert(Author).values([{"name": "Keats"}, {"name": "Eliot"}])
        session.execute(upsert.on_conflict_do_update(index_elements=["name"], set_={"name": "John Keats"}))
        session.commit()

        totals = sa.select(Author.name, sa.func.sum(Book.price)).outerjoin(Author.books).group_by(Author.id)
        assert sorted(session.execute(totals)) == [("Eliot", None), ("John Keats", 9.5), ("Woolf", 14)]
        long = sa.select(Book).where(Book.details["pages"].as_integer() > 50, Book.tags.contains(["old"]))
        assert [(book.title, book.genre) for book in session.scalars(long)] == [("Odes", Genre.poetry)]
        assert [book.title for book in woolf.books] == ["Orlando", "Waves"]
        session.delete(woolf)
        assert session.scalar(sa.select(sa.func.count(Book.id))) == 1
    Base.metadata.drop_all(engine)
    assert sa.inspect(engine).get_table_names() == []


def test_alembic_finds_and_applies_the_differences(connect, empty):
    with connect(empty.kindred).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE author (id SERIAL PRIMARY KEY, name VARCHAR(20), born DATE)")
        connection.exec_driver_sql("INSERT INTO author (name) VALUES ('Keats')")
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        operations = Operations(context)
        operations.add_column("author", sa.Column("token", sa.Uuid, server_default=sa.func.gen_random_uuid()))
        steps = list(produce_migrations(context, Base.metadata).upgrade_ops.ops)
        assert steps
        while steps:
            step = steps.pop(0)
            if hasattr(step, "ops"):
                steps[:0] = step.ops
            else:
                operations.invoke(step)
        assert compare_metadata(context, Base.metadata) == []
        assert connection.scalars(sa.select(Author.name)).all() == ["Keats"]


def test_pandas_writes_and_reads_frames(connect, empty):
    engine = connect(empty.kindred)
    frame = pd.DataFrame(
        {
            "id": range(300),
            "Price": [n / 4 if n % 9 else None for n in range(300)],
            "name": [f"it's {n}" for n in range(300)],
            "at": pd.date_range("2026-01-01", periods=300, freq="h", tz="UTC", unit="us"),
            "is_even": [n % 2 == 0 for n in range(300)],
        }
    )
    frame[:100].to_sql("frame", engine, index=False)
    frame[:200].to_sql("frame", engine, index=False, if_exists="replace")
    frame[200:].to_sql("frame", engine, index=False, if_exists="append", method="multi")
    pd.testing.assert_frame_equal(pd.read_sql("SELECT * FROM frame ORDER BY id", engine), frame)
    pd.testing.assert_frame_equal(
        pd.read_sql_table("frame", engine).sort_values("id", ignore_index=True), frame
    )
