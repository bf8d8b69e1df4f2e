//! What depends on what, by which dumps are ordered, and the comments on objects.

use kindred_catalog::{
    ColumnDefault, IndexItem, IndexValue, Object, ObjectId, Result, SqlType, StoredSql, Subject, Table,
};

use super::directory::{Class, Index, Kind, OWN_NAMESPACE, Rule, column_numbers};
use super::relations::{Out, catalog_oid, fill};
use super::scene::Scene;
use super::server::OWN_EXTENSION;
use super::value::Oid;

const NORMAL: char = 'n';
/// It goes when the other does.
const AUTOMATIC: char = 'a';
/// It is a part of the other.
const INTERNAL: char = 'i';
const EXTENSION: char = 'e';

/// The name of a catalog, the OID of one of its rows, and the number of a column or 0.
#[derive(Clone, Copy, PartialEq)]
pub struct Address(pub &'static str, pub Oid, pub usize);

impl Scene {
    fn address(&self, object: ObjectId) -> Address {
        let catalog = match self.catalog().get(object) {
            Some(Object::Database(_)) => "pg_database",
            Some(Object::Role(_)) => "pg_authid",
            Some(Object::Schema(_)) => "pg_namespace",
            Some(Object::Enum(_)) => "pg_type",
            _ => "pg_class",
        };
        Address(catalog, self.oid(object), 0)
    }

    fn column_addresses(&self, table: &Table, numbers: Vec<usize>) -> Vec<Address> {
        let numbers = if numbers.is_empty() { vec![0] } else { numbers };
        numbers.into_iter().map(|number| Address("pg_class", self.oid(table.object), number)).collect()
    }

    /// The columns and other objects that stored SQL reads.
    fn read_by(&self, sql: &StoredSql) -> Vec<Address> {
        let mut read = Vec::new();
        for reference in &sql.references {
            let ids = reference.columns.iter().filter(|column| column.is_read).map(|column| column.id);
            let addresses = match self.catalog().table(reference.object) {
                Some(table) => self.column_addresses(table, column_numbers(table, &ids.collect::<Vec<_>>())),
                None => vec![self.address(reference.object)],
            };
            let key = self.directory().primary_key(reference.object).filter(|_| reference.needs_key);
            for address in addresses.into_iter().chain(key.map(|oid| Address("pg_constraint", oid, 0))) {
                if !read.contains(&address) {
                    read.push(address);
                }
            }
        }
        read
    }

    /// The comment on an object or a part of one, and its address.
    fn comments(&self) -> impl Iterator<Item = (Address, &String)> {
        let directory = self.directory();
        let commented = self.catalog().objects().filter_map(|object| match object {
            Object::Comments(comments) if self.oid(comments.object) != 0 => Some(comments),
            _ => None,
        });
        commented.flat_map(move |comments| {
            let Address(catalog, oid, _) = self.address(comments.object);
            comments.texts.iter().filter_map(move |(subject, text)| {
                let address = match subject {
                    Subject::Whole => Address(catalog, oid, 0),
                    Subject::Column(id) => {
                        let columns = directory.class(oid)?.attributes();
                        Address(catalog, oid, columns.iter().find(|column| column.id == *id)?.number)
                    }
                    Subject::Index(name) => {
                        Address(catalog, directory.class_named(directory.class(oid)?.namespace, name)?.oid, 0)
                    }
                    Subject::Constraint(name) => {
                        let found =
                            directory.constraints_of(comments.object).iter().find(|own| own.name() == *name);
                        Address("pg_constraint", found?.oid, 0)
                    }
                };
                Some((address, text))
            })
        })
    }

    /// `obj_description`. With a `number`, that of a column.
    pub fn description(&self, oid: Oid, catalog: Option<&str>, number: i64) -> Option<&String> {
        let directory = self.directory();
        let (own_catalog, object, subject) = if let Some(class) = directory.class(oid) {
            let subject = match (class.index(), usize::try_from(number).ok()?.checked_sub(1)) {
                (None, None) => Subject::Whole,
                (None, Some(at)) => Subject::Column(class.attributes().get(at)?.id),
                (Some(_), None) => Subject::Index(class.name.clone()),
                (Some(_), Some(_)) => return None,
            };
            ("pg_class", class.object()?, subject)
        } else if let Some(own) = directory.constraint(oid) {
            ("pg_constraint", own.table.object, Subject::Constraint(own.name().into_owned()))
        } else {
            let enumeration = directory.enumeration(oid).filter(|own| own.oid == oid);
            let object = enumeration.map(|own| own.definition.object).or(directory.shared(oid));
            let object = object.or_else(|| directory.namespace(oid)?.object)?;
            (self.address(object).0, object, Subject::Whole)
        };
        let comments =
            self.catalog().comments(object).filter(|_| catalog.is_none_or(|name| name == own_catalog))?;
        comments.texts.get(&subject)
    }
}

struct Links<'a> {
    scene: &'a Scene,
    all: Vec<(Address, Address, char)>,
}

impl Links<'_> {
    fn add(&mut self, dependent: Address, needed: impl IntoIterator<Item = Address>, kind: char) {
        self.all.extend(needed.into_iter().map(|needed| (dependent, needed, kind)));
    }

    fn add_class(&mut self, class: &Class) {
        let (scene, own) = (self.scene, Address("pg_class", class.oid, 0));
        match &class.kind {
            Kind::System(_) if class.namespace == OWN_NAMESPACE => {
                return self.add(own, [Address("pg_extension", OWN_EXTENSION, 0)], EXTENSION);
            }
            Kind::System(_) => return,
            Kind::Index(index) => return self.add_index(own, index),
            Kind::Table(_) => {}
            Kind::View(view, rule) => {
                self.add(Address("pg_rewrite", *rule, 0), [own], INTERNAL);
                self.add(Address("pg_rewrite", *rule, 0), scene.read_by(&view.query), NORMAL);
            }
            Kind::Sequence(sequence) => {
                let owner = sequence.owner.and_then(|(table, id)| Some((scene.catalog().table(table)?, id)));
                if let Some((table, at)) = owner.and_then(|(table, id)| Some((table, table.position_of(id)?)))
                {
                    let column = &table.columns[at];
                    let is_identity = matches!(column.default, Some(ColumnDefault::Sequence(id, Some(_))) if id == sequence.object);
                    self.add(
                        own,
                        scene.column_addresses(table, vec![at + 1]),
                        if is_identity { INTERNAL } else { AUTOMATIC },
                    );
                }
            }
        }
        self.add(own, [Address("pg_namespace", class.namespace, 0)], NORMAL);
        for column in class.attributes().iter().filter(|column| column.sql_type.enum_id().is_some()) {
            self.add(
                Address("pg_class", class.oid, column.number),
                [Address("pg_type", scene.type_oid(column.sql_type), 0)],
                NORMAL,
            );
        }
    }

    fn add_index(&mut self, own: Address, index: &Index) {
        if let Some(constraint) = index.constraint {
            return self.add(own, [Address("pg_constraint", constraint, 0)], INTERNAL);
        }
        let items = &index.definition.items;
        let columns: Vec<_> = items.iter().filter_map(IndexItem::column).collect();
        self.add(
            own,
            self.scene.column_addresses(&index.table, column_numbers(&index.table, &columns)),
            AUTOMATIC,
        );
        let expressions = items.iter().filter_map(|item| match &item.value {
            IndexValue::Expression { sql, .. } => Some(sql),
            IndexValue::Column(_) => None,
        });
        for sql in expressions.chain(&index.definition.condition) {
            self.add(own, self.scene.read_by(sql), NORMAL);
        }
    }

    fn add_parts_of_tables(&mut self) {
        let (scene, directory) = (self.scene, self.scene.directory());
        for constraint in &directory.constraints {
            let (own, table) = (Address("pg_constraint", constraint.oid, 0), &constraint.table);
            self.add(
                own,
                scene.column_addresses(table, column_numbers(table, &constraint.columns)),
                AUTOMATIC,
            );
            match &constraint.rule {
                Rule::Check(check) => self.add(own, scene.read_by(&check.condition), NORMAL),
                Rule::References(key) if let Some((class, index)) = directory.parent_index(key) => {
                    let columns = scene
                        .column_addresses(&index.table, column_numbers(&index.table, &key.parent_columns));
                    self.add(own, columns.into_iter().chain([Address("pg_class", class.oid, 0)]), NORMAL);
                }
                _ => {}
            }
        }
        for default in &directory.defaults {
            let own = Address("pg_attrdef", default.oid, 0);
            self.add(own, scene.column_addresses(&default.table, vec![default.position + 1]), AUTOMATIC);
            match &default.table.columns[default.position].default {
                Some(ColumnDefault::Expression(sql)) => self.add(own, scene.read_by(sql), NORMAL),
                Some(ColumnDefault::Sequence(sequence, _)) => {
                    self.add(own, [scene.address(*sequence)], NORMAL)
                }
                None => {}
            }
        }
        for entry in &directory.policies {
            let own = Address("pg_policy", entry.oid, 0);
            self.add(own, [scene.address(entry.table.object)], AUTOMATIC);
            scene.policy(entry).conditions().for_each(|sql| self.add(own, scene.read_by(sql), NORMAL));
        }
    }
}

pub fn pg_depend(scene: &Scene, out: &mut Out) -> Result<()> {
    let mut links = Links { scene, all: Vec::new() };
    links.add(
        Address("pg_namespace", OWN_NAMESPACE, 0),
        [Address("pg_extension", OWN_EXTENSION, 0)],
        EXTENSION,
    );
    scene.directory().classes.iter().for_each(|class| links.add_class(class));
    links.add_parts_of_tables();
    for own in &scene.directory().enumerations {
        let address = Address("pg_type", own.oid, 0);
        links.add(
            address,
            [Address("pg_namespace", scene.type_namespace(SqlType::Enum(own.definition.object)), 0)],
            NORMAL,
        );
        links.add(Address("pg_type", own.array_oid, 0), [address], INTERNAL);
    }
    fill!(out, for (dependent, needed, kind) in links.all => {
        classid: catalog_oid(dependent.0),
        objid: dependent.1,
        objsubid: dependent.2,
        refclassid: catalog_oid(needed.0),
        refobjid: needed.1,
        refobjsubid: needed.2,
        deptype: kind,
    });
    Ok(())
}

pub fn is_shared_catalog(name: &str) -> bool {
    ["pg_database", "pg_authid"].contains(&name)
}

pub fn pg_description(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (address, text) in scene.comments().filter(|(address, _)| !is_shared_catalog(address.0)) => {
        objoid: address.1,
        classoid: catalog_oid(address.0),
        objsubid: address.2,
        description: text,
    });
    Ok(())
}

pub fn pg_shdescription(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (address, text) in scene.comments().filter(|(address, _)| is_shared_catalog(address.0)) => {
        objoid: address.1,
        classoid: catalog_oid(address.0),
        description: text,
    });
    Ok(())
}
