//! Everything that has an OID in one database, at one version of the catalog.
//!
//! An OID is a hash of what stays the same for an object's whole life: its id, and for a part of a
//! table what the part is made of. So every member agrees on it, and it survives renames and restarts.
//!
//! Invariant: no two things share an OID. Of two whose hashes collide, the later takes the next free one.

use std::borrow::Cow;
use std::collections::hash_map::Entry as Slot;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use kindred_catalog::{
    Catalog, Check, ColumnId, EnumType, ForeignKey, IndexDefinition, IndexItem, IndexValue, Object, ObjectId,
    Sequence, SqlType, Table, View,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::relations::{RELATIONS, Relation};
use super::value::Oid;
use super::{CATALOG_SCHEMA, STANDARD_SCHEMA};
use crate::ddl::not_null_name;
use crate::names::SYSTEM_SCHEMA;

pub const CATALOG_NAMESPACE: Oid = 11;
pub const OWN_NAMESPACE: Oid = 14_999;
const SYSTEM_NAMESPACES: [(Oid, &str); 3] =
    [(CATALOG_NAMESPACE, CATALOG_SCHEMA), (14_000, STANDARD_SCHEMA), (OWN_NAMESPACE, SYSTEM_SCHEMA)];
const FIRST_PUBLIC_NAMESPACE: Oid = 2200;
/// Lower OIDs are the system's.
const OID_MIN: Oid = 16_384;
/// Some clients read an OID as an `integer`.
const OID_MAX: Oid = i32::MAX as Oid;

pub struct Namespace {
    pub oid: Oid,
    pub name: String,
    /// A system schema has none.
    pub object: Option<ObjectId>,
    pub is_temporary: bool,
}

/// A row of `pg_class`.
pub struct Class {
    pub oid: Oid,
    pub name: String,
    pub namespace: Oid,
    pub kind: Kind,
}

pub enum Kind {
    Table(Arc<Table>),
    /// With the OID of its rule.
    View(Arc<View>, Oid),
    Sequence(Arc<Sequence>),
    Index(Box<Index>),
    System(&'static Relation),
}

pub struct Index {
    pub table: Arc<Table>,
    pub definition: IndexDefinition,
    pub is_unique: bool,
    pub is_primary: bool,
    pub constraint: Option<Oid>,
}

pub struct Constraint {
    pub oid: Oid,
    pub table: Arc<Table>,
    pub columns: Vec<ColumnId>,
    pub rule: Rule,
}

pub enum Rule {
    Key { name: String, is_primary: bool, index: Oid },
    Check(Check),
    References(ForeignKey),
    NotNull,
}

/// A column's default, by the column's position.
pub struct DefaultValue {
    pub oid: Oid,
    pub table: Arc<Table>,
    pub position: usize,
}

pub struct Enumeration {
    pub oid: Oid,
    pub array_oid: Oid,
    pub definition: Arc<EnumType>,
    pub label_oids: Vec<Oid>,
}

/// A policy, by its position among its table's.
pub struct PolicyEntry {
    pub oid: Oid,
    pub table: Arc<Table>,
    pub position: usize,
}

pub struct OperatorClass {
    pub oid: Oid,
    pub method: String,
    pub name: String,
    pub input: SqlType,
    pub is_default: bool,
}

/// What an OID means. Each number is a position in one of the directory's lists.
#[derive(Clone, Copy)]
enum Entry {
    Namespace(usize),
    Class(usize),
    Constraint(usize),
    Default(usize),
    Enumeration(usize),
    Policy(usize),
    /// A database or a role.
    Shared(ObjectId),
    /// Nothing looks it up.
    Other,
}

#[derive(Default)]
pub struct Directory {
    pub namespaces: Vec<Namespace>,
    pub classes: Vec<Class>,
    pub constraints: Vec<Constraint>,
    pub defaults: Vec<DefaultValue>,
    pub enumerations: Vec<Enumeration>,
    pub policies: Vec<PolicyEntry>,
    pub operator_classes: Vec<OperatorClass>,
    /// The tables that foreign keys refer to.
    pub parents: HashSet<ObjectId>,
    entries: HashMap<Oid, Entry>,
    oids: HashMap<ObjectId, Oid>,
    /// For each namespace, its classes by name.
    names: HashMap<Oid, HashMap<String, Oid>>,
    /// For each table, its unique indexes.
    keys: HashMap<ObjectId, Vec<Oid>>,
    /// For each table, its stretch of `constraints`.
    own_constraints: HashMap<ObjectId, Range<usize>>,
}

/// The OID that a part of an object gets unless another thing has it.
pub fn hashed(object: ObjectId, part: &str) -> Oid {
    OID_MIN + (xxh3_64_with_seed(part.as_bytes(), object.0) % u64::from(OID_MAX - OID_MIN)) as Oid
}

fn listed(columns: &[ColumnId]) -> String {
    columns.iter().fold(String::new(), |text, column| format!("{text} {column}"))
}

macro_rules! lookups {
    ($($name:ident: $variant:ident in $list:ident -> $kind:ty,)*) => {
        $(pub fn $name(&self, oid: Oid) -> Option<&$kind> {
            if let Entry::$variant(at) = self.entries.get(&oid)? { Some(&self.$list[*at]) } else { None }
        })*
    };
}

impl Directory {
    pub fn new(catalog: &Catalog, database: ObjectId) -> Self {
        let mut directory = Self::default();
        directory.add_system();
        // These come first, so that every database agrees on their OIDs.
        for shared in catalog.children(ObjectId::ROLES).chain(catalog.children(ObjectId::ROOT)) {
            directory.add_object(shared);
        }
        catalog.children(database).for_each(|schema| directory.add_object(schema));
        let is_here = |object: &&Object| {
            catalog.get(object.identity().1).is_some_and(|within| within.identity().1 == database)
                && object.as_table().is_none_or(|table| table.owner.is_none())
        };
        let objects: Vec<_> = catalog.objects().filter(is_here).collect();
        objects.iter().for_each(|object| directory.add_object(object));
        for table in objects.into_iter().filter_map(Object::as_table) {
            let first = directory.constraints.len();
            directory.add_indexes(table);
            directory.add_constraints(table);
            directory.own_constraints.insert(table.object, first..directory.constraints.len());
            directory.add_defaults_and_policies(catalog, table);
        }
        directory
    }

    fn allot(&mut self, mut oid: Oid, entry: Entry) -> Oid {
        loop {
            if let Slot::Vacant(slot) = self.entries.entry(oid) {
                slot.insert(entry);
                return oid;
            }
            oid = if oid == OID_MAX { OID_MIN } else { oid + 1 };
        }
    }

    fn add_class(&mut self, wanted: Oid, namespace: Oid, name: &str, kind: Kind) -> Oid {
        let oid = self.allot(wanted, Entry::Class(self.classes.len()));
        self.names.entry(namespace).or_default().insert(name.to_owned(), oid);
        self.classes.push(Class { oid, name: name.to_owned(), namespace, kind });
        oid
    }

    fn add_namespace(
        &mut self,
        wanted: Oid,
        name: &str,
        object: Option<ObjectId>,
        is_temporary: bool,
    ) -> Oid {
        let oid = self.allot(wanted, Entry::Namespace(self.namespaces.len()));
        self.namespaces.push(Namespace { oid, name: name.to_owned(), object, is_temporary });
        oid
    }

    fn add_system(&mut self) {
        for (namespace, schema) in SYSTEM_NAMESPACES {
            self.add_namespace(namespace, schema, None, false);
            for relation in RELATIONS.iter().filter(|relation| relation.schema == schema) {
                self.add_class(relation.oid, namespace, relation.name, Kind::System(relation));
            }
        }
    }

    fn add_object(&mut self, object: &Object) {
        let (id, within, name) = object.identity();
        let (wanted, namespace) = (hashed(id, ""), self.oid(within));
        let oid = match object {
            Object::Role(_) if id.0 < OID_MIN.into() => self.allot(id.0 as Oid, Entry::Shared(id)),
            Object::Role(_) | Object::Database(_) => self.allot(wanted, Entry::Shared(id)),
            Object::Schema(schema) => {
                let wanted = if id == ObjectId::FIRST_SCHEMA { FIRST_PUBLIC_NAMESPACE } else { wanted };
                self.add_namespace(wanted, name, Some(id), schema.temporary_on.is_some())
            }
            Object::Table(table) => self.add_class(wanted, namespace, name, Kind::Table(table.clone())),
            Object::View(view) => {
                let rule = self.allot(hashed(id, "rule"), Entry::Other);
                self.add_class(wanted, namespace, name, Kind::View(view.clone(), rule))
            }
            Object::Sequence(sequence) => {
                self.add_class(wanted, namespace, name, Kind::Sequence(sequence.clone()))
            }
            Object::Enum(definition) => {
                let entry = Entry::Enumeration(self.enumerations.len());
                let (oid, array_oid) = (self.allot(wanted, entry), self.allot(hashed(id, "array"), entry));
                let labels = definition.labels.iter();
                let label_oids =
                    labels.map(|label| self.allot(hashed(id, &format!("'{label}")), Entry::Other)).collect();
                self.enumerations.push(Enumeration {
                    oid,
                    array_oid,
                    definition: definition.clone(),
                    label_oids,
                });
                oid
            }
            _ => return,
        };
        self.oids.insert(id, oid);
    }

    fn add_indexes(&mut self, table: &Arc<Table>) {
        if let Some(key) = &table.primary_key {
            let columns = key.columns.iter().map(|&at| table.columns[at].id).collect();
            self.add_key(table, table.object, &key.name, columns, None);
        }
        let is_primary = |name: &str| table.primary_key.as_ref().is_some_and(|key| key.name == name);
        for key in table.unique_keys.iter().filter(|key| !is_primary(&key.name)) {
            let definition = key.definition.clone().unwrap_or_else(|| IndexDefinition::on(&key.columns));
            self.add_key(
                table,
                key.hidden_table,
                &key.name,
                key.columns.clone(),
                key.is_index.then_some(definition),
            );
        }
        for own in &table.indexes {
            let definition = own.definition.clone();
            let index = Index {
                table: table.clone(),
                definition,
                is_unique: false,
                is_primary: false,
                constraint: None,
            };
            self.add_index(own.id, &own.name, index);
        }
    }

    /// A key with no `definition` is a constraint, and the one with its table's `id` is the primary key.
    fn add_key(
        &mut self,
        table: &Arc<Table>,
        id: ObjectId,
        name: &str,
        columns: Vec<ColumnId>,
        definition: Option<IndexDefinition>,
    ) {
        let (entry, is_primary) = (Entry::Constraint(self.constraints.len()), id == table.object);
        let constraint = definition.is_none().then(|| self.allot(hashed(id, "key"), entry));
        let definition = definition.unwrap_or_else(|| IndexDefinition::on(&columns));
        let index = self.add_index(
            id,
            name,
            Index { table: table.clone(), definition, is_unique: true, is_primary, constraint },
        );
        self.keys.entry(table.object).or_default().push(index);
        if let Some(oid) = constraint {
            let rule = Rule::Key { name: name.to_owned(), is_primary, index };
            self.constraints.push(Constraint { oid, table: table.clone(), columns, rule });
        }
    }

    fn add_index(&mut self, id: ObjectId, name: &str, index: Index) -> Oid {
        for item in &index.definition.items {
            if self.operator_class(&index, item).is_none() {
                let (method, name) = (index.definition.method.clone(), index.class_name(item).into_owned());
                let oid = self.allot(hashed(ObjectId::ROOT, &format!("{method} {name}")), Entry::Other);
                let input = index.type_of(item).base();
                let is_default = name == default_class(input);
                self.operator_classes.push(OperatorClass { oid, method, name, input, is_default });
            }
        }
        self.add_class(hashed(id, "index"), self.oid(index.table.schema), name, Kind::Index(Box::new(index)))
    }

    fn add_constraints(&mut self, table: &Arc<Table>) {
        self.parents.extend(table.foreign_keys.iter().map(|key| key.parent));
        let mut add = |part: String, columns: Vec<ColumnId>, rule| {
            let oid = self.allot(hashed(table.object, &part), Entry::Constraint(self.constraints.len()));
            self.constraints.push(Constraint { oid, table: table.clone(), columns, rule });
        };
        for check in &table.checks {
            let columns = check.condition.columns.iter().map(|(_, id)| *id).collect();
            add(format!("check {}", check.condition.text), columns, Rule::Check(check.clone()));
        }
        for key in &table.foreign_keys {
            let part = format!("references {}{}", key.parent, listed(&key.columns));
            add(part, key.columns.clone(), Rule::References(key.clone()));
        }
        for column in table.visible_columns().iter().filter(|column| !column.nullable) {
            add(format!("not null {}", column.id), vec![column.id], Rule::NotNull);
        }
    }

    fn add_defaults_and_policies(&mut self, catalog: &Catalog, table: &Arc<Table>) {
        for (position, column) in table.columns.iter().enumerate() {
            if column.default.is_some() && column.identity().is_none() {
                let wanted = hashed(table.object, &format!("default {}", column.id));
                let oid = self.allot(wanted, Entry::Default(self.defaults.len()));
                self.defaults.push(DefaultValue { oid, table: table.clone(), position });
            }
        }
        for (position, policy) in catalog.access(table.object).policies.iter().enumerate() {
            let wanted = hashed(table.object, &format!("policy {}", policy.name));
            let oid = self.allot(wanted, Entry::Policy(self.policies.len()));
            self.policies.push(PolicyEntry { oid, table: table.clone(), position });
        }
    }

    /// 0 for what has none, such as the role `PUBLIC`.
    pub fn oid(&self, object: ObjectId) -> Oid {
        self.oids.get(&object).copied().unwrap_or(0)
    }

    lookups! {
        namespace: Namespace in namespaces -> Namespace,
        class: Class in classes -> Class,
        constraint: Constraint in constraints -> Constraint,
        default_value: Default in defaults -> DefaultValue,
        enumeration: Enumeration in enumerations -> Enumeration,
        policy: Policy in policies -> PolicyEntry,
    }

    /// The database or role with this OID.
    pub fn shared(&self, oid: Oid) -> Option<ObjectId> {
        if let Entry::Shared(id) = self.entries.get(&oid)? { Some(*id) } else { None }
    }

    pub fn class_named(&self, namespace: Oid, name: &str) -> Option<&Class> {
        self.class(*self.names.get(&namespace)?.get(name)?)
    }

    pub fn index(&self, oid: Oid) -> Option<(&Class, &Index)> {
        self.class(oid).and_then(|class| Some((class, class.index()?)))
    }

    pub fn constraints_of(&self, table: ObjectId) -> &[Constraint] {
        &self.constraints[self.own_constraints.get(&table).cloned().unwrap_or_default()]
    }

    pub fn primary_key(&self, table: ObjectId) -> Option<Oid> {
        let first = self.constraints_of(table).first()?;
        matches!(first.rule, Rule::Key { is_primary: true, .. }).then_some(first.oid)
    }

    /// The unique index that a foreign key refers to.
    pub fn parent_index(&self, key: &ForeignKey) -> Option<(&Class, &Index)> {
        let is_on = |(_, index): &(&Class, &Index)| {
            let columns: Vec<_> = index.definition.items.iter().filter_map(IndexItem::column).collect();
            columns.iter().all(|id| key.parent_columns.contains(id))
                && key.parent_columns.iter().all(|id| columns.contains(id))
        };
        self.keys.get(&key.parent)?.iter().filter_map(|&oid| self.index(oid)).find(is_on)
    }

    pub fn operator_class(&self, index: &Index, item: &IndexItem) -> Option<&OperatorClass> {
        let name = index.class_name(item);
        self.operator_classes
            .iter()
            .find(|class| class.name == name && class.method == index.definition.method)
    }
}

fn default_class(of: SqlType) -> String {
    match of {
        SqlType::Varchar(_) => "text_ops".to_owned(),
        SqlType::Enum(_) => "enum_ops".to_owned(),
        SqlType::Array(_) => "array_ops".to_owned(),
        _ => format!("{}_ops", of.short_name()),
    }
}

impl Index {
    pub fn type_of(&self, item: &IndexItem) -> SqlType {
        match &item.value {
            IndexValue::Column(id) => {
                self.table.position_of(*id).map_or(SqlType::Text, |at| self.table.columns[at].sql_type)
            }
            IndexValue::Expression { sql_type, .. } => *sql_type,
        }
    }

    fn class_name<'a>(&self, item: &'a IndexItem) -> Cow<'a, str> {
        item.operator_class
            .as_deref()
            .map_or_else(|| default_class(self.type_of(item).base()).into(), Cow::Borrowed)
    }

    /// The positions in the table of the columns after `INCLUDE`.
    pub fn included(&self) -> impl Iterator<Item = usize> {
        self.definition.included.iter().filter_map(|&id| self.table.position_of(id))
    }
}

impl Constraint {
    pub fn name(&self) -> Cow<'_, str> {
        match &self.rule {
            Rule::Key { name, .. }
            | Rule::Check(Check { name, .. })
            | Rule::References(ForeignKey { name, .. }) => name.into(),
            Rule::NotNull => {
                not_null_name(&self.table.name, &column_names(&self.table, &self.columns).concat()).into()
            }
        }
    }

    pub fn foreign_key(&self) -> Option<&ForeignKey> {
        if let Rule::References(key) = &self.rule { Some(key) } else { None }
    }

    pub fn is_validated(&self) -> bool {
        !matches!(
            self.rule,
            Rule::Check(Check { is_validated: false, .. })
                | Rule::References(ForeignKey { is_validated: false, .. })
        )
    }
}

pub fn column_names<'a>(table: &'a Table, columns: &[ColumnId]) -> Vec<&'a str> {
    columns.iter().filter_map(|&id| table.position_of(id)).map(|at| table.columns[at].name.as_str()).collect()
}

/// As `attnum` counts them.
pub fn column_numbers(table: &Table, columns: &[ColumnId]) -> Vec<usize> {
    columns.iter().filter_map(|&id| table.position_of(id)).map(|at| at + 1).collect()
}

/// A row of `pg_attribute`.
pub struct Attribute<'a> {
    pub class: &'a Class,
    pub number: usize,
    /// In a view, its position.
    pub id: ColumnId,
    pub name: &'a str,
    pub sql_type: SqlType,
    pub nullable: bool,
    /// If it is a table's.
    pub stored: Option<&'a kindred_catalog::Column>,
}

impl Class {
    /// The object whose owner owns it: for an index, its table.
    pub fn object(&self) -> Option<ObjectId> {
        match &self.kind {
            Kind::Table(table) => Some(table.object),
            Kind::View(view, _) => Some(view.object),
            Kind::Sequence(sequence) => Some(sequence.object),
            Kind::Index(index) => Some(index.table.object),
            Kind::System(_) => None,
        }
    }

    pub fn table(&self) -> Option<&Arc<Table>> {
        if let Kind::Table(table) = &self.kind { Some(table) } else { None }
    }

    pub fn view(&self) -> Option<&View> {
        if let Kind::View(view, _) = &self.kind { Some(view) } else { None }
    }

    pub fn sequence(&self) -> Option<&Arc<Sequence>> {
        if let Kind::Sequence(sequence) = &self.kind { Some(sequence) } else { None }
    }

    pub fn index(&self) -> Option<&Index> {
        if let Kind::Index(index) = &self.kind { Some(index) } else { None }
    }

    /// Its `relkind`.
    pub fn letter(&self) -> char {
        match self.kind {
            Kind::Table(_) | Kind::System(Relation { is_view: false, .. }) => 'r',
            Kind::View(..) | Kind::System(_) => 'v',
            Kind::Sequence(_) => 'S',
            Kind::Index(_) => 'i',
        }
    }

    pub fn attributes<'a>(&'a self) -> Vec<Attribute<'a>> {
        let plain = |(at, (name, sql_type, nullable)): (usize, (&'a str, SqlType, bool))| Attribute {
            class: self,
            number: at + 1,
            id: ColumnId(at as u32),
            name,
            sql_type,
            nullable,
            stored: None,
        };
        let system = |columns: &'a [super::relations::RelationColumn]| {
            columns.iter().map(|own| (own.name, own.sql_type, own.nullable)).enumerate().map(plain).collect()
        };
        match &self.kind {
            Kind::Table(table) => {
                let stored = |(at, own): (usize, &'a kindred_catalog::Column)| Attribute {
                    id: own.id,
                    stored: Some(own),
                    ..plain((at, (&own.name, own.sql_type, own.nullable)))
                };
                table.visible_columns().iter().enumerate().map(stored).collect()
            }
            Kind::View(view, _) => view
                .columns
                .iter()
                .map(|(name, of)| (name.as_str(), *of, true))
                .enumerate()
                .map(plain)
                .collect(),
            Kind::Sequence(_) => system(&super::SEQUENCE_COLUMNS),
            Kind::System(relation) => system(&relation.columns),
            Kind::Index(index) => {
                let column = |at: usize| {
                    (index.table.columns[at].name.as_str(), index.table.columns[at].sql_type, true)
                };
                let items = index.definition.items.iter().filter_map(|item| match &item.value {
                    IndexValue::Column(id) => index.table.position_of(*id).map(column),
                    IndexValue::Expression { name, sql_type, .. } => Some((name.as_str(), *sql_type, true)),
                });
                items.chain(index.included().map(column)).enumerate().map(plain).collect()
            }
        }
    }
}
