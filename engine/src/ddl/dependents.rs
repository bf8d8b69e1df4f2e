//! What must go when something is dropped. Nothing here changes the catalog.

use std::collections::{BTreeMap, BTreeSet};

use kindred_catalog::{Catalog, ColumnDefault, ColumnId, Object, ObjectId, StoredSql, Table};

use super::draft::{Role, keys_of};
use crate::context::Context;
use crate::names::quoted;

/// An object, or a part of a table.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Object(ObjectId),
    Column(ObjectId, ColumnId),
    Default(ObjectId, ColumnId),
    /// A check or a foreign key.
    Constraint(ObjectId, String),
    /// An index, or a primary or unique key.
    Index(ObjectId, String),
    Policy(ObjectId, String),
}

impl Part {
    pub fn object(&self) -> ObjectId {
        let (Self::Object(id)
        | Self::Column(id, _)
        | Self::Default(id, _)
        | Self::Constraint(id, _)
        | Self::Policy(id, _)
        | Self::Index(id, _)) = self;
        *id
    }

    /// As messages name it, with its schema if the search path would not find it.
    pub fn describe(&self, context: &Context) -> String {
        let catalog = context.statement.catalog();
        let Some(object) = catalog.get(self.object()) else { return String::new() };
        let (_, within, name) = object.identity();
        let (kind, is_found) = (object.kind(), context.lookup(None, name) == Some(object));
        let whole = match catalog.get(within) {
            Some(Object::Schema(schema)) if !is_found => {
                format!("{kind} {}.{}", quoted(&schema.name), quoted(name))
            }
            _ => format!("{kind} {}", quoted(name)),
        };
        let table = object.as_table();
        let column = |id| {
            table.and_then(|table| Some(&*table.columns[table.position_of(id)?].name)).unwrap_or_default()
        };
        let is_key = |name: &str| {
            table.is_some_and(|table| {
                keys_of(table).iter().any(|key| key.name == name && key.role != Role::Index)
            })
        };
        match self {
            Self::Object(_) => whole,
            Self::Column(_, id) => format!("column {} of {whole}", column(*id)),
            Self::Default(_, id) => format!("default value for column {} of {whole}", column(*id)),
            Self::Policy(_, name) => format!("policy {name} on {whole}"),
            Self::Index(_, name) if !is_key(name) => format!("index {name}"),
            Self::Constraint(_, name) | Self::Index(_, name) => format!("constraint {name} on {whole}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Bond {
    /// It goes without a word.
    Belongs,
    /// It goes only with CASCADE.
    Depends,
}

/// For each part, those that cannot outlive it.
#[derive(Default)]
struct Graph(BTreeMap<Part, Vec<(Part, Bond)>>);

pub(super) struct Fallout {
    /// All that goes, the roots too.
    pub parts: BTreeSet<Part>,
    /// Each that takes CASCADE, with what it depends on.
    pub dependents: Vec<(Part, Part)>,
}

/// Looks only at parts that still `exist`.
pub(super) fn fallout(catalog: &Catalog, roots: Vec<Part>, exists: impl Fn(&Part) -> bool) -> Fallout {
    let mut graph = Graph::default();
    catalog.objects().for_each(|object| graph.add_object(catalog, object));
    let mut parts = BTreeSet::from_iter(roots.iter().cloned());
    let (mut unnamed, mut dependents) = (parts.clone(), BTreeMap::new());
    let mut pending = roots;
    while let Some(needed) = pending.pop() {
        for (part, bond) in
            graph.0.remove(&needed).unwrap_or_default().into_iter().filter(|(part, _)| exists(part))
        {
            match bond {
                Bond::Belongs => drop(unnamed.insert(part.clone())),
                Bond::Depends => drop(dependents.entry(part.clone()).or_insert_with(|| needed.clone())),
            }
            if parts.insert(part.clone()) {
                pending.push(part);
            }
        }
    }
    Fallout {
        parts,
        dependents: dependents.into_iter().filter(|(part, _)| !unnamed.contains(part)).collect(),
    }
}

impl Graph {
    fn add(&mut self, part: &Part, bond: Bond, needed: impl IntoIterator<Item = Part>) {
        needed.into_iter().for_each(|needed| self.0.entry(needed).or_default().push((part.clone(), bond)));
    }

    fn add_object(&mut self, catalog: &Catalog, object: &Object) {
        let (id, within, _) = object.identity();
        let part = &Part::Object(id);
        self.add(
            part,
            if matches!(object, Object::Schema(_)) { Bond::Belongs } else { Bond::Depends },
            [Part::Object(within)],
        );
        match object {
            Object::Table(table) => match table.owner {
                Some(owner) => self.add(part, Bond::Belongs, [Part::Object(owner)]),
                None => self.add_table(catalog, table),
            },
            Object::View(view) => self.add_references(part, &view.query),
            Object::Sequence(sequence) => {
                self.add(part, Bond::Belongs, sequence.owner.map(|(table, id)| Part::Column(table, id)))
            }
            Object::Database(_)
            | Object::Schema(_)
            | Object::Enum(_)
            | Object::Role(_)
            | Object::Access(_)
            | Object::Comments(_) => {}
        }
    }

    fn add_references(&mut self, part: &Part, sql: &StoredSql) {
        for reference in &sql.references {
            let read = reference.columns.iter().filter(|column| column.is_read);
            let read = read.map(|column| Part::Column(reference.object, column.id));
            self.add(part, Bond::Depends, read.chain([Part::Object(reference.object)]));
        }
    }

    fn add_table(&mut self, catalog: &Catalog, table: &Table) {
        let id = table.object;
        let on = |columns: &[ColumnId]| {
            Vec::from_iter(columns.iter().map(|&column| Part::Column(id, column)).chain([Part::Object(id)]))
        };
        for column in table.visible_columns() {
            let (part, default) = (&Part::Column(id, column.id), &Part::Default(id, column.id));
            self.add(part, Bond::Belongs, [Part::Object(id)]);
            self.add(part, Bond::Depends, column.sql_type.enum_id().map(Part::Object));
            match &column.default {
                Some(ColumnDefault::Expression(sql)) => self.add_references(default, sql),
                Some(ColumnDefault::Sequence(sequence, _)) => {
                    self.add(default, Bond::Depends, [Part::Object(*sequence)])
                }
                None => continue,
            }
            self.add(default, Bond::Belongs, [part.clone()]);
        }
        for check in &table.checks {
            let part = &Part::Constraint(id, check.name.clone());
            self.add(
                part,
                Bond::Belongs,
                on(&Vec::from_iter(check.condition.columns.iter().map(|(_, id)| *id))),
            );
            self.add_references(part, &check.condition);
        }
        for policy in &catalog.access(id).policies {
            let part = &Part::Policy(id, policy.name.clone());
            self.add(part, Bond::Belongs, [Part::Object(id)]);
            policy.conditions().for_each(|sql| self.add_references(part, sql));
        }
        for key in keys_of(table) {
            self.add(&Part::Index(id, key.name), Bond::Belongs, on(&key.columns));
        }
        for index in &table.indexes {
            self.add(
                &Part::Index(id, index.name.clone()),
                Bond::Belongs,
                on(&[&index.columns[..], &index.mentioned].concat()),
            );
        }
        for key in &table.foreign_keys {
            let part = &Part::Constraint(id, key.name.clone());
            self.add(part, Bond::Belongs, on(&key.columns));
            let keys = catalog.table(key.parent).map(|parent| keys_of(parent)).unwrap_or_default();
            let used = keys.into_iter().find(|own| own.is_on(&key.parent_columns));
            self.add(
                part,
                Bond::Depends,
                used.map(|used| Part::Index(key.parent, used.name))
                    .into_iter()
                    .chain([Part::Object(key.parent)]),
            );
        }
    }
}
