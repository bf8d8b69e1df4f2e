//! The functions that read the catalog. They run on the coordinator, a row at a time.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use kindred_catalog::SqlType::{BigInt, Boolean, Double, Integer, InternalChar, Name, Oid, SmallInt, Text};
use kindred_catalog::access::{Privileges, Securable};
use kindred_catalog::{ObjectId, Reg, Result, SqlError, SqlState, SqlType};
use kindred_planner::sql::{CatalogFunction, KEYWORDS};

use super::definitions::Tree;
use super::dependencies::is_shared_catalog;
use super::names::is_miss;
use super::scene::Scene;
use super::server::{COLLATIONS, UTF8};
use super::sizes::{Stores, pretty_size};
use super::types::ROUTINES;
use super::value::{Value, of_array, to_array};
use crate::context::Context;
use crate::ddl::RESERVED;
use crate::names::missing_column;

const REGCLASS: SqlType = SqlType::Reg(Reg::Class);
const TEXTS: SqlType = Text.array();
/// The name of the one output of a function that gives a value and no rows.
const VALUE: &str = "";

type Run = fn(&Scene, &[Value]) -> Result<Value>;

#[derive(Clone)]
pub struct Function {
    pub name: &'static str,
    pub parameters: Cow<'static, [SqlType]>,
    /// The further ones may be left out, and are then NULL.
    required: usize,
    pub outputs: &'static [(&'static str, SqlType)],
    pub is_volatile: bool,
    /// Called only if no required argument is NULL. Rows are a list of lists.
    run: Run,
}

impl Function {
    pub fn gives_rows(&self) -> bool {
        self.outputs[0].0 != VALUE
    }

    /// One output for each row of arguments. That of a function that gives rows is a list.
    fn call(&self, scene: &Scene, output: usize, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let columns = arguments.iter().map(|array| of_array(array)).collect::<Result<Vec<_>>>()?;
        let mut columns: Vec<_> = columns.into_iter().map(Vec::into_iter).collect();
        let mut results = Vec::with_capacity(rows);
        for _ in 0..rows {
            let mut given: Vec<_> = columns.iter_mut().filter_map(Iterator::next).collect();
            given.resize(self.parameters.len(), Value::Null);
            let result = if given[..self.required].contains(&Value::Null) {
                Value::Null
            } else {
                (self.run)(scene, &given)?
            };
            results.push(match self.gives_rows() {
                true => Value::list(result.items().iter().map(|row| row.items()[output].clone())),
                false => result,
            });
        }
        let of = self.outputs[output].1;
        to_array(results, &if self.gives_rows() { of.array() } else { of }.arrow())
    }
}

/// Declares functions as `"name"(argument: Type, ...; optional: Type, ...) -> Type = value;`. One that
/// gives rows has `[column: Type, ...]` for its type.
macro_rules! functions {
    ($scene:ident; $($($mark:ident)? $name:literal($($argument:ident: $of:expr),* $(; $($optional:ident: $optional_of:expr),*)?)
        -> $result:tt = $value:expr;)*) => {
        &[$(Function {
            name: $name,
            parameters: Cow::Borrowed(&[$($of,)* $($($optional_of,)*)?]),
            required: <[&str]>::len(&[$(stringify!($argument)),*]),
            outputs: functions!(@outputs $result),
            is_volatile: functions!(@is_volatile $($mark)?),
            run: |$scene, arguments| {
                let ([$($argument,)* $($($optional,)*)?], _) = (arguments, $scene) else { return Ok(Value::Null) };
                Ok(Value::from($value))
            },
        }),*]
    };
    (@outputs [$($column:ident: $of:expr),*]) => { &[$((stringify!($column), $of)),*] };
    (@outputs ($of:expr)) => { &[(VALUE, $of)] };
    (@outputs $of:ident) => { &[(VALUE, $of)] };
    (@is_volatile volatile) => { true };
    (@is_volatile) => { false };
}

/// Those with a colon are for the binder's casts.
static DECLARED: &[Function] = functions! {
    scene;
    "reg:in"(kind: Oid, name: Text) -> Oid = scene.oid_of_name(reg(kind), name.text())?;
    "reg:out"(kind: Oid, oid: Oid) -> Text = scene.name_of_oid(reg(kind), oid.oid());
    "reg:in"(kind: Oid, names: TEXTS) -> (Oid.array()) = each(names, |name| scene.oid_of_name(reg(kind), name.text()))?;
    "reg:out"(kind: Oid, oids: Oid.array()) -> TEXTS = each(oids, |oid| Ok(scene.name_of_oid(reg(kind), oid.oid())))?;
    "to_regclass"(name: Text) -> REGCLASS = found(scene.oid_of_name(Reg::Class, name.text()))?;
    "to_regtype"(name: Text) -> (SqlType::Reg(Reg::Type)) = found(scene.oid_of_name(Reg::Type, name.text()))?;
    "to_regtypemod"(name: Text) -> Integer = found(scene.type_called(name.text()))?.map(SqlType::modifier);
    "to_regproc"(name: Text) -> (SqlType::Reg(Reg::Proc)) = found(scene.oid_of_name(Reg::Proc, name.text()))?;
    "to_regprocedure"(name: Text) -> (SqlType::Reg(Reg::Procedure)) = found(scene.oid_of_name(Reg::Procedure, name.text()))?;
    "to_regnamespace"(name: Text) -> (SqlType::Reg(Reg::Namespace)) = found(scene.oid_of_name(Reg::Namespace, name.text()))?;
    "to_regrole"(name: Text) -> (SqlType::Reg(Reg::Role)) = found(scene.oid_of_name(Reg::Role, name.text()))?;

    "format_type"(of: Oid; modifier: Integer) -> Text = scene.formatted_type(of.oid(), modifier.integer());
    "pg_get_expr"(tree: Text, _table: Oid; pretty: Boolean) -> Text =
        Tree::read(tree.text()).and_then(|(tree, oid)| scene.tree_text(tree, oid, pretty.is_true()))?;
    "pg_get_constraintdef"(oid: Oid; pretty: Boolean) -> Text = scene.constraint_definition(oid.oid(), pretty.is_true())?;
    "pg_get_indexdef"(oid: Oid; column: Integer, pretty: Boolean) -> Text =
        scene.index_definition(oid.oid(), column.integer().unwrap_or(0), pretty.is_true())?;
    "pg_get_viewdef"(oid: Oid; _pretty: Boolean) -> Text = view_definition(scene, oid)?;
    "pg_get_viewdef"(oid: Oid, _width: Integer) -> Text = view_definition(scene, oid)?;
    "pg_get_viewdef"(name: Text; _pretty: Boolean) -> Text = scene.view_definition(scene.class_called(name.text())?)?;
    "pg_get_serial_sequence"(table: Text, column: Text) -> Text = serial_sequence(scene, table.text(), column.text())?;
    "pg_get_userbyid"(oid: Oid) -> Name =
        scene.role(oid.oid()).map_or_else(|| format!("unknown (OID={})", oid.oid()), |role| role.name.clone());
    "pg_get_function_result"(oid: Oid) -> Text =
        ROUTINES.get(&oid.oid()).map(|own| format!("{}{}", if own.gives_rows { "SETOF " } else { "" }, own.result.name()));
    "pg_get_function_arguments"(oid: Oid) -> Text = ROUTINES.get(&oid.oid()).map(|own| own.parameter_list(", "));
    "pg_get_function_identity_arguments"(oid: Oid) -> Text = ROUTINES.get(&oid.oid()).map(|own| own.parameter_list(", "));

    // No OID is that of such an object, and PostgreSQL answers so for one that is not.
    "pg_get_functiondef"(_oid: Oid) -> Text = Value::Null;
    "pg_get_function_sqlbody"(_oid: Oid) -> Text = Value::Null;
    "pg_get_partkeydef"(_oid: Oid) -> Text = Value::Null;
    "pg_get_partition_constraintdef"(_oid: Oid) -> Text = Value::Null;
    "pg_get_statisticsobjdef"(_oid: Oid) -> Text = Value::Null;
    "pg_get_statisticsobjdef_columns"(_oid: Oid) -> Text = Value::Null;
    "pg_get_triggerdef"(_oid: Oid; _pretty: Boolean) -> Text = Value::Null;
    "pg_statistics_obj_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_conversion_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_operator_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_opfamily_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_ts_config_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_ts_dict_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_ts_parser_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_ts_template_is_visible"(_oid: Oid) -> Boolean = Value::Null;
    "pg_available_extensions"() -> [name: Name, default_version: Text, comment: Text] = Value::Null;
    "pg_partition_ancestors"(_table: REGCLASS) -> [relid: REGCLASS] = Value::Null;
    "pg_get_ruledef"(oid: Oid; _pretty: Boolean) -> Text = rule_definition(scene, oid)?;

    "obj_description"(oid: Oid; catalog: Name) -> Text = {
        let catalog = Some(catalog.text()).filter(|name| !name.is_empty());
        scene.description(oid.oid(), catalog, 0).filter(|_| scene.directory().shared(oid.oid()).is_none())
    };
    "shobj_description"(oid: Oid, catalog: Name) -> Text =
        scene.description(oid.oid(), Some(catalog.text()), 0).filter(|_| is_shared_catalog(catalog.text()));
    "col_description"(table: Oid, column: Integer) -> Text =
        scene.description(table.oid(), Some("pg_class"), column.integer().unwrap_or(0));

    "current_schemas"(implicit: Boolean) -> (Name.array()) = {
        let path = if implicit.is_true() { scene.path().to_vec() } else { scene.explicit_path() };
        Value::list(path.into_iter().map(|oid| scene.namespace_name(oid)))
    };
    "pg_table_is_visible"(oid: Oid) -> Boolean = scene.directory().class(oid.oid()).map(|class| scene.is_visible(class));
    "pg_type_is_visible"(oid: Oid) -> Boolean = scene.type_with_oid(oid.oid()).map(|of| scene.is_type_visible(of));
    "pg_function_is_visible"(oid: Oid) -> Boolean = ROUTINES.contains_key(&oid.oid()).then_some(true);
    "pg_collation_is_visible"(oid: Oid) -> Boolean = COLLATIONS.iter().any(|own| own.0 == oid.oid()).then_some(true);
    "pg_opclass_is_visible"(oid: Oid) -> Boolean =
        scene.directory().operator_classes.iter().any(|own| own.oid == oid.oid()).then_some(true);
    "pg_my_temp_schema"() -> Oid = scene.oid(scene.temporary_schema);
    "pg_is_other_temp_schema"(oid: Oid) -> Boolean = scene.is_others_temporary(oid.oid());
    "pg_relation_is_publishable"(table: REGCLASS) -> Boolean = scene.directory().class(table.oid()).map(|_| false);
    "pg_relation_is_updatable"(table: REGCLASS, _by_triggers: Boolean) -> Integer =
        scene.directory().class(table.oid()).and_then(|class| class.table()).map_or(0, |_| UPDATE_INSERT_DELETE);
    "pg_indexam_has_property"(method: Oid, property: Text) -> Boolean = has_property(method, property.text());
    "pg_tablespace_location"(_oid: Oid) -> Text = "";
    "pg_is_in_recovery"() -> Boolean = false;
    "pg_encoding_to_char"(encoding: Integer) -> Name = if encoding.integer() == Some(UTF8.into()) { "UTF8" } else { "" };
    "pg_char_to_encoding"(name: Name) -> Integer = if name.text().replace('-', "").eq_ignore_ascii_case("utf8") { UTF8 } else { -1 };
    "getdatabaseencoding"() -> Name = "UTF8";
    "pg_client_encoding"() -> Name = "UTF8";

    "pg_get_keywords"() -> [word: Text, catcode: InternalChar] = Value::list(KEYWORDS.split(' ').map(|word| {
        vec![word, if RESERVED.split(' ').any(|reserved| reserved == word) { "R" } else { "C" }]
    }));

    "acldefault"(kind: InternalChar, owner: Oid) -> TEXTS = scene.default_acl(kind.text(), owner.oid())?;
    "aclexplode"(acl: TEXTS) -> [grantor: Oid, grantee: Oid, privilege_type: Text, is_grantable: Boolean] =
        scene.exploded_acl(acl.items())?;
    "pg_options_to_table"(options: TEXTS) -> [option_name: Text, option_value: Text] = each(options, |option| {
        let (name, value) = option.text().split_once('=').unzip();
        Ok(vec![name.or(Some(option.text())), value])
    })?;
    "information_schema._pg_expandarray"(items: SmallInt.array()) -> [x: SmallInt, n: Integer] = numbered(items);
    "information_schema._pg_expandarray"(items: Oid.array()) -> [x: Oid, n: Integer] = numbered(items);
    "information_schema._pg_expandarray"(items: Integer.array()) -> [x: Integer, n: Integer] = numbered(items);
    "information_schema._pg_expandarray"(items: TEXTS) -> [x: Text, n: Integer] = numbered(items);

    volatile "pg_relation_size"(table: REGCLASS) -> BigInt = scene.relation_bytes(table.oid(), Stores::Rows)?;
    volatile "pg_relation_size"(table: REGCLASS, fork: Text) -> BigInt =
        scene.relation_bytes(table.oid(), Stores::Rows)?.map(|bytes| if fork.text() == "main" { bytes } else { 0 });
    volatile "pg_table_size"(table: REGCLASS) -> BigInt = scene.relation_bytes(table.oid(), Stores::Rows)?;
    volatile "pg_indexes_size"(table: REGCLASS) -> BigInt = scene.relation_bytes(table.oid(), Stores::Keys)?;
    volatile "pg_total_relation_size"(table: REGCLASS) -> BigInt = scene.relation_bytes(table.oid(), Stores::All)?;
    volatile "pg_database_size"(name: Name) -> BigInt =
        scene.database_bytes(crate::ddl::find_database(scene.catalog(), name.text())?)?;
    volatile "pg_database_size"(oid: Oid) -> BigInt = {
        let database = scene.directory().shared(oid.oid()).filter(|&id| scene.catalog().role(id).is_none());
        database.map(|id| scene.database_bytes(id)).transpose()?
    };
    "pg_size_pretty"(bytes: Double) -> Text = bytes.float().map(pretty_size);
    volatile "pg_sequence_last_value"(sequence: REGCLASS) -> BigInt =
        position(scene, sequence, Privileges::SELECT | Privileges::USAGE)?.and_then(|(value, is_called)| is_called.then_some(value));
    "pg_get_sequence_data"(sequence: REGCLASS) -> [last_value: BigInt, is_called: Boolean] = {
        let (value, is_called) = position(scene, sequence, Privileges::SELECT)?.unzip();
        vec![vec![Value::from(value), is_called.into()]]
    };
};

pub static FUNCTIONS: LazyLock<Vec<Function>> = LazyLock::new(|| {
    const ROLE: &[SqlType] = &[Name, Oid];
    const OBJECT: &[SqlType] = &[Text, Oid];
    const USUAL: &[&[SqlType]] = &[OBJECT, &[Text]];
    let inquiries: [(&str, &[&[SqlType]], Run); 9] = [
        ("has_table_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Table, given)),
        ("has_sequence_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Sequence, given)),
        ("has_schema_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Schema, given)),
        ("has_database_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Database, given)),
        ("has_type_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Type, given)),
        ("has_function_privilege", USUAL, |scene, given| scene.has_privilege(Securable::Function, given)),
        ("has_any_column_privilege", USUAL, Scene::has_any_column_privilege),
        ("has_column_privilege", &[OBJECT, &[Text, SmallInt], &[Text]], Scene::has_column_privilege),
        ("pg_has_role", &[ROLE, &[Text]], Scene::has_role),
    ];
    let mut all = DECLARED.to_vec();
    for (name, choices, run) in inquiries {
        all.extend(forms(name, choices, run).chain(forms(name, &[&[ROLE], choices].concat(), run)));
    }
    all.extend(forms("row_security_active", &[OBJECT], Scene::row_security_active));
    all
});

/// The forms of a test that takes, at each position, any one of several types.
fn forms(name: &'static str, choices: &[&[SqlType]], run: Run) -> impl Iterator<Item = Function> + use<> {
    let lists = choices.iter().fold(vec![Vec::new()], |lists, types| {
        lists.iter().flat_map(|list| types.iter().map(move |of| [list, &[*of][..]].concat())).collect()
    });
    let outputs = &[(VALUE, Boolean)];
    lists.into_iter().map(move |list| Function {
        name,
        required: list.len(),
        parameters: list.into(),
        outputs,
        is_volatile: false,
        run,
    })
}

/// The bits that `pg_relation_is_updatable` gives for a table.
const UPDATE_INSERT_DELETE: i32 = 4 | 8 | 16;

fn reg(type_oid: &Value) -> Reg {
    if let Some(SqlType::Reg(kind)) = SqlType::from_oid(type_oid.oid()) { kind } else { Reg::Class }
}

fn each<'a, T>(list: &'a Value, map: impl Fn(&'a Value) -> Result<T>) -> Result<Vec<Option<T>>> {
    list.items().iter().map(|item| (*item != Value::Null).then(|| map(item)).transpose()).collect()
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if is_miss(&error) { Ok(None) } else { Err(error) })
}

fn numbered(list: &Value) -> Value {
    Value::list(
        list.items().iter().zip(1..).map(|(item, number): (_, i32)| vec![item.clone(), number.into()]),
    )
}

fn view_definition(scene: &Scene, oid: &Value) -> Result<Option<String>> {
    scene.directory().class(oid.oid()).map_or(Ok(None), |class| scene.view_definition(class))
}

/// The only rules are those that stand for views.
fn rule_definition(scene: &Scene, oid: &Value) -> Result<Option<String>> {
    let is_it = |class: &&super::directory::Class| matches!(class.kind, super::directory::Kind::View(_, rule) if rule == oid.oid());
    let Some(view) = scene.directory().classes.iter().find(is_it) else { return Ok(None) };
    let rule = |query| {
        format!("CREATE RULE \"_RETURN\" AS ON SELECT TO {} DO INSTEAD {query}", scene.class_name(view))
    };
    Ok(scene.view_definition(view)?.map(rule))
}

fn serial_sequence(scene: &Scene, table: &str, column: &str) -> Result<Option<String>> {
    let class = scene.class_called(table)?;
    let id = class
        .attributes()
        .iter()
        .find(|own| own.name == column)
        .ok_or_else(|| missing_column(&class.name, column))?
        .id;
    let owner = Some((class.object().unwrap_or(ObjectId::ROOT), id));
    let found = scene.sequences().find(|(_, sequence)| sequence.owner == owner);
    Ok(found.map(|(sequence, _)| scene.qualified(sequence.namespace, &sequence.name)))
}

fn position(scene: &Scene, sequence: &Value, privileges: Privileges) -> Result<Option<(i64, bool)>> {
    match scene.directory().class(sequence.oid()) {
        Some(class) if class.sequence().is_none() => {
            Err(SqlError::new(SqlState::WRONG_OBJECT_TYPE, format!("\"{}\" is not a sequence", class.name)))
        }
        class => class.map_or(Ok(None), |class| scene.readable_position(class, privileges)),
    }
}

/// Every method of Kindred's is a sorted order, but only `btree` is declared with one.
fn has_property(method: &Value, property: &str) -> Option<bool> {
    match property {
        "can_order" | "can_unique" => Some(method.oid() == super::server::method_oid("btree")),
        "can_multi_col" | "can_include" => Some(true),
        "can_exclude" => Some(false),
        _ => None,
    }
}

/// The forms of a function, bound to one statement.
pub fn functions_named(context: &Context, name: &str) -> Vec<CatalogFunction> {
    let mut scene = None;
    let bound = |function: &'static Function| {
        let scene = Arc::clone(scene.get_or_insert_with(|| Arc::new(Scene::new(context))));
        CatalogFunction {
            parameters: &function.parameters,
            required: function.required,
            outputs: function.outputs,
            is_volatile: function.is_volatile,
            run: Arc::new(move |output, arguments, rows| function.call(&scene, output, arguments, rows)),
        }
    };
    FUNCTIONS.iter().filter(|function| function.name == name).map(bound).collect()
}
