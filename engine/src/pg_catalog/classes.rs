//! Tables, views, sequences and indexes, with their columns and constraints.

use kindred_catalog::access::Privileges;
use kindred_catalog::{Deferral, Identity, IndexItem, Placement, ReferentialAction, Result, Table};

use super::definitions::Tree;
use super::directory::{Class, Kind, Rule, column_numbers};
use super::relations::{Out, fill};
use super::scene::Scene;
use super::server::{HEAP, method_oid};
use super::types::{alignment, collation, is_by_value, length, storage};
use super::value::Value;
use crate::ddl::BACKUPS_DEFAULT;
use crate::names::quoted;

/// While it is off, no table shows options, so that a dump restores into PostgreSQL.
const SHOW_PLACEMENT: &str = "kindred.show_placement";

/// What `WITH (...)` must say to place a new table as this one is placed.
fn placement_options(table: &Table) -> Vec<String> {
    let placement = match &table.placement {
        Placement::Replicated => Some("replicated=true".to_owned()),
        Placement::Affinity(columns) if table.placement_is_declared => {
            let names: Vec<_> = columns.iter().map(|&at| quoted(&table.columns[at].name)).collect();
            Some(format!("affinity={}", names.join(", ")))
        }
        _ => None,
    };
    let backups = (table.backups != BACKUPS_DEFAULT).then(|| format!("backups={}", table.backups));
    placement.into_iter().chain(backups).collect()
}

impl Scene {
    fn options(&self, class: &Class) -> Option<Vec<String>> {
        let options = match &class.kind {
            Kind::Table(table) if self.settings.get(SHOW_PLACEMENT) == Some("on") => placement_options(table),
            Kind::View(view, _) if self.catalog().access(view.object).is_invoker => {
                vec!["security_invoker=true".to_owned()]
            }
            _ => return None,
        };
        Some(options).filter(|options| !options.is_empty())
    }

    /// PostgreSQL enforces foreign keys with triggers, so clients look for keys only where this is set.
    fn has_triggers(&self, table: &Table) -> bool {
        !table.foreign_keys.is_empty() || self.directory().parents.contains(&table.object)
    }

    /// A guess from this member's copies.
    fn row_count(&self, table: &Table) -> Option<usize> {
        let may_see = self.rights.sees_all_of(self.catalog(), table.object);
        may_see.then(|| crate::context::estimated_rows(&self.engine.cluster, &self.statement, table))
    }
}

fn has_indexes(table: &Table) -> bool {
    table.primary_key.is_some() || !table.unique_keys.is_empty() || !table.indexes.is_empty()
}

pub fn pg_class(scene: &Scene, out: &mut Out) -> Result<()> {
    let access = |class: &Class| {
        class.object().filter(|_| class.index().is_none()).map(|id| scene.catalog().access(id))
    };
    fill!(out, for class in &scene.directory().classes => {
        oid: class.oid,
        relname: &class.name,
        relnamespace: class.namespace,
        relowner: scene.oid(scene.owner(class.object())),
        relam: match class.index() {
            Some(index) => method_oid(&index.definition.method),
            None => if class.letter() == 'r' { HEAP } else { 0 },
        },
        reltuples: class.table().and_then(|table| scene.row_count(table)).map_or(-1.0, |rows| rows as f64),
        relhasindex: class.table().is_some_and(|table| has_indexes(table)),
        relpersistence: if scene.is_temporary(class.namespace) { 't' } else { 'p' },
        relkind: class.letter(),
        relnatts: class.attributes().len(),
        relchecks: class.table().map_or(0, |table| table.checks.len()),
        relhasrules: class.view().is_some(),
        relhastriggers: class.table().is_some_and(|table| scene.has_triggers(table)),
        relrowsecurity: access(class).is_some_and(|access| access.has_row_security),
        relforcerowsecurity: access(class).is_some_and(|access| access.forces_row_security),
        relispopulated: true,
        relreplident: if class.table().is_some() { 'd' } else { 'n' },
        relacl: access(class).and_then(|access| Some(scene.acl(access.grants.as_ref()?))),
        reloptions: scene.options(class),
    });
    Ok(())
}

pub fn pg_attribute(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for column in scene.directory().classes.iter().flat_map(Class::attributes) => {
        attrelid: column.class.oid,
        attname: column.name,
        atttypid: scene.type_oid(column.sql_type),
        attlen: length(column.sql_type),
        attnum: column.number,
        atttypmod: column.sql_type.modifier(),
        attndims: i32::from(column.sql_type.is_array()),
        attbyval: is_by_value(column.sql_type),
        attalign: alignment(column.sql_type),
        attstorage: storage(column.sql_type),
        attnotnull: !column.nullable,
        atthasdef: column.stored.is_some_and(|own| own.default.is_some() && own.identity().is_none()),
        attidentity: match column.stored.and_then(|own| own.identity()) {
            Some(Identity::Always) => "a",
            Some(Identity::ByDefault) => "d",
            None => "",
        },
        attislocal: true,
        attcollation: collation(column.sql_type),
        attacl: column.class.object().filter(|_| column.class.index().is_none()).and_then(|id| {
            let access = scene.catalog().access(id);
            access.column_grants.get(&column.id).filter(|grants| !grants.is_empty()).map(|grants| scene.acl(grants))
        }),
    });
    Ok(())
}

pub fn pg_attrdef(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for default in &scene.directory().defaults => {
        oid: default.oid,
        adrelid: scene.oid(default.table.object),
        adnum: default.position + 1,
        adbin: Tree::Default.of(default.oid),
    });
    Ok(())
}

pub fn pg_index(scene: &Scene, out: &mut Out) -> Result<()> {
    let directory = scene.directory();
    let indexes = directory.classes.iter().filter_map(|class| Some((class.oid, class.index()?)));
    fill!(out, for (oid, index, items) in indexes.map(|(oid, index)| (oid, index, &index.definition.items)) => {
        indexrelid: oid,
        indrelid: scene.oid(index.table.object),
        indnatts: items.len() + index.included().count(),
        indnkeyatts: items.len(),
        indisunique: index.is_unique,
        indisprimary: index.is_primary,
        indimmediate: true,
        indisvalid: true,
        indisready: true,
        indislive: true,
        indkey: {
            let position = |item: &IndexItem| index.table.position_of(item.column()?);
            let positions = items.iter().map(position).chain(index.included().map(Some));
            Value::list(positions.map(|at| at.map_or(0, |at| at + 1)))
        },
        indcollation: Value::list(items.iter().map(|item| collation(index.type_of(item)))),
        indclass: Value::list(items.iter().map(|item| directory.operator_class(index, item).map(|own| own.oid))),
        indoption: Value::list(items.iter().map(|item| i32::from(item.is_descending) | i32::from(item.nulls_first) << 1)),
        indexprs: items.iter().any(|item| item.column().is_none()).then(|| Tree::Items.of(oid)),
        indpred: index.definition.condition.is_some().then(|| Tree::Predicate.of(oid)),
    });
    Ok(())
}

fn action_letter(action: ReferentialAction) -> char {
    match action {
        ReferentialAction::NoAction => 'a',
        ReferentialAction::Restrict => 'r',
        ReferentialAction::Cascade => 'c',
        ReferentialAction::SetNull => 'n',
        ReferentialAction::SetDefault => 'd',
    }
}

pub fn pg_constraint(scene: &Scene, out: &mut Out) -> Result<()> {
    let directory = scene.directory();
    fill!(out, for (own, key) in directory.constraints.iter().map(|own| (own, own.foreign_key())) => {
        oid: own.oid,
        conname: own.name().into_owned(),
        connamespace: scene.oid(own.table.schema),
        contype: match own.rule {
            Rule::Key { is_primary, .. } => if is_primary { 'p' } else { 'u' },
            Rule::Check(_) => 'c',
            Rule::References(_) => 'f',
            Rule::NotNull => 'n',
        },
        condeferrable: key.is_some_and(|key| key.deferral != Deferral::NotDeferrable),
        condeferred: key.is_some_and(|key| key.deferral == Deferral::InitiallyDeferred),
        conenforced: true,
        convalidated: own.is_validated(),
        conrelid: scene.oid(own.table.object),
        conindid: match own.rule {
            Rule::Key { index, .. } => index,
            _ => key.and_then(|key| directory.parent_index(key)).map_or(0, |(class, _)| class.oid),
        },
        confrelid: key.map_or(0, |key| scene.oid(key.parent)),
        confupdtype: key.map_or(' ', |key| action_letter(key.on_update)),
        confdeltype: key.map_or(' ', |key| action_letter(key.on_delete)),
        confmatchtype: key.map_or(' ', |key| if key.match_full { 'f' } else { 's' }),
        conislocal: true,
        connoinherit: matches!(own.rule, Rule::Key { .. } | Rule::References(_)),
        conkey: (!own.columns.is_empty()).then(|| column_numbers(&own.table, &own.columns)),
        confkey: key.and_then(|key| Some(column_numbers(scene.catalog().table(key.parent)?, &key.parent_columns))),
        conbin: matches!(own.rule, Rule::Check(_)).then(|| Tree::Check.of(own.oid)),
    });
    Ok(())
}

pub fn pg_sequence(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (class, sequence) in scene.sequences() => {
        seqrelid: class.oid,
        seqtypid: sequence.sql_type.oid(),
        seqstart: sequence.start,
        seqincrement: sequence.increment,
        seqmax: sequence.greatest,
        seqmin: sequence.least,
        seqcache: 1,
        seqcycle: sequence.cycles,
    });
    Ok(())
}

pub fn pg_rewrite(scene: &Scene, out: &mut Out) -> Result<()> {
    let rule =
        |class: &Class| if let Kind::View(_, rule) = class.kind { Some((class.oid, rule)) } else { None };
    fill!(out, for (view, rule) in scene.directory().classes.iter().filter_map(rule) => {
        oid: rule,
        rulename: "_RETURN",
        ev_class: view,
        ev_type: '1',
        ev_enabled: 'O',
        is_instead: true,
    });
    Ok(())
}

pub fn pg_tables(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for class in scene.directory().classes.iter().filter(|class| class.letter() == 'r') => {
        schemaname: scene.namespace_name(class.namespace),
        tablename: &class.name,
        tableowner: scene.name(scene.owner(class.object())),
        hasindexes: class.table().is_some_and(|table| has_indexes(table)),
        hasrules: false,
        hastriggers: class.table().is_some_and(|table| scene.has_triggers(table)),
        rowsecurity: class.object().is_some_and(|id| scene.catalog().access(id).has_row_security),
    });
    Ok(())
}

pub fn pg_views(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for class in scene.directory().classes.iter().filter(|class| class.letter() == 'v') => {
        schemaname: scene.namespace_name(class.namespace),
        viewname: &class.name,
        viewowner: scene.name(scene.owner(class.object())),
        definition: scene.view_definition(class)?,
    });
    Ok(())
}

pub fn pg_indexes(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (class, index) in scene.directory().classes.iter().filter_map(|own| Some((own, own.index()?))) => {
        schemaname: scene.namespace_name(class.namespace),
        tablename: &index.table.name,
        indexname: &class.name,
        indexdef: scene.index_definition(class.oid, 0, false)?,
    });
    Ok(())
}

pub fn pg_sequences(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (class, sequence) in scene.sequences().filter(|(own, _)| !scene.is_others_temporary(own.namespace)) => {
        schemaname: scene.namespace_name(class.namespace),
        sequencename: &class.name,
        sequenceowner: scene.name(scene.owner(sequence.object)),
        data_type: sequence.sql_type.oid(),
        start_value: sequence.start,
        min_value: sequence.least,
        max_value: sequence.greatest,
        increment_by: sequence.increment,
        cycle: sequence.cycles,
        cache_size: 1,
        last_value: scene.readable_position(class, Privileges::SELECT | Privileges::USAGE)?
            .and_then(|(value, is_called)| is_called.then_some(value)),
    });
    Ok(())
}

/// Kindred counts no scans or writes, so those columns are NULL.
pub fn pg_stat_tables(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (class, table) in scene.tables() => {
        relid: class.oid,
        schemaname: scene.namespace_name(class.namespace),
        relname: &class.name,
        n_live_tup: scene.row_count(table),
    });
    Ok(())
}
