//! A scan that an index narrows gives the rows that a whole scan gives.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::harness::Member;

const ROWS: u32 = 12_000;
/// Each column, how many values it has, and the value numbered `#`.
const COLUMNS: [(&str, u32, &str); 7] = [
    ("shop", 400, "#"),
    ("id", ROWS, "#"),
    ("code", 900, "nullif('c' || #, 'c7')"),
    ("day", 300, "DATE '2020-01-01' + #"),
    ("weight", 500, "(# - 250) * -0.5::float8"),
    ("amount", 700, "# / 4.0"),
    ("price", 800, "(# / 10.0)::numeric(6, 1)"),
];

fn condition(random: &mut StdRng) -> String {
    let (name, count, spelling) = *COLUMNS.choose(random).unwrap();
    let near = random.random_range(0..count);
    let mut value = |number: u32| spelling.replace('#', &(number + random.random_range(0..2)).to_string());
    let choices = [
        format!("{name} = {}", value(near)),
        format!("{name} IN ({}, {}, {}, {})", value(near), value(near), value(near / 2), value(6)),
        format!("({name} = {} OR {name} IS NULL)", value(near)),
        format!("{name} BETWEEN {} AND {}", value(near), value(near + 3)),
        format!("{} < {name} AND {name} < {}", value(near), value(near + 5)),
        format!("{name} <= {}", value(near / 20)),
        format!("{name} > {}", value(count - near / 20)),
    ];
    choices.choose(random).unwrap().clone()
}

#[tokio::test]
async fn narrowed_scans_agree_with_whole_ones() {
    let mut member = Member::new("a", None);
    let mut command = member.command();
    command.args(["--partitions", "3"]);
    member.start_with(command).await;
    let session = member.connect().await;
    let values = COLUMNS.map(|(name, count, spelling)| {
        format!("{} AS {name}", spelling.replace('#', &format!("(n % {count})")))
    });
    let changes = |table: &str| {
        format!(
            "DELETE FROM {table} WHERE id % 7 = 0; UPDATE {table} SET day = day + 1, code = 'c1' WHERE id % 11 = 0"
        )
    };
    session
        .run(&format!(
            "CREATE TABLE plain AS SELECT {} FROM generate_series(1, {ROWS}) AS n;
             CREATE TABLE stock WITH (affinity = 'shop') AS SELECT * FROM plain;
             ALTER TABLE stock ADD PRIMARY KEY (id, shop);
             CREATE INDEX ON stock (code, day); CREATE INDEX ON stock (day); CREATE INDEX ON stock (weight);
             CREATE INDEX ON stock (amount); CREATE UNIQUE INDEX ON stock (price, id)",
            values.join(", ")
        ))
        .await;
    for (condition, index) in
        [("code = 'c1' AND day > '2020-02-01'", "stock_code_day_idx"), ("id < 9", "stock_pkey")]
    {
        let plan = session.rows(&format!("EXPLAIN SELECT * FROM stock WHERE {condition}")).await.join("\n");
        assert!(plan.contains(&format!("Scan stock by index {index}:")), "{plan}");
    }

    let (mut random, mut found) = (StdRng::seed_from_u64(3), 0);
    // On fresh rows, then on a transaction's own changes, then on committed ones.
    for step in [
        "SELECT 1".to_owned(),
        format!("BEGIN; {}; {}", changes("plain"), changes("stock")),
        "COMMIT".to_owned(),
    ] {
        session.run(&step).await;
        for _ in 0..60 {
            let terms: Vec<_> = (0..random.random_range(1..=2)).map(|_| condition(&mut random)).collect();
            let query = |table| {
                format!(
                    "SELECT shop, count(*), sum(id) FROM {table} WHERE {} GROUP BY 1 ORDER BY 1",
                    terms.join(" AND ")
                )
            };
            let rows = session.rows(&query("stock")).await;
            assert_eq!(rows, session.rows(&query("plain")).await, "{terms:?}");
            found += usize::from(!rows.is_empty());
        }
    }
    assert!(found > 60, "only {found} conditions matched a row");
}
