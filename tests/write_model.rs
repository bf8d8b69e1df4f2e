//! Random writes on every placement, against a model of two tables and their constraints.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::harness::{cluster, sessions};
use crate::session::{Session, reported};

const KEYS: i32 = 12;

#[derive(Clone, Copy)]
struct Item {
    id: i32,
    team: i32,
    code: Option<i32>,
}

#[derive(Clone, Default)]
struct Model {
    items: Vec<Item>,
    /// The item of each tag, which follows it when it changes or goes.
    tags: Vec<i32>,
}

fn text(value: Option<i32>) -> String {
    value.map_or("NULL".to_owned(), |value| value.to_string())
}

impl Item {
    fn random(random: &mut StdRng) -> Self {
        let code = random.random_bool(0.7).then(|| random.random_range(0..KEYS));
        Self { id: random.random_range(0..KEYS), team: random.random_range(0..4), code }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        self.id == other.id || self.code.is_some() && self.code == other.code
    }

    fn values(&self) -> String {
        format!("({}, {}, {}::int)", self.id, self.team, text(self.code))
    }
}

impl Model {
    /// Changes or deletes the items that `change` has an answer for, and returns their number.
    fn change(&mut self, change: impl Fn(Item) -> Option<Option<Item>>) -> usize {
        let fates: Vec<_> = self.items.iter().map(|&item| (item.id, change(item), item)).collect();
        self.items = fates.iter().filter_map(|&(_, fate, item)| fate.unwrap_or(Some(item))).collect();
        let follow = |tag: &i32| {
            let &(_, fate, item) = fates.iter().find(|(id, ..)| id == tag)?;
            fate.unwrap_or(Some(item)).map(|item| item.id)
        };
        self.tags = self.tags.iter().filter_map(follow).collect();
        fates.iter().filter(|(_, fate, _)| fate.is_some()).count()
    }

    /// Applies a random statement whatever it breaks, and returns it with its count.
    fn step(&mut self, random: &mut StdRng) -> (String, usize) {
        let (new, other, shift) = (Item::random(random), Item::random(random), random.random_range(0..KEYS));
        let (team, one, both) = (new.team, new.values(), format!("{}, {}", new.values(), other.values()));
        let mut upsert = |is_same: fn(&Item, &Item) -> bool, merge: fn(Item, Item) -> Option<Item>| {
            if self.change(|old| is_same(&old, &new).then(|| merge(old, new))) == 0 {
                self.items.push(new);
            }
            1
        };
        match random.random_range(0..10) {
            0 => (
                format!("INSERT INTO item VALUES {one} ON CONFLICT (id) DO UPDATE SET team = {team}, code = excluded.code"),
                upsert(|old, new| old.id == new.id, |_, new| Some(new)),
            ),
            1 => (
                format!("INSERT INTO item VALUES {one} ON CONFLICT (code) DO UPDATE SET id = excluded.id"),
                upsert(|old, new| old.code.is_some() && old.code == new.code, |old, new| Some(Item { id: new.id, ..old })),
            ),
            2 => (
                format!(
                    "MERGE INTO item USING (VALUES {one}) v (a, b, c) ON a = id WHEN MATCHED AND team = b THEN DELETE
                     WHEN MATCHED THEN UPDATE SET team = b WHEN NOT MATCHED THEN INSERT VALUES (a, b, c)"
                ),
                upsert(|old, new| old.id == new.id, |old, new| (old.team != new.team).then_some(Item { team: new.team, ..old })),
            ),
            3 => {
                self.items.extend([new, other]);
                (format!("INSERT INTO item VALUES {both}"), 2)
            }
            4 => {
                let before = self.items.len();
                for item in [new, other] {
                    self.items.extend(self.items.iter().all(|old| !old.clashes_with(&item)).then_some(item));
                }
                (format!("INSERT INTO item VALUES {both} ON CONFLICT DO NOTHING"), self.items.len() - before)
            }
            5 => (
                format!("UPDATE item SET id = (id + {shift}) % {KEYS} WHERE team >= {team}"),
                self.change(|old| (old.team >= team).then_some(Some(Item { id: (old.id + shift) % KEYS, ..old }))),
            ),
            6 => (
                format!("UPDATE item SET team = 3 - team, code = (code + {shift}) % {KEYS} FROM tag WHERE tag.item = id"),
                {
                    let tagged = self.tags.clone();
                    let code = |old: Item| old.code.map(|code| (code + shift) % KEYS);
                    self.change(|old| tagged.contains(&old.id).then(|| Some(Item { team: 3 - old.team, code: code(old), ..old })))
                },
            ),
            7 => (
                format!("DELETE FROM item WHERE team = {team} AND id >= {shift}"),
                self.change(|old| (old.team == team && old.id >= shift).then_some(None)),
            ),
            _ => {
                self.tags.push(new.id);
                (format!("INSERT INTO tag VALUES ({})", new.id), 1)
            }
        }
    }

    fn violation(&self) -> Option<&'static str> {
        let clashes =
            |(at, item): (usize, &Item)| self.items[..at].iter().any(|other| other.clashes_with(item));
        let ids: BTreeSet<_> = self.items.iter().map(|item| item.id).collect();
        let is_orphaned = self.tags.iter().any(|tag| !ids.contains(tag));
        self.items.iter().enumerate().any(clashes).then_some("23505").or(is_orphaned.then_some("23503"))
    }

    async fn compare(&self, session: &Session, history: &str) {
        let items = self.items.iter().map(|item| format!("{}|{}|{}", item.id, item.team, text(item.code)));
        let mut expected: Vec<_> =
            items.chain(self.tags.iter().map(|tag| format!("{tag}|-1|NULL"))).collect();
        let mut found = session.rows("SELECT * FROM item UNION ALL SELECT item, -1, NULL FROM tag").await;
        expected.sort();
        found.sort();
        assert_eq!(found, expected, "{history}");
    }
}

#[tokio::test]
async fn random_writes_agree_with_a_model() {
    let members = cluster::<3>().await;
    let clients = sessions(&members).await;
    let layouts = [
        ("PRIMARY KEY", "", ""),
        ("PRIMARY KEY", "WITH (affinity = 'team')", "WITH (affinity = 'item')"),
        ("PRIMARY KEY", "WITH (replicated = true)", ""),
        ("UNIQUE", "", "WITH (replicated = true)"),
        ("UNIQUE", "WITH (affinity = 'code')", ""),
    ];
    for (seed, (key, item_placement, tag_placement)) in (0..).zip(layouts) {
        let mut history = format!(
            "CREATE TABLE item (id INTEGER {key}, team INTEGER, code INTEGER UNIQUE) {item_placement};
             CREATE TABLE tag (item INTEGER REFERENCES item (id) ON DELETE CASCADE ON UPDATE CASCADE) {tag_placement}"
        );
        clients[0].run(&history).await;
        let (mut random, mut committed) = (StdRng::seed_from_u64(seed), Model::default());
        for round in 0..8 {
            let (client, mut model) = (&clients[round % 3], committed.clone());
            client.run("BEGIN").await;
            for _ in 0..6 {
                let mut next = model.clone();
                let (sql, count) = next.step(&mut random);
                history += &format!(";\n{sql}");
                let answer = client.try_run(&format!("SAVEPOINT step; {sql}")).await;
                let answer = answer
                    .as_ref()
                    .map(|answer| answer.count as usize)
                    .map_err(|error| reported(error).code().code());
                assert_eq!(answer, next.violation().map_or(Ok(count), Err), "{history}");
                if answer.is_ok() && random.random_bool(0.9) {
                    model = next;
                } else {
                    history += "; -- taken back";
                    client.run("ROLLBACK TO step").await;
                }
            }
            model.compare(client, &history).await;
            let ending = if random.random_bool(0.8) { "COMMIT" } else { "ROLLBACK" };
            history += &format!(";\n{ending}");
            client.run(ending).await;
            committed = if ending == "COMMIT" { model } else { committed };
            committed.compare(&clients[(round + 1) % 3], &history).await;
        }
        clients[0].run("DROP TABLE item, tag").await;
    }
}
