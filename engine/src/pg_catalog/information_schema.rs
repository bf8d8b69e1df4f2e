//! The views of the SQL standard. Each shows only what the current role owns or has a privilege on.

use kindred_catalog::access::{Grant, Privileges, Securable};
use kindred_catalog::{
    ColumnDefault, Deferral, ForeignKey, Identity, IndexItem, Object, ObjectId, Result, Sequence, SqlType,
    View,
};

use super::CATALOG_SCHEMA;
use super::definitions::{Tree, action_name};
use super::directory::{Attribute, Class, Constraint, Rule, column_names};
use super::relations::{Out, fill};
use super::scene::Scene;
use super::server::COLLATIONS;

/// The most bytes that a character takes.
const CHARACTER_BYTES_MAX: u32 = 4;
const TEXT_BYTES_MAX: u32 = 1 << 30;

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "YES" } else { "NO" }
}

impl Scene {
    fn database_name(&self) -> &str {
        self.name(self.database)
    }

    fn owns(&self, object: ObjectId) -> bool {
        self.rights.owns(self.catalog(), object)
    }

    /// With no `column`, a privilege on any column is enough.
    fn may_know(&self, class: &Class, column: Option<&Attribute>) -> bool {
        let has_any =
            |id| !self.rights.held_on_column(self.catalog(), id, column.map(|own| own.id)).is_empty();
        !self.is_others_temporary(class.namespace)
            && class.object().is_none_or(|id| self.owns(id) || has_any(id))
    }

    /// Tables and views.
    fn known_relations(&self) -> impl Iterator<Item = &Class> {
        self.directory()
            .classes
            .iter()
            .filter(|class| ['r', 'v'].contains(&class.letter()) && self.may_know(class, None))
    }

    fn known_constraints(&self) -> impl Iterator<Item = &Constraint> {
        let tables = self.tables().filter(|(class, _)| self.may_know(class, None));
        tables.flat_map(|(_, table)| self.directory().constraints_of(table.object))
    }

    fn identity_sequence(&self, column: &Attribute) -> Option<&Sequence> {
        let ColumnDefault::Sequence(id, Some(_)) = column.stored?.default.as_ref()? else { return None };
        crate::sequences::find(self.catalog(), *id).ok().map(|sequence| &**sequence)
    }
}

pub fn catalog_name(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for name in [scene.database_name()] => { catalog_name: name });
    Ok(())
}

pub fn schemata(scene: &Scene, out: &mut Out) -> Result<()> {
    let may_know = |id| scene.owns(id) || !scene.rights.held(scene.catalog(), id).is_empty();
    fill!(out, for namespace in scene.directory().namespaces.iter().filter(|own| own.object.is_none_or(may_know)) => {
        catalog_name: scene.database_name(),
        schema_name: &namespace.name,
        schema_owner: scene.name(scene.owner(namespace.object)),
    });
    Ok(())
}

pub fn tables(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for class in scene.known_relations() => {
        table_catalog: scene.database_name(),
        table_schema: scene.namespace_name(class.namespace),
        table_name: &class.name,
        table_type: match class.letter() {
            _ if scene.is_temporary(class.namespace) => "LOCAL TEMPORARY",
            'r' => "BASE TABLE",
            _ => "VIEW",
        },
        is_insertable_into: yes_or_no(class.table().is_some()),
        is_typed: "NO",
    });
    Ok(())
}

/// Precision, its radix, and scale.
fn digits(of: SqlType) -> (Option<i32>, Option<i32>, Option<i32>) {
    match of {
        SqlType::SmallInt | SqlType::Integer | SqlType::BigInt => {
            (Some(8 * i32::from(of.size())), Some(2), Some(0))
        }
        SqlType::Real => (Some(24), Some(2), None),
        SqlType::Double => (Some(53), Some(2), None),
        SqlType::Numeric(own) => (own.map(|own| own.0.into()), Some(10), own.map(|own| own.1.into())),
        _ => (None, None, None),
    }
}

pub fn columns(scene: &Scene, out: &mut Out) -> Result<()> {
    let columns = scene
        .known_relations()
        .flat_map(Class::attributes)
        .filter(|own| scene.may_know(own.class, Some(own)));
    fill!(out, for (of, identity, column) in columns.map(|own| (own.sql_type, scene.identity_sequence(&own), own)) => {
        table_catalog: scene.database_name(),
        table_schema: scene.namespace_name(column.class.namespace),
        table_name: &column.class.name,
        column_name: column.name,
        ordinal_position: column.number,
        column_default: column.stored.map(|own| scene.default_text(own, false)).transpose()?.flatten(),
        is_nullable: yes_or_no(column.nullable),
        data_type: match of {
            _ if of.element().is_some() => "ARRAY",
            SqlType::Enum(_) => "USER-DEFINED",
            _ => of.name(),
        },
        character_maximum_length: if let SqlType::Varchar(length) | SqlType::Char(length) = of { length } else { None },
        character_octet_length: match of {
            SqlType::Varchar(Some(length)) | SqlType::Char(Some(length)) => Some(length * CHARACTER_BYTES_MAX),
            SqlType::Text | SqlType::Varchar(None) | SqlType::Char(None) => Some(TEXT_BYTES_MAX),
            _ => None,
        },
        numeric_precision: digits(of).0,
        numeric_precision_radix: digits(of).1,
        numeric_scale: digits(of).2,
        datetime_precision: match of {
            SqlType::Date => Some(0),
            SqlType::Time | SqlType::Timestamp | SqlType::TimestampTz | SqlType::Interval => Some(6),
            SqlType::Rounded(..) => Some(of.modifier()),
            _ => None,
        },
        udt_catalog: scene.database_name(),
        udt_schema: scene.namespace_name(scene.type_namespace(of)),
        udt_name: scene.short_type_name(of),
        dtd_identifier: column.number.to_string(),
        is_self_referencing: "NO",
        is_identity: yes_or_no(identity.is_some()),
        identity_generation: column.stored.and_then(|own| own.identity())
            .map(|own| if own == Identity::Always { "ALWAYS" } else { "BY DEFAULT" }),
        identity_start: identity.map(|own| own.start.to_string()),
        identity_increment: identity.map(|own| own.increment.to_string()),
        identity_maximum: identity.map(|own| own.greatest.to_string()),
        identity_minimum: identity.map(|own| own.least.to_string()),
        identity_cycle: yes_or_no(identity.is_some_and(|own| own.cycles)),
        is_generated: "NEVER",
        is_updatable: yes_or_no(column.stored.is_some()),
    });
    Ok(())
}

pub fn views(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for class in scene.known_relations().filter(|class| class.letter() == 'v') => {
        table_catalog: scene.database_name(),
        table_schema: scene.namespace_name(class.namespace),
        table_name: &class.name,
        view_definition: scene.view_definition(class)?.filter(|_| class.object().is_some_and(|id| scene.owns(id))),
        check_option: "NONE",
        is_updatable: "NO",
        is_insertable_into: "NO",
        is_trigger_updatable: "NO",
        is_trigger_deletable: "NO",
        is_trigger_insertable_into: "NO",
    });
    Ok(())
}

/// Each view with each of the current role's tables and views that it reads.
fn view_uses(scene: &Scene) -> impl Iterator<Item = (&View, &Class)> {
    scene.directory().classes.iter().filter_map(Class::view).flat_map(move |view| {
        let read = std::collections::BTreeSet::from_iter(view.query.objects().filter(|&id| scene.owns(id)));
        let classes = read.into_iter().filter_map(|id| scene.directory().class(scene.oid(id)));
        classes.filter(|class| class.sequence().is_none()).map(move |class| (view, class))
    })
}

/// Fills a view of `view_uses`.
macro_rules! fill_uses {
    ($scene:ident, $out:ident, for ($view:ident, $class:ident, $rest:pat) in $rows:expr => { $($columns:tt)* }) => {
        fill!($out, for ($view, $class, $rest) in $rows => {
            view_catalog: $scene.database_name(),
            view_schema: $scene.name($view.schema),
            view_name: &$view.name,
            table_catalog: $scene.database_name(),
            table_schema: $scene.namespace_name($class.namespace),
            table_name: &$class.name,
            $($columns)*
        })
    };
}

pub fn view_table_usage(scene: &Scene, out: &mut Out) -> Result<()> {
    fill_uses!(scene, out, for (view, class, ()) in view_uses(scene).map(|(view, class)| (view, class, ())) => {});
    Ok(())
}

pub fn view_column_usage(scene: &Scene, out: &mut Out) -> Result<()> {
    let uses = view_uses(scene).flat_map(|(view, class)| {
        let is_read = move |column: &Attribute| {
            let references = view.query.references.iter().filter(|own| Some(own.object) == class.object());
            references.flat_map(|own| &own.columns).any(|own| own.is_read && own.id == column.id)
        };
        class.attributes().into_iter().filter(is_read).map(move |column| (view, class, column.name))
    });
    fill_uses!(scene, out, for (view, class, column) in uses => { column_name: column });
    Ok(())
}

pub fn sequences(scene: &Scene, out: &mut Out) -> Result<()> {
    let is_shown = |class: &Class, sequence: &Sequence| {
        scene.may_know(class, None) && !crate::ddl::is_identity(scene.catalog(), sequence)
    };
    fill!(out, for (class, sequence) in scene.sequences().filter(|(class, own)| is_shown(class, own)) => {
        sequence_catalog: scene.database_name(),
        sequence_schema: scene.namespace_name(class.namespace),
        sequence_name: &class.name,
        data_type: sequence.sql_type.name(),
        numeric_precision: digits(sequence.sql_type).0,
        numeric_precision_radix: 2,
        numeric_scale: 0,
        start_value: sequence.start.to_string(),
        minimum_value: sequence.least.to_string(),
        maximum_value: sequence.greatest.to_string(),
        increment: sequence.increment.to_string(),
        cycle_option: yes_or_no(sequence.cycles),
    });
    Ok(())
}

/// Fills a view whose rows each name a constraint.
macro_rules! fill_constraints {
    ($scene:ident, $out:ident, for ($own:ident, $rest:pat) in $rows:expr => { $($columns:tt)* }) => {
        fill!($out, for ($own, $rest) in $rows => {
            constraint_catalog: $scene.database_name(),
            constraint_schema: $scene.name($own.table.schema),
            constraint_name: $own.name().into_owned(),
            $($columns)*
        })
    };
}

fn with_keys<'a>(
    constraints: impl Iterator<Item = &'a Constraint>,
) -> impl Iterator<Item = (&'a Constraint, Option<&'a ForeignKey>)> {
    constraints.map(|own| (own, own.foreign_key()))
}

pub fn table_constraints(scene: &Scene, out: &mut Out) -> Result<()> {
    fill_constraints!(scene, out, for (own, key) in with_keys(scene.known_constraints()) => {
        table_catalog: scene.database_name(),
        table_schema: scene.name(own.table.schema),
        table_name: &own.table.name,
        constraint_type: match own.rule {
            Rule::Key { is_primary, .. } => if is_primary { "PRIMARY KEY" } else { "UNIQUE" },
            Rule::References(_) => "FOREIGN KEY",
            Rule::Check(_) | Rule::NotNull => "CHECK",
        },
        is_deferrable: yes_or_no(key.is_some_and(|key| key.deferral != Deferral::NotDeferrable)),
        initially_deferred: yes_or_no(key.is_some_and(|key| key.deferral == Deferral::InitiallyDeferred)),
        enforced: "YES",
        nulls_distinct: matches!(own.rule, Rule::Key { is_primary: false, .. }).then_some("YES"),
    });
    Ok(())
}

pub fn check_constraints(scene: &Scene, out: &mut Out) -> Result<()> {
    let owned = scene.directory().constraints.iter().filter(|own| scene.owns(own.table.object));
    let checks = owned.filter(|own| matches!(own.rule, Rule::Check(_) | Rule::NotNull));
    fill_constraints!(scene, out, for (own, _) in with_keys(checks) => {
        check_clause: scene.tree_text(Tree::Check, own.oid, false)?
            .unwrap_or_else(|| format!("{} IS NOT NULL", column_names(&own.table, &own.columns).concat())),
    });
    Ok(())
}

pub fn key_column_usage(scene: &Scene, out: &mut Out) -> Result<()> {
    let keys =
        scene.known_constraints().filter(|own| matches!(own.rule, Rule::Key { .. } | Rule::References(_)));
    let columns = keys.flat_map(|own| {
        column_names(&own.table, &own.columns).into_iter().enumerate().map(move |at| (own, at))
    });
    fill_constraints!(scene, out, for (own, (at, name)) in columns => {
        table_catalog: scene.database_name(),
        table_schema: scene.name(own.table.schema),
        table_name: &own.table.name,
        column_name: name,
        ordinal_position: at + 1,
        position_in_unique_constraint: own.foreign_key().and_then(|key| {
            let items = &scene.directory().parent_index(key)?.1.definition.items;
            Some(1 + items.iter().filter_map(IndexItem::column).position(|id| id == key.parent_columns[at])?)
        }),
    });
    Ok(())
}

pub fn referential_constraints(scene: &Scene, out: &mut Out) -> Result<()> {
    let parent = |key| scene.directory().parent_index(key).filter(|(_, index)| index.constraint.is_some());
    let keys =
        scene.known_constraints().filter_map(|own| own.foreign_key().map(|key| (own, (key, parent(key)))));
    fill_constraints!(scene, out, for (own, (key, parent)) in keys => {
        unique_constraint_catalog: parent.map(|_| scene.database_name()),
        unique_constraint_schema: parent.map(|(class, _)| scene.namespace_name(class.namespace)),
        unique_constraint_name: parent.map(|(class, _)| &class.name),
        match_option: if key.match_full { "FULL" } else { "NONE" },
        update_rule: action_name(key.on_update),
        delete_rule: action_name(key.on_delete),
    });
    Ok(())
}

/// Each constraint with the table and the columns that it uses. Those of a foreign key are its parent's.
fn constraint_uses(
    scene: &Scene,
) -> impl Iterator<Item = (&Constraint, (&kindred_catalog::Table, Vec<&str>))> {
    with_keys(scene.directory().constraints.iter()).filter_map(|(own, key)| {
        let (table, columns) = match key {
            Some(key) => (scene.catalog().table(key.parent)?, &key.parent_columns),
            None => (&own.table, &own.columns),
        };
        scene.owns(table.object).then(|| (own, (&**table, column_names(table, columns))))
    })
}

pub fn constraint_table_usage(scene: &Scene, out: &mut Out) -> Result<()> {
    let keys =
        constraint_uses(scene).filter(|(own, _)| matches!(own.rule, Rule::Key { .. } | Rule::References(_)));
    fill_constraints!(scene, out, for (own, (table, _)) in keys => {
        table_catalog: scene.database_name(),
        table_schema: scene.name(table.schema),
        table_name: &table.name,
    });
    Ok(())
}

pub fn constraint_column_usage(scene: &Scene, out: &mut Out) -> Result<()> {
    let uses = constraint_uses(scene)
        .flat_map(|(own, (table, names))| names.into_iter().map(move |name| (own, (table, name))));
    fill_constraints!(scene, out, for (own, (table, name)) in uses => {
        table_catalog: scene.database_name(),
        table_schema: scene.name(table.schema),
        table_name: &table.name,
        column_name: name,
    });
    Ok(())
}

/// One privilege of one grant.
struct Granted<'a> {
    class: &'a Class,
    grant: Grant,
    name: &'static str,
    is_grantable: bool,
}

/// Those among `wanted` that the current role gave or got.
fn granted<'a>(scene: &Scene, class: &'a Class, grants: &[Grant], wanted: Privileges) -> Vec<Granted<'a>> {
    let (owner, mut rows) = (scene.owner(class.object()), Vec::new());
    for &grant in
        grants.iter().filter(|own| scene.rights.acts_as(own.grantee) || scene.rights.acts_as(own.grantor))
    {
        let held = Privileges::EACH.into_iter().filter(|each| (grant.privileges & wanted).contains(each.0));
        rows.extend(held.map(|(one, name, _)| Granted {
            class,
            grant,
            name,
            is_grantable: grant.grantee == owner || grant.grantable.contains(one),
        }));
    }
    rows
}

/// Fills a view of privileges.
macro_rules! fill_privileges {
    ($scene:ident, $out:ident, for ($own:ident, $rest:pat) in $rows:expr => { $($columns:tt)* }) => {
        fill!($out, for ($own, $rest) in $rows => {
            grantor: $scene.name($own.grant.grantor),
            grantee: $scene.catalog().get($own.grant.grantee).map_or("PUBLIC", Object::name),
            table_catalog: $scene.database_name(),
            table_schema: $scene.namespace_name($own.class.namespace),
            table_name: &$own.class.name,
            privilege_type: $own.name,
            is_grantable: yes_or_no($own.is_grantable),
            $($columns)*
        })
    };
}

fn grants_on_tables(scene: &Scene, out: &mut Out, is_shown: fn(&Scene, &Grant) -> bool) -> Result<()> {
    for (class, id) in scene.known_relations().filter_map(|class| Some((class, class.object()?))) {
        let wanted = Securable::Table.privileges() - Privileges::MAINTAIN;
        let rows = granted(scene, class, &scene.catalog().access(id).grants_on(Securable::Table), wanted);
        let rows =
            rows.iter().filter(|own| is_shown(scene, &own.grant)).map(|own| (own, own.name == "SELECT"));
        fill_privileges!(scene, out, for (own, is_select) in rows => { with_hierarchy: yes_or_no(is_select) });
    }
    Ok(())
}

pub fn table_privileges(scene: &Scene, out: &mut Out) -> Result<()> {
    grants_on_tables(scene, out, |_, _| true)
}

/// Leaves out what the current role has only as one of `PUBLIC`.
pub fn role_table_grants(scene: &Scene, out: &mut Out) -> Result<()> {
    grants_on_tables(scene, out, |scene, grant| {
        grant.grantee != ObjectId::PUBLIC || scene.rights.acts_as(grant.grantor)
    })
}

pub fn column_privileges(scene: &Scene, out: &mut Out) -> Result<()> {
    for (class, id) in scene.known_relations().filter_map(|class| Some((class, class.object()?))) {
        let access = scene.catalog().access(id);
        let rows = class.attributes().into_iter().flat_map(|column| {
            let mut grants = access.grants_on(Securable::Table).into_owned();
            access
                .column_grants
                .get(&column.id)
                .into_iter()
                .flatten()
                .for_each(|own| own.add_to(&mut grants));
            granted(scene, class, &grants, Privileges::OF_COLUMNS)
                .into_iter()
                .map(move |own| (own, column.name))
        });
        fill_privileges!(scene, out, for (own, name) in rows => { column_name: name });
    }
    Ok(())
}

pub fn enabled_roles(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for role in scene.catalog().roles().filter(|role| scene.rights.acts_as(role.object)) => {
        role_name: &role.name,
    });
    Ok(())
}

pub fn applicable_roles(scene: &Scene, out: &mut Out) -> Result<()> {
    for role in scene.catalog().roles().filter(|role| scene.rights.acts_as(role.object)) {
        fill!(out, for membership in &role.memberships => {
            grantee: &role.name,
            role_name: scene.name(membership.role),
            is_grantable: yes_or_no(membership.is_admin),
        });
    }
    Ok(())
}

pub fn character_sets(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for name in ["UTF8"] => {
        character_set_name: name,
        character_repertoire: "UCS",
        form_of_use: name,
        default_collate_catalog: scene.database_name(),
    });
    Ok(())
}

pub fn collations(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (_, name, ..) in COLLATIONS => {
        collation_catalog: scene.database_name(),
        collation_schema: CATALOG_SCHEMA,
        collation_name: name,
        pad_attribute: "NO PAD",
    });
    Ok(())
}
