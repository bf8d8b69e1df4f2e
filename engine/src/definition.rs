//! Reads CREATE TABLE into a table definition, and settles its placement.

use datafusion::sql::sqlparser::ast::helpers::stmt_create_table::CreateTableBuilder;
use datafusion::sql::sqlparser::ast::{
    ColumnOption, CreateTable, CreateTableOptions, Expr, Ident, PrimaryKeyConstraint, SqlOption,
    TableConstraint,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::keys::KeyBytes;
use kindred_catalog::{
    Column, ColumnId, ObjectId, Placement, PrimaryKey, Result, SqlError, SqlState, SqlType, Table, TableId,
};
use kindred_cluster::fresh_id;
use kindred_planner::sql::{identifier, sql_type};

use crate::names::{option_text, repeated_column, syntax_error, table_name};
use crate::settings::boolean;

const COLUMNS_MAX: usize = 1600;
const KEY_COLUMNS_MAX: usize = 32;
pub const BACKUPS_DEFAULT: u8 = 1;

/// `selected` holds the columns of the query in `CREATE TABLE ... AS`.
pub fn define(
    create: &CreateTable,
    selected: Option<&[(String, SqlType)]>,
    default_affinity: &str,
) -> Result<Table> {
    refuse_unbuilt_clauses(create)?;
    let mut table = Table {
        object: ObjectId(fresh_id()),
        schema: ObjectId::FIRST_SCHEMA,
        name: table_name(&create.name)?,
        id: TableId(fresh_id()),
        backups: BACKUPS_DEFAULT,
        ..Table::default()
    };
    match selected {
        Some(_) if !create.columns.is_empty() || !create.constraints.is_empty() => {
            return Err(SqlError::unsupported("a column list in CREATE TABLE AS")
                .hint("Name the columns in the query."));
        }
        Some(selected) => {
            selected.iter().try_for_each(|(name, of)| add_column(&mut table, name.clone(), *of))?
        }
        None => declare_columns(&mut table, create)?,
    }
    if table.columns.is_empty() {
        return Err(SqlError::unsupported("a table with no columns"));
    }
    place(&mut table, &create.table_options, default_affinity)?;
    if table.primary_key.is_none() {
        table.columns.push(Column::row_id());
    }
    // Refuses now a type that the first row would be refused for.
    let schema = table.schema();
    for column in table.sort_columns() {
        KeyBytes::encode(&[arrow::array::new_empty_array(schema.field(column).data_type())])?;
    }
    Ok(table)
}

fn refuse_unbuilt_clauses(create: &CreateTable) -> Result<()> {
    if create.temporary {
        return Err(SqlError::unsupported("a temporary table"));
    }
    let understood = CreateTableBuilder::new(create.name.clone())
        .if_not_exists(create.if_not_exists)
        .columns(create.columns.clone())
        .constraints(create.constraints.clone())
        .table_options(create.table_options.clone())
        .query(create.query.clone());
    if understood.build() == *create {
        return Ok(());
    }
    Err(SqlError::unsupported("this form of CREATE TABLE")
        .hint("It takes columns, a primary key, WITH (...) and AS."))
}

fn add_column(table: &mut Table, name: String, sql_type: SqlType) -> Result<()> {
    if table.columns.len() == COLUMNS_MAX {
        return Err(SqlError::new(
            SqlState::TOO_MANY_COLUMNS,
            format!("tables can have at most {COLUMNS_MAX} columns"),
        ));
    }
    if table.position(&name).is_some() {
        return Err(repeated_column(&name));
    }
    table.columns.push(Column::new(ColumnId(table.columns.len() as u32), name, sql_type));
    Ok(())
}

fn declare_columns(table: &mut Table, create: &CreateTable) -> Result<()> {
    for (position, column) in create.columns.iter().enumerate() {
        let name = identifier(&column.name);
        add_column(table, name.clone(), sql_type(&column.data_type)?)?;
        for option in &column.options {
            match &option.option {
                ColumnOption::Null
                    if column.options.iter().any(|other| other.option == ColumnOption::NotNull) =>
                {
                    return Err(syntax_error(format!(
                        "conflicting NULL/NOT NULL declarations for column \"{name}\""
                    )));
                }
                ColumnOption::Null => {}
                ColumnOption::NotNull => table.columns[position].nullable = false,
                ColumnOption::PrimaryKey(key) => {
                    set_key(table, key, option.name.as_ref(), vec![name.clone()])?
                }
                other => return Err(SqlError::unsupported(format_args!("the column clause {other}"))),
            }
        }
    }
    for constraint in &create.constraints {
        let TableConstraint::PrimaryKey(key) = constraint else {
            return Err(SqlError::unsupported(format_args!("the constraint {constraint}")));
        };
        let names = key.columns.iter().map(|column| match &column.column.expr {
            Expr::Identifier(name) => Ok(identifier(name)),
            other => Err(syntax_error(format!("a primary key lists columns, not {other}"))),
        });
        set_key(table, key, key.name.as_ref(), names.collect::<Result<_>>()?)?;
    }
    Ok(())
}

fn set_key(
    table: &mut Table,
    key: &PrimaryKeyConstraint,
    name: Option<&Ident>,
    columns: Vec<String>,
) -> Result<()> {
    if table.primary_key.is_some() {
        let message = format!("multiple primary keys for table \"{}\" are not allowed", table.name);
        return Err(SqlError::new(SqlState::INVALID_TABLE_DEFINITION, message));
    }
    if key.characteristics.is_some() || !key.index_options.is_empty() {
        return Err(SqlError::unsupported("a primary key with options"));
    }
    let columns = key_positions(table, &columns, "primary key")?;
    columns.iter().for_each(|&column| table.columns[column].nullable = false);
    let name = name.map_or_else(|| format!("{}_pkey", table.name), identifier);
    table.primary_key = Some(PrimaryKey { name, columns });
    Ok(())
}

/// `role` is what messages call the key.
fn key_positions(table: &Table, names: &[String], role: &str) -> Result<Vec<usize>> {
    if names.len() > KEY_COLUMNS_MAX {
        let message = format!("cannot use more than {KEY_COLUMNS_MAX} {role} columns");
        return Err(SqlError::new(SqlState::TOO_MANY_COLUMNS, message));
    }
    let position = |(number, name): (usize, &String)| {
        if names[..number].contains(name) {
            return Err(SqlError::new(
                SqlState::DUPLICATE_COLUMN,
                format!("{role} column \"{name}\" appears twice"),
            ));
        }
        let missing =
            || SqlError::new(SqlState::UNDEFINED_COLUMN, format!("{role} column \"{name}\" does not exist"));
        table.position(name).ok_or_else(missing)
    };
    names.iter().enumerate().map(position).collect()
}

fn place(table: &mut Table, options: &CreateTableOptions, default_affinity: &str) -> Result<()> {
    let options = match options {
        CreateTableOptions::None => &[],
        CreateTableOptions::With(options) => options.as_slice(),
        other => return Err(SqlError::unsupported(format_args!("the table clause {other}"))),
    };
    let (mut affinity, mut is_replicated, mut seen) = (None, false, Vec::new());
    for option in options {
        let (name, value) = match option {
            SqlOption::KeyValue { key, value } => (identifier(key), option_text(value)?),
            SqlOption::Ident(key) => (identifier(key), "true".to_owned()),
            other => return Err(syntax_error(format!("syntax error at or near \"{other}\""))),
        };
        let invalid = || bad_option(format!("invalid value for option \"{name}\": \"{value}\""));
        match name.as_str() {
            _ if seen.contains(&name) => {
                return Err(bad_option(format!("parameter \"{name}\" specified more than once")));
            }
            "affinity" => {
                affinity = Some(key_positions(table, &column_list(&value).ok_or_else(invalid)?, "affinity")?)
            }
            "backups" => {
                table.backups = value.parse().map_err(|_| invalid().detail("Valid values are 0 to 255."))?
            }
            "replicated" => is_replicated = boolean(&value).ok_or_else(invalid)?,
            // A hint about pages on disk, which cannot change an answer.
            "fillfactor" => {}
            _ => {
                let error = bad_option(format!("unrecognized parameter \"{name}\""));
                return Err(error.hint("A table takes affinity, backups and replicated."));
            }
        }
        seen.push(name);
    }
    if is_replicated && seen.iter().any(|name| name == "affinity" || name == "backups") {
        return Err(bad_option("a replicated table takes no affinity and no backups")
            .detail("Every member holds all its rows."));
    }
    let by_default = || key_positions(table, &column_list(default_affinity)?, "affinity").ok();
    let by_key = || table.primary_key.as_ref().map(|key| key.columns.clone());
    table.placement = match affinity.or_else(by_default).or_else(by_key) {
        _ if is_replicated => Placement::Replicated,
        Some(columns) => Placement::Affinity(columns),
        None => Placement::Spread,
    };
    match table.affinity().iter().find(|column| !table.key_columns().contains(column)) {
        Some(&column) if table.primary_key.is_some() => {
            Err(SqlError::unsupported("a primary key that omits the affinity")
                .hint(format!("Add \"{}\" to the primary key.", table.columns[column].name)))
        }
        _ => Ok(()),
    }
}

/// The names in a text such as `shop, "Shelf"`, folded as in SQL.
fn column_list(text: &str) -> Option<Vec<String>> {
    let mut parser = Parser::new(&PostgreSqlDialect {}).try_with_sql(text).ok()?;
    let names = parser.parse_comma_separated(Parser::parse_identifier).ok()?;
    (parser.peek_token().token == Token::EOF).then(|| names.iter().map(identifier).collect())
}

fn bad_option(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}
