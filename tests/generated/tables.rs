//! Random tables. All have the same columns, and draw their keys from one domain at varying widths.
//!
//! Invariants: floats are small multiples of a quarter, so their sums are exact in any order. Only
//! `fact` has more than three rows with one key, which keeps joins small.

use std::fmt;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};

/// The seeds below this give each family a turn as the whole key, and then try composite keys.
pub const SEEDS_FOR_EVERY_KEY: u64 = FAMILIES.len() as u64 + 3;

const VALUE_COLUMNS: &str = "id BIGINT, qty INTEGER, price DOUBLE PRECISION, amount NUMERIC(12, 2), \
                             big BIGINT, tag TEXT, region SMALLINT";
pub const TAGS: [&str; 5] = ["", "tea", "jam", "é", "a tag too long to be held inline"];
/// More than 10,000 of these arrive in one load: a run longer than any batch.
const HOT_KEY_ROWS: usize = 12_000;

type Row = Vec<Option<String>>;
/// For each key column, which of its family's values it has.
type Key = Vec<Option<usize>>;

/// Types whose values can be equal to each other.
struct Family {
    types: &'static [&'static str],
    size: usize,
    /// The text of the nth value. The flag picks between spellings of equal values.
    text: fn(usize, bool) -> String,
}

const INTEGERS: Family = Family {
    types: &["SMALLINT", "INTEGER", "BIGINT"],
    size: 1500,
    text: |n, _| (n as i64 * 7 - 300).to_string(),
};

static FAMILIES: [Family; 8] = [
    Family { types: &["BIGINT"], ..INTEGERS },
    INTEGERS,
    Family {
        types: &["TEXT", "VARCHAR(40)"],
        size: 1500,
        text: |n, _| if n == 0 { String::new() } else { format!("{}{}", TAGS[n % TAGS.len()], n) },
    },
    Family {
        types: &["UUID"],
        size: 1500,
        text: |n, _| format!("{:032x}", (n as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)),
    },
    Family {
        types: &["DATE", "DATE", "TIMESTAMP"],
        size: 1500,
        text: |n, _| format!("{}-{:02}-{:02}", 1960 + n / 24, 1 + n % 12, 1 + n % 24),
    },
    Family {
        types: &["NUMERIC", "NUMERIC(10, 2)", "NUMERIC(20, 4)"],
        size: 1500,
        text: |n, padded| format!("{:.*}", if padded { 4 } else { 2 }, n as f64 / 4.0 - 2.0),
    },
    Family {
        types: &["DOUBLE PRECISION", "REAL"],
        size: 1500,
        text: |n, negated| match n {
            0 if negated => "-0".into(),
            1 => "NaN".into(),
            2 => "-Infinity".into(),
            _ => (n as f64 / if n % 2 == 0 { 4.0 } else { -4.0 }).to_string(),
        },
    },
    Family { types: &["BOOLEAN"], size: 2, text: |n, _| (n == 1).to_string() },
];

pub struct Schema {
    /// Each key column's family, and how many of its values are in use.
    domains: Vec<(&'static Family, usize)>,
    pub tables: Vec<Table>,
}

pub struct Table {
    pub name: &'static str,
    pub create_placed: String,
    pub create_keyless: String,
    unloaded: Vec<Row>,
}

impl Schema {
    pub fn random(seed: u64, rng: &mut StdRng) -> Self {
        let turn = (seed % SEEDS_FOR_EVERY_KEY) as usize;
        let first = FAMILIES.get(turn).unwrap_or_else(|| FAMILIES.choose(rng).unwrap());
        let mut domains = vec![(first, first.size.min(*[5, 300, 1500, 1500].choose(rng).unwrap()))];
        if turn >= FAMILIES.len() {
            domains[0].1 = domains[0].1.min(500);
            let second = FAMILIES.choose(rng).unwrap();
            domains.push((second, second.size.min(3)));
        }
        let mut schema = Self { domains, tables: Vec::new() };
        let keys = schema.keys("").join(", ");
        let by_key = format!("affinity = '{keys}'");

        let null_share = *[0.0, 0.05].choose(rng).unwrap();
        let mut facts: Vec<_> =
            (0..rng.random_range(500..4000)).map(|_| schema.key(null_share, rng)).collect();
        if seed.is_multiple_of(3) {
            facts.extend(vec![schema.key(null_share * 5.0, rng); HOT_KEY_ROWS]);
        }
        let primary_key = (null_share == 0.0).then(|| format!("id, {keys}"));
        schema.add("fact", facts, primary_key, &by_key, rng);

        let share = *[0.0, 0.3, 0.3, 0.9].choose(rng).unwrap();
        let mut few: Vec<_> = (0..3).flat_map(|_| schema.distinct_keys(share, rng)).collect();
        few.extend((0..if share > 0.0 { 3 } else { 0 }).map(|_| schema.key(0.8, rng)));
        schema.add("few", few, None, &format!("{by_key}, backups = 0"), rng);

        schema.add("dim", schema.distinct_keys(0.8, rng), Some(keys.clone()), "backups = 2", rng);
        schema.add("lookup", schema.distinct_keys(0.5, rng), Some(keys), "replicated = true", rng);
        schema.add("by_id", schema.distinct_keys(0.6, rng), Some("id".into()), "affinity = 'id'", rng);
        schema
    }

    /// The names of the key columns, each after `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        (0..self.domains.len()).map(|column| format!("{prefix}k{column}")).collect()
    }

    /// A quoted value for a key column.
    pub fn literal(&self, column: usize, rng: &mut StdRng) -> String {
        let (family, size) = self.domains[column];
        format!("'{}'", (family.text)(rng.random_range(0..size), rng.random()))
    }

    fn key(&self, null_share: f64, rng: &mut StdRng) -> Key {
        let value = |&(_, size): &(_, usize)| {
            Some(rng.random_range(0..size)).filter(|_| !rng.random_bool(null_share))
        };
        self.domains.iter().map(value).collect()
    }

    /// About `share` of all the keys, each once.
    fn distinct_keys(&self, share: f64, rng: &mut StdRng) -> Vec<Key> {
        let mut keys = vec![Key::new()];
        for &(_, size) in &self.domains {
            keys = keys.iter().flat_map(|key| (0..size).map(|n| [&key[..], &[Some(n)]].concat())).collect();
        }
        keys.retain(|_| rng.random_bool(share));
        keys
    }

    fn add(
        &mut self,
        name: &'static str,
        mut keys: Vec<Key>,
        primary_key: Option<String>,
        with: &str,
        rng: &mut StdRng,
    ) {
        let key_columns = self.keys("").into_iter().zip(&self.domains);
        let key_columns =
            key_columns.map(|(key, (family, _))| format!("{key} {}, ", family.types.choose(rng).unwrap()));
        let columns = key_columns.collect::<String>() + VALUE_COLUMNS;
        let constraint = primary_key.map(|key| format!(", PRIMARY KEY ({key})")).unwrap_or_default();

        keys.shuffle(rng);
        let null_share = *[0.0, 0.0, 0.1, 0.7].choose(rng).unwrap();
        let mut unloaded: Vec<_> =
            keys.iter().enumerate().map(|(id, key)| self.row(id, key, null_share, rng)).collect();
        unloaded.shuffle(rng);
        self.tables.push(Table {
            name,
            create_placed: format!("CREATE TABLE {name} ({columns}{constraint}) WITH ({with})"),
            create_keyless: format!("CREATE TABLE {name} ({columns})"),
            unloaded,
        });
    }

    fn row(&self, id: usize, key: &Key, null_share: f64, rng: &mut StdRng) -> Row {
        let keys =
            key.iter().zip(&self.domains).map(|(n, (family, _))| n.map(|n| (family.text)(n, rng.random())));
        let mut row: Row = keys.chain([Some(id.to_string())]).collect();
        let values = [
            rng.random_range(-20..200).to_string(),
            (f64::from(rng.random_range(-100..4000)) / 4.0).to_string(),
            (f64::from(rng.random_range(-1000..100_000)) / 100.0).to_string(),
            rng.random::<i64>().to_string(),
            TAGS.choose(rng).unwrap().to_string(),
            rng.random_range(0..8).to_string(),
        ];
        row.extend(values.map(|value| (!rng.random_bool(null_share)).then_some(value)));
        row
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables
            .iter()
            .try_for_each(|table| writeln!(f, "  {}", table.create_placed.replace(VALUE_COLUMNS, "...")))
    }
}

impl Table {
    pub fn rows_left(&self) -> usize {
        self.unloaded.len()
    }

    /// The next `count` rows, in COPY's text format.
    pub fn next_copy(&mut self, count: usize) -> String {
        let line = |row: Row| {
            row.iter().map(|value| value.as_deref().unwrap_or("\\N")).collect::<Vec<_>>().join("\t")
        };
        self.unloaded.drain(..count).map(|row| line(row) + "\n").collect()
    }

    pub fn next_insert(&mut self) -> Option<String> {
        let values = self
            .unloaded
            .pop()?
            .into_iter()
            .map(|value| value.map_or("NULL".into(), |text| format!("'{text}'")));
        Some(format!("INSERT INTO {} VALUES ({})", self.name, values.collect::<Vec<_>>().join(", ")))
    }
}
