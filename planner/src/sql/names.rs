//! What column names mean inside a query, and what names its outputs get.

use std::sync::Arc;

use datafusion::common::{Column, DFSchema, DFSchemaRef};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast;
use kindred_catalog::{Result, SqlError, SqlState};

use super::binder::{Binder, Typed};
use super::{identifier, plans, sql_type};

#[derive(Clone, Debug)]
pub(super) struct Named {
    pub name: String,
    pub value: Typed,
}

/// A table or subquery in `FROM`.
#[derive(Clone)]
pub(super) struct Relation {
    pub alias: String,
    pub columns: Vec<Named>,
    pub primary_key: Option<Vec<Column>>,
    /// If it is one of the system's relations, whose `tableoid` dumps read.
    pub system_name: Option<String>,
}

/// Everything that a `FROM` clause lets expressions name.
#[derive(Clone)]
pub(super) struct Names {
    pub relations: Vec<Relation>,
    /// What `*` and bare names see: a join's `USING` columns appear once, and first.
    pub columns: Vec<Named>,
    pub schema: DFSchemaRef,
}

impl Default for Names {
    fn default() -> Self {
        Self { relations: Vec::new(), columns: Vec::new(), schema: Arc::new(DFSchema::empty()) }
    }
}

impl Names {
    pub fn relation(&self, alias: &str) -> Option<&Relation> {
        self.relations.iter().find(|relation| relation.alias == alias)
    }

    /// The name of a plan column as the query spells it, for messages.
    pub fn spelling(&self, column: &Column) -> String {
        let spell = |relation: &Relation| {
            let found =
                relation.columns.iter().find(|named| named.value.expr.try_as_col() == Some(column))?;
            Some(format!("{}.{}", relation.alias, found.name))
        };
        self.relations.iter().find_map(spell).unwrap_or_else(|| column.name.clone())
    }
}

/// The one column with this name, if there is any.
pub(super) fn find<'a>(columns: &'a [Named], name: &str) -> Result<Option<&'a Typed>> {
    let mut found = columns.iter().filter(|column| column.name == name);
    match (found.next(), found.next()) {
        (_, Some(_)) => Err(ambiguous(format!("column reference \"{name}\""))),
        (first, None) => Ok(first.map(|column| &column.value)),
    }
}

pub(super) fn ambiguous(what: String) -> SqlError {
    SqlError::new(SqlState::AMBIGUOUS_COLUMN, format!("{what} is ambiguous"))
}

pub(super) fn missing_relation(alias: &str) -> SqlError {
    SqlError::new(SqlState::UNDEFINED_TABLE, format!("missing FROM-clause entry for table \"{alias}\""))
}

impl Binder<'_> {
    /// Resolves `column`, `table.column` or `schema.table.column`, from the innermost level outward.
    pub fn column(&mut self, parts: &[ast::Ident]) -> Result<Typed> {
        let (alias, name) = match parts {
            [name] => (None, identifier(name)),
            [alias, name] | [_, alias, name] | [_, _, alias, name] => {
                (Some(identifier(alias)), identifier(name))
            }
            _ => return Err(super::parse::syntax_error("improper qualified name (too many dotted names)")),
        };
        if let ([.., schema, _, _], Some(table)) = (parts, &alias)
            && self.scope.relations.find(Some(&identifier(schema)), table).is_none()
        {
            self.scope
                .relations
                .table(Some(&identifier(schema)), table)
                .map_err(|_| missing_relation(table))?;
        }
        if name == "tableoid"
            && let Some(relation) = self.without_table_oid(alias.as_deref())
        {
            return self.table_oid(&relation);
        }
        let undefined =
            |name: String| SqlError::new(SqlState::UNDEFINED_COLUMN, format!("column {name} does not exist"));
        for (distance, level) in self.levels.iter().rev().enumerate() {
            let found = match &alias {
                None => find(&level.names.columns, &name)?,
                Some(alias) => match level.names.relation(alias) {
                    Some(relation) => Some(
                        find(&relation.columns, &name)?
                            .ok_or_else(|| undefined(format!("{alias}.{name}")))?,
                    ),
                    None => None,
                },
            };
            found.map(|value| self.name_value(value)).transpose()?;
            match found {
                Some(value) if distance == 0 => return Ok(value.clone()),
                Some(value) => return as_outer(value.clone(), &level.names.schema),
                None => {}
            }
        }
        match alias {
            Some(alias) => Err(missing_relation(&alias)),
            None if self.levels.iter().any(|level| level.names.relation(&name).is_some()) => {
                self.whole_row(&name)
            }
            None => Err(undefined(format!("\"{name}\""))),
        }
    }
}

impl Binder<'_> {
    /// The relation of the current level that `tableoid` is asked of, unless it has a column of that name.
    fn without_table_oid(&self, alias: Option<&str>) -> Option<Relation> {
        let names = &self.levels.last()?.names;
        let relation = match (alias, names.relations.as_slice()) {
            (Some(alias), _) => names.relation(alias)?,
            (None, [only]) => only,
            _ => return None,
        };
        relation.columns.iter().all(|column| column.name != "tableoid").then(|| relation.clone())
    }
}

pub(super) fn as_outer(value: Typed, schema: &DFSchema) -> Result<Typed> {
    let expr = plans::replace(value.expr, |node| {
        let column = node.try_as_col()?;
        let field = schema.qualified_field_from_column(column).ok()?.1.as_ref().clone().with_nullable(true);
        Some(Expr::OuterReferenceColumn(Arc::new(field), column.clone()))
    })?;
    Ok(Typed { expr, ..value })
}

/// The name of an output column that has no alias.
pub(super) fn output_name(expr: &ast::Expr) -> String {
    let name = own_name(expr).or_else(|| fallback_name(expr).map(str::to_owned));
    name.or_else(|| super::enums::name_of_cast(expr)).unwrap_or_else(|| "?column?".to_owned())
}

/// A name that survives a cast.
fn own_name(expr: &ast::Expr) -> Option<String> {
    let fixed = match expr {
        ast::Expr::Identifier(name) => return Some(identifier(name)),
        ast::Expr::CompoundIdentifier(parts) => return parts.last().map(identifier),
        ast::Expr::Function(call) => return call.name.0.last()?.as_ident().map(identifier),
        ast::Expr::Nested(inner)
        | ast::Expr::Cast { expr: inner, .. }
        | ast::Expr::Collate { expr: inner, .. } => {
            return own_name(inner);
        }
        ast::Expr::Case { else_result, .. } => return own_name(else_result.as_ref()?),
        ast::Expr::Subquery(query) => return first_output_name(&query.body),
        ast::Expr::CompoundFieldAccess { root, access_chain } => {
            let field = access_chain.iter().rev().find_map(|access| match access {
                ast::AccessExpr::Dot(field) => Some(field),
                ast::AccessExpr::Subscript(_) => None,
            });
            return own_name(field.unwrap_or(root));
        }
        ast::Expr::Array(_) => "array",
        ast::Expr::Tuple(_) => "row",
        ast::Expr::BinaryOp { op: ast::BinaryOperator::Overlaps, .. } => "overlaps",
        ast::Expr::Exists { negated: false, .. } => "exists",
        ast::Expr::Extract { .. } => "extract",
        ast::Expr::AtTimeZone { .. } => "timezone",
        ast::Expr::Ceil { .. } => "ceil",
        ast::Expr::Floor { .. } => "floor",
        ast::Expr::Position { .. } => "position",
        ast::Expr::Overlay { .. } => "overlay",
        ast::Expr::Substring { shorthand: true, .. } => "substr",
        ast::Expr::Substring { .. } => "substring",
        ast::Expr::Trim { trim_where, .. } => super::expressions::trim_function(trim_where.as_ref()),
        _ => return None,
    };
    Some(fixed.to_owned())
}

fn fallback_name(expr: &ast::Expr) -> Option<&'static str> {
    match expr {
        ast::Expr::Nested(inner) | ast::Expr::Collate { expr: inner, .. } => fallback_name(inner),
        ast::Expr::Cast { data_type, .. } | ast::Expr::TypedString(ast::TypedString { data_type, .. }) => {
            Some(sql_type(data_type).ok()?.short_name().trim_start_matches('_'))
        }
        ast::Expr::Interval(_) => Some("interval"),
        ast::Expr::Case { .. } => Some("case"),
        _ => None,
    }
}

fn first_output_name(body: &ast::SetExpr) -> Option<String> {
    match body {
        ast::SetExpr::Select(select) => match select.projection.first()? {
            ast::SelectItem::UnnamedExpr(expr) => Some(output_name(expr)),
            ast::SelectItem::ExprWithAlias { alias, .. } => Some(identifier(alias)),
            _ => None,
        },
        ast::SetExpr::Query(query) => first_output_name(&query.body),
        ast::SetExpr::SetOperation { left, .. } => first_output_name(left),
        _ => Some("column1".to_owned()),
    }
}
