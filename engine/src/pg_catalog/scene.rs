//! What the relations and functions of one statement look at: its catalog, as its session sees it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use kindred_catalog::access::Rights;
use kindred_catalog::{Catalog, Object, ObjectId, Sequence, Table};
use kindred_cluster::Statement;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::directory::{CATALOG_NAMESPACE, Class, Directory, Namespace};
use super::value::Oid;
use crate::Engine;
use crate::calls::SessionState;
use crate::context::Context;
use crate::names::{TEMPORARY_SCHEMA, quoted};
use crate::settings::Settings;

/// Transactions that have changed the catalog each see a version of their own.
const DIRECTORIES_KEPT: usize = 8;

type Kept = (Arc<Catalog>, ObjectId, Arc<Directory>);

/// The directories that were used last, each with its catalog and its database.
#[derive(Default)]
pub struct Directories(Mutex<VecDeque<Kept>>);

impl Directories {
    fn get(&self, catalog: &Arc<Catalog>, database: ObjectId) -> Arc<Directory> {
        let is_it = |(own, within, _): &Kept| Arc::ptr_eq(own, catalog) && *within == database;
        let found = self.0.lock().iter().find(|kept| is_it(kept)).map(|(.., directory)| directory.clone());
        let directory = found.unwrap_or_else(|| Arc::new(Directory::new(catalog, database)));
        let mut kept = self.0.lock();
        kept.retain(|kept| !is_it(kept));
        kept.push_front((catalog.clone(), database, directory.clone()));
        kept.truncate(DIRECTORIES_KEPT);
        directory
    }
}

pub struct Scene {
    pub engine: Arc<Engine>,
    pub statement: Statement,
    pub database: ObjectId,
    pub rights: Arc<Rights>,
    pub session: Arc<SessionState>,
    pub settings: Settings,
    pub temporary_schema: ObjectId,
    /// The names in `search_path`.
    path_names: Vec<String>,
    path: OnceLock<Vec<Oid>>,
    directory: OnceLock<Arc<Directory>>,
}

impl Scene {
    pub fn new(context: &Context) -> Self {
        Self {
            engine: context.engine.clone(),
            statement: context.statement.clone(),
            database: context.database,
            rights: context.rights.clone(),
            session: context.session.clone(),
            settings: context.settings.clone(),
            temporary_schema: context.temporary.schema(),
            path_names: context.search_path().collect(),
            path: OnceLock::new(),
            directory: OnceLock::new(),
        }
    }

    pub fn catalog(&self) -> &Catalog {
        self.statement.catalog()
    }

    pub fn directory(&self) -> &Directory {
        self.directory.get_or_init(|| self.engine.directories.get(self.statement.catalog(), self.database))
    }

    /// Waits for other members, and leaves this thread's other tasks to a spare one meanwhile.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        tokio::task::block_in_place(|| Handle::current().block_on(future))
    }

    pub fn oid(&self, object: ObjectId) -> Oid {
        self.directory().oid(object)
    }

    pub fn name(&self, object: ObjectId) -> &str {
        self.catalog().get(object).map_or("", Object::name)
    }

    /// The role that owns an object. The first role owns the system's.
    pub fn owner(&self, object: impl Into<Option<ObjectId>>) -> ObjectId {
        object.into().map_or(ObjectId::FIRST_ROLE, |object| self.catalog().access(object).owner)
    }

    pub fn tables(&self) -> impl Iterator<Item = (&Class, &Arc<Table>)> {
        self.directory().classes.iter().filter_map(|class| Some((class, class.table()?)))
    }

    pub fn sequences(&self) -> impl Iterator<Item = (&Class, &Arc<Sequence>)> {
        self.directory().classes.iter().filter_map(|class| Some((class, class.sequence()?)))
    }

    pub fn namespace_named(&self, name: &str) -> Option<&Namespace> {
        match name {
            TEMPORARY_SCHEMA => self.directory().namespace(self.oid(self.temporary_schema)),
            _ => self.directory().namespaces.iter().find(|namespace| namespace.name == name),
        }
    }

    pub fn namespace_name(&self, oid: Oid) -> &str {
        self.directory().namespace(oid).map_or("", |namespace| &namespace.name)
    }

    pub fn is_temporary(&self, namespace: Oid) -> bool {
        self.directory().namespace(namespace).is_some_and(|namespace| namespace.is_temporary)
    }

    pub fn is_others_temporary(&self, namespace: Oid) -> bool {
        self.is_temporary(namespace) && namespace != self.oid(self.temporary_schema)
    }

    /// Whether the current role may look into a schema.
    pub fn may_use(&self, namespace: &Namespace) -> bool {
        let may_use = |schema| {
            self.rights.held(self.catalog(), schema).contains(kindred_catalog::access::Privileges::USAGE)
        };
        namespace.object.is_none_or(|schema| schema == self.temporary_schema || may_use(schema))
    }

    /// The namespaces that `search_path` names.
    pub fn explicit_path(&self) -> Vec<Oid> {
        let mut path = Vec::new();
        for namespace in self.path_names.iter().filter_map(|name| self.namespace_named(name)) {
            if self.may_use(namespace) && !path.contains(&namespace.oid) {
                path.push(namespace.oid);
            }
        }
        path
    }

    /// The namespaces in which a bare name is looked up, in order.
    pub fn path(&self) -> &[Oid] {
        self.path.get_or_init(|| {
            let explicit = self.explicit_path();
            let implicit = [self.oid(self.temporary_schema), CATALOG_NAMESPACE];
            let implicit = implicit.into_iter().filter(|oid| *oid != 0 && !explicit.contains(oid));
            implicit.chain(explicit.iter().copied()).collect()
        })
    }

    /// The class that a bare name means.
    pub fn class_on_path(&self, name: &str) -> Option<&Class> {
        self.path().iter().find_map(|&namespace| self.directory().class_named(namespace, name))
    }

    pub fn is_visible(&self, class: &Class) -> bool {
        self.class_on_path(&class.name).is_some_and(|found| found.oid == class.oid)
    }

    pub fn qualified(&self, namespace: Oid, name: &str) -> String {
        let is_own = namespace == self.oid(self.temporary_schema);
        let schema = if is_own { TEMPORARY_SCHEMA } else { self.namespace_name(namespace) };
        format!("{}.{}", quoted(schema), quoted(name))
    }

    /// As SQL in this session would name it: with its schema only if that is needed.
    pub fn class_name(&self, class: &Class) -> String {
        if self.is_visible(class) {
            quoted(&class.name)
        } else {
            self.qualified(class.namespace, &class.name)
        }
    }

    /// The same for a table, view or sequence.
    pub fn relation_name(&self, object: ObjectId) -> String {
        self.directory().class(self.oid(object)).map(|class| self.class_name(class)).unwrap_or_default()
    }
}
