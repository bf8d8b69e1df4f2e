//! Databases, schemas and settings, and the few fixed rows that other relations refer to.

use kindred_catalog::{ObjectId, Result};

use super::directory::{CATALOG_NAMESPACE, OWN_NAMESPACE};
use super::relations::{Out, fill};
use super::scene::Scene;
use super::value::Oid;
use crate::names::SYSTEM_SCHEMA;

pub const HEAP: Oid = 2;
const INDEX_METHODS: [(Oid, &str); 6] =
    [(403, "btree"), (405, "hash"), (783, "gist"), (2742, "gin"), (3580, "brin"), (4000, "spgist")];
pub const DEFAULT_COLLATION: Oid = 100;
pub const C_COLLATION: Oid = 950;
/// Each with its provider and its locale. All of them compare bytes.
pub const COLLATIONS: [(Oid, &str, char, Option<&str>); 5] = [
    (DEFAULT_COLLATION, "default", 'd', None),
    (811, "pg_c_utf8", 'b', Some(LOCALE)),
    (C_COLLATION, "C", 'c', Some("C")),
    (951, "POSIX", 'c', Some("POSIX")),
    (962, "ucs_basic", 'b', Some("C")),
];
pub const INTERNAL_LANGUAGE: Oid = 12;
pub const UTF8: i32 = 6;
/// Schema `kindred` and its views are the members of an extension, so that dumps leave them out.
pub const OWN_EXTENSION: Oid = 14_998;
const DEFAULT_TABLESPACE: Oid = 1663;
const LOCALE: &str = "C.UTF-8";

pub fn method_oid(name: &str) -> Oid {
    INDEX_METHODS.iter().find(|(_, known)| *known == name).map_or(0, |(oid, _)| *oid)
}

pub fn pg_database(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for database in scene.catalog().children(ObjectId::ROOT) => {
        oid: scene.oid(database.id()),
        datname: database.name(),
        datdba: scene.oid(scene.owner(database.id())),
        encoding: UTF8,
        datlocprovider: 'b',
        datallowconn: true,
        datconnlimit: -1,
        dattablespace: DEFAULT_TABLESPACE,
        datcollate: LOCALE,
        datctype: LOCALE,
        datlocale: LOCALE,
        datacl: scene.acl_of(database.id()),
    });
    Ok(())
}

pub fn pg_namespace(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for namespace in &scene.directory().namespaces => {
        oid: namespace.oid,
        nspname: &namespace.name,
        nspowner: scene.oid(scene.owner(namespace.object)),
        nspacl: namespace.object.and_then(|id| scene.acl_of(id)),
    });
    Ok(())
}

pub fn pg_settings(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for setting in scene.settings.all() => {
        name: setting.name,
        setting: setting.value,
        context: if setting.is_fixed { "internal" } else { "user" },
        source: if setting.value == setting.default { "default" } else { "session" },
        boot_val: setting.default,
        reset_val: setting.reset_value,
        pending_restart: false,
    });
    Ok(())
}

pub fn pg_am(_: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (oid, name) in [(HEAP, "heap")].into_iter().chain(INDEX_METHODS) => {
        oid: oid,
        amname: name,
        amtype: if oid == HEAP { 't' } else { 'i' },
    });
    Ok(())
}

/// Those that the database's indexes name or imply.
pub fn pg_opclass(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for class in &scene.directory().operator_classes => {
        oid: class.oid,
        opcmethod: method_oid(&class.method),
        opcname: &class.name,
        opcnamespace: CATALOG_NAMESPACE,
        opcowner: scene.oid(ObjectId::FIRST_ROLE),
        opcintype: scene.type_oid(class.input),
        opcdefault: class.is_default,
    });
    Ok(())
}

pub fn pg_collation(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (oid, name, provider, locale) in COLLATIONS => {
        oid: oid,
        collname: name,
        collnamespace: CATALOG_NAMESPACE,
        collowner: scene.oid(ObjectId::FIRST_ROLE),
        collprovider: provider,
        collisdeterministic: true,
        collencoding: if provider == 'b' { UTF8 } else { -1 },
        collcollate: locale.filter(|_| provider == 'c'),
        collctype: locale.filter(|_| provider == 'c'),
        colllocale: locale.filter(|_| provider == 'b'),
    });
    Ok(())
}

pub fn pg_tablespace(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for oid in [DEFAULT_TABLESPACE] => {
        oid: oid,
        spcname: "pg_default",
        spcowner: scene.oid(ObjectId::FIRST_ROLE),
    });
    Ok(())
}

pub fn pg_language(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for oid in [INTERNAL_LANGUAGE] => {
        oid: oid,
        lanname: "internal",
        lanowner: scene.oid(ObjectId::FIRST_ROLE),
    });
    Ok(())
}

pub fn pg_extension(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for oid in [OWN_EXTENSION] => {
        oid: oid,
        extname: SYSTEM_SCHEMA,
        extowner: scene.oid(ObjectId::FIRST_ROLE),
        extnamespace: OWN_NAMESPACE,
        extversion: env!("CARGO_PKG_VERSION"),
    });
    Ok(())
}
