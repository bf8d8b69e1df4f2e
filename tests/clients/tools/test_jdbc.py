from pathlib import Path

PROGRAM = Path(__file__).with_name("Jdbc.java")


def test_jdbc_prints_what_it_does_for_postgres(shop, empty):
    def run(described, written):
        urls = (
            f"jdbc:postgresql://{own.host}:{own.port}/{own.name}?user={own.user}&password={own.password}"
            for own in (described, written)
        )
        return described.program("java", "-cp", "/usr/share/java/postgresql.jar", PROGRAM, *urls).splitlines()

    ours = run(shop.kindred, empty.kindred)
    assert ours == run(shop.postgres, empty.postgres)
    assert "fetched 250 rows that sum to 31375" in ours
