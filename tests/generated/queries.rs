//! Random queries that have exactly one right answer: none can fail, and ORDER BY breaks every tie.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::tables::{Schema, TAGS};

/// In these, `@` stands for a table's alias.
const NUMBERS: &[&str] = &[
    "@.price * @.qty",
    "@.price * @.qty",
    "@.qty",
    "@.price",
    "@.amount",
    "@.big",
    "@.region",
    "@.id",
    "@.amount * @.qty",
    "@.amount::NUMERIC",
    "@.qty * @.region + 1",
    "@.price - @.qty / 2",
    "coalesce(@.qty, 0) * 2.5",
    "CASE WHEN @.tag = 'tea' THEN @.price ELSE -@.price END",
    "CASE WHEN @.region <> 0 THEN @.qty / @.region END",
];
const CONDITIONS: &[&str] = &[
    "@.qty > 100",
    "@.qty BETWEEN 0 AND 3",
    "@.qty > 1000",
    "@.price * @.qty < 20000",
    "@.amount >= 250.5",
    "@.tag LIKE '%a%'",
    "@.tag IS NULL",
    "@.region IN (1, 2, 5)",
    "@.id % 3 <> 0",
    "@.k0 IS NULL",
    "@.k0 IS NOT NULL",
];
const GROUPS: &[&str] = &["@.tag", "@.region", "@.qty % 3", "@.price > 500"];
/// The tables that have few rows for any key.
const NARROW_TABLES: &[&str] = &["dim", "dim", "dim", "few", "few", "lookup", "by_id"];

pub struct Query {
    pub sql: String,
    pub ordered: bool,
}

impl Query {
    pub fn random(schema: &Schema, rng: &mut StdRng) -> Self {
        let mut writer = Writer { schema, rng, aliases: Vec::new() };
        let (mut sql, width) = writer.select();
        let ordered = writer.chance(0.5);
        if ordered {
            sql += &writer.order_and_limit(width);
        }
        Self { sql, ordered }
    }
}

struct Writer<'a> {
    schema: &'a Schema,
    rng: &'a mut StdRng,
    /// The aliases in the FROM clause.
    aliases: Vec<&'static str>,
}

impl Writer<'_> {
    fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(self.rng).unwrap()
    }

    fn alias(&mut self) -> &'static str {
        self.aliases.choose(self.rng).unwrap()
    }

    /// One of `templates`, over any table of the FROM clause.
    fn expression(&mut self, templates: &[&'static str]) -> String {
        self.pick(templates).replace('@', self.alias())
    }

    fn keys(&self, alias: &str) -> Vec<String> {
        self.schema.keys(&format!("{alias}."))
    }

    /// A query and its number of columns.
    fn select(&mut self) -> (String, usize) {
        let mut source = format!("FROM {}", self.tables());
        let conditions: Vec<_> =
            (0..*[0, 0, 1, 1, 2].choose(self.rng).unwrap()).map(|_| self.filter()).collect();
        if !conditions.is_empty() {
            source += &format!(" WHERE {}", conditions.join(" AND "));
        }
        let mut columns = self.groups();
        let (mut before, mut after) = ("", String::new());
        match self.rng.random_range(0..12) {
            0 => columns.extend(self.aliases.iter().map(|alias| format!("{alias}.id"))),
            1 if !columns.is_empty() => before = "DISTINCT ",
            2 if !columns.is_empty() => {
                let window = format!("OVER (PARTITION BY {} ORDER BY a.id)", columns.join(", "));
                columns.extend(["a.id".into(), format!("{} {window}", self.pick(&["sum(a.qty)", "rank()"]))]);
            }
            3 if !columns.is_empty() => {
                let (operator, other) =
                    (self.pick(&["UNION", "UNION ALL", "INTERSECT", "EXCEPT"]), self.pick(NARROW_TABLES));
                let theirs: Vec<_> = columns.iter().map(|column| format!("z{}", &column[1..])).collect();
                after = format!(" {operator} SELECT {} FROM {other} z", theirs.join(", "));
            }
            _ => {
                if !columns.is_empty() {
                    after = format!(" GROUP BY {}", columns.join(", "));
                }
                if self.chance(0.2) {
                    after += &format!(
                        " HAVING {}",
                        self.expression(&["count(*) > 2", "sum(@.qty) > 150", "min(@.tag) = ''"])
                    );
                }
                if self.chance(0.1) {
                    columns.pop();
                }
                columns.extend((0..self.rng.random_range(1..=4)).map(|_| self.aggregate()));
            }
        }
        (format!("SELECT {before}{} {source}{after}", columns.join(", ")), columns.len())
    }

    fn tables(&mut self) -> String {
        self.aliases.push("a");
        let mut tables = format!("{} a", self.first_table());
        for alias in ["b", "c"] {
            if !self.chance(if alias == "b" { 0.6 } else { 0.2 }) {
                break;
            }
            let kind = self.pick(&["JOIN", "JOIN", "JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
            let (table, left) = (self.narrow_table(), self.alias());
            let condition = self.join_condition(left, alias, kind != "FULL JOIN");
            tables = if alias == "b" && self.chance(0.4) {
                format!("{table} {alias} {kind} {tables} ON {condition}")
            } else {
                format!("{tables} {kind} {table} {alias} ON {condition}")
            };
            self.aliases.push(alias);
        }
        tables
    }

    fn first_table(&mut self) -> String {
        match self.rng.random_range(0..12) {
            0 | 1 => self.narrow_table(),
            2 => format!("(SELECT * FROM fact UNION ALL SELECT * FROM {})", self.pick(NARROW_TABLES)),
            3 => format!("(SELECT * FROM fact ORDER BY id DESC LIMIT {})", self.rng.random_range(0..900)),
            _ => "fact".into(),
        }
    }

    fn narrow_table(&mut self) -> String {
        if !self.chance(0.1) {
            return self.pick(NARROW_TABLES).into();
        }
        let keys = self.schema.keys("").join(", ");
        format!(
            "(SELECT {keys}, min(id) AS id, max(qty) AS qty, min(price) AS price, sum(amount) AS amount, \
             max(big) AS big, min(tag) AS tag, max(region) AS region FROM fact GROUP BY {keys})"
        )
    }

    fn join_condition(&mut self, left: &str, right: &str, nulls_may_match: bool) -> String {
        let operator = if nulls_may_match && self.chance(0.05) { "IS NOT DISTINCT FROM" } else { "=" };
        let pairs = self.keys(left).into_iter().zip(self.keys(right));
        let mut parts: Vec<_> = pairs.map(|(left, right)| format!("{left} {operator} {right}")).collect();
        match self.rng.random_range(0..12) {
            0 => parts = vec![format!("{left}.qty = {right}.id")],
            1 => parts = vec![format!("{left}.id = {right}.id")],
            2 => parts.truncate(1),
            3 => parts.push(format!("{left}.region = {right}.region")),
            4 => parts.push(format!("{left}.qty < {right}.qty")),
            5 => parts.push(self.pick(CONDITIONS).replace('@', right)),
            _ => parts.shuffle(self.rng),
        }
        parts.join(" AND ")
    }

    fn filter(&mut self) -> String {
        let alias = self.alias();
        let keys = self.keys(alias);
        let [one, two] = [(); 2].map(|()| self.schema.literal(0, self.rng));
        let (not, table) = (self.pick(&["", "NOT "]), self.pick(NARROW_TABLES));
        match self.rng.random_range(0..14) {
            0 => {
                let fixed = keys
                    .iter()
                    .enumerate()
                    .map(|(at, key)| format!("{key} = {}", self.schema.literal(at, self.rng)));
                fixed.collect::<Vec<_>>().join(" AND ")
            }
            1 => format!("{alias}.k0 {not}IN ({one}, {two})"),
            2 => format!("{alias}.k0 {} {one}", self.pick(&["<", ">=", "<>"])),
            3 => format!("({alias}.k0 = {one} OR {})", self.expression(CONDITIONS)),
            4 | 5 => format!(
                "{not}EXISTS (SELECT 1 FROM {table} s WHERE {})",
                self.join_condition(alias, "s", true)
            ),
            6 => format!(
                "{alias}.k0 {not}IN (SELECT k0 FROM {table} s WHERE {})",
                self.pick(CONDITIONS).replace('@', "s")
            ),
            7 => format!("{alias}.tag <> '{}'", self.pick(&TAGS)),
            _ => self.expression(CONDITIONS),
        }
    }

    /// Expressions that each begin with a one-letter alias: mostly a table's whole key.
    fn groups(&mut self) -> Vec<String> {
        let alias = self.alias();
        let mut groups = self.keys(alias);
        match self.rng.random_range(0..12) {
            0 => groups.clear(),
            1 => groups = vec![self.expression(GROUPS)],
            2 => groups.truncate(1),
            3 | 4 => groups.push(self.expression(GROUPS)),
            5 => groups.extend([format!("{alias}.tag"), format!("{alias}.id")]),
            _ => {}
        }
        groups.shuffle(self.rng);
        groups
    }

    fn aggregate(&mut self) -> String {
        let number = self.expression(NUMBERS);
        let call = match self.rng.random_range(0..14) {
            0 | 1 => "count(*)".into(),
            2 => self.expression(&["min(@.tag)", "max(@.tag)", "count(@.k0)", "bool_or(@.qty > 150)"]),
            3 => {
                self.expression(&["count(DISTINCT @.k0)", "count(DISTINCT @.tag)", "sum(DISTINCT @.region)"])
            }
            4 => format!("sum({} * {})", self.expression(&["@.price"]), self.expression(&["@.qty"])),
            5..=9 => format!("{}({number})", self.pick(&["min", "max", "count", "avg"])),
            _ => format!("sum({number})"),
        };
        if self.chance(0.15) {
            format!("{call} FILTER (WHERE {})", self.expression(CONDITIONS))
        } else {
            call
        }
    }

    fn order_and_limit(&mut self, width: usize) -> String {
        let mut positions: Vec<_> = (1..=width).collect();
        positions.shuffle(self.rng);
        let directions = ["", " DESC", " NULLS FIRST", " DESC NULLS LAST"];
        let order: Vec<_> =
            positions.iter().map(|position| format!("{position}{}", self.pick(&directions))).collect();
        let limit =
            self.pick(&["", " LIMIT 1", " LIMIT 10", " LIMIT 100", " LIMIT 20 OFFSET 7", " OFFSET 3"]);
        format!(" ORDER BY {}{limit}", order.join(", "))
    }
}
