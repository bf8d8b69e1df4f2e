//! Enums in the binder. A value is its label, so equality, grouping and placement treat it as text.
//! Only a cast to the type, and whatever orders values, needs the list of labels.

use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{self, DataType};
use kindred_catalog::{EnumType, Object, ObjectId, Result, SqlType};

use super::Relations;
use super::binder::{Binder, Origin, Typed};
use super::coercion::{Context, can_cast, category, is_integer, sort_key};
use super::parse::qualified_name;
use super::plans::{self, fold};
use crate::semantics::enums::SEPARATOR;
use crate::semantics::function::call;
use crate::semantics::recast::type_operand;

/// The type of this spelling, which may be one of the user's.
pub fn type_named(relations: &dyn Relations, data_type: &DataType) -> Result<SqlType> {
    type_spelt(data_type, &|schema, name| match relations.find(schema, name)? {
        Object::Enum(found) => Some(found.object),
        _ => None,
    })
}

/// The same, where `find` gives the enum that a schema and a name mean.
pub fn type_spelt(
    data_type: &DataType,
    find: &dyn Fn(Option<&str>, &str) -> Option<ObjectId>,
) -> Result<SqlType> {
    if let DataType::Array(ast::ArrayElemTypeDef::SquareBracket(item, _)) = data_type {
        return super::type_names::with_brackets(type_spelt(item, find)?);
    }
    super::sql_type(data_type).or_else(|error| {
        let (schema, name) = match data_type {
            DataType::Custom(name, modifiers) if modifiers.is_empty() => qualified_name(name)?,
            DataType::Custom(..) => return Err(error),
            // The parser knows words such as `datetime` as other dialects' types.
            other => (None, other.to_string().to_lowercase()),
        };
        find(schema.as_deref(), &name).map(SqlType::Enum).ok_or(error)
    })
}

fn enumeration(relations: &dyn Relations, sql_type: SqlType) -> Option<&EnumType> {
    relations.catalog().enumeration(sql_type)
}

/// The name that messages use.
pub fn type_name(relations: &dyn Relations, sql_type: SqlType) -> &str {
    enumeration(relations, sql_type).map_or(sql_type.name(), |found| &found.name)
}

/// The name of an output that is a cast to one of the user's types.
pub(super) fn name_of_cast(expr: &ast::Expr) -> Option<String> {
    let ast::Expr::Cast { data_type: DataType::Custom(name, _), .. } = expr else { return None };
    Some(qualified_name(name).ok()?.1)
}

pub fn can_assign(from: SqlType, to: SqlType) -> bool {
    can_cast(from, to, Context::Assignment)
}

/// Whether a foreign key's column can be compared with its parent's.
pub fn can_refer_to(child: SqlType, parent: SqlType) -> bool {
    let is_float = |sql_type| matches!(sql_type, SqlType::Real | SqlType::Double);
    can_cast(child, parent, Context::Implicit)
        || is_integer(child) && is_integer(parent)
        || is_float(child) && is_float(parent)
        || category(child) == category(SqlType::Date) && category(parent) == category(child)
}

impl Binder<'_> {
    fn with_labels(&self, function: &str, value: Expr, sql_type: SqlType) -> Expr {
        let (name, labels) = match enumeration(self.scope.relations, sql_type) {
            Some(found) => {
                (found.name.as_str(), found.labels.iter().flat_map(|label| [label, SEPARATOR]).collect())
            }
            None => ("", String::new()),
        };
        fold(call(function, vec![value, lit(labels), lit(name)]))
    }

    /// Text as a value of an enum. A bad constant is refused at once.
    pub fn checked_label(&self, text: Expr, to: SqlType) -> Result<Expr> {
        let checked = self.with_labels("enum_value", text, to);
        if plans::reads_columns(&checked) || checked.is_volatile() {
            Ok(checked)
        } else {
            plans::evaluate(&checked).map(lit)
        }
    }

    /// Clients send an enum's value as any text.
    pub fn checked_parameter(&self, value: Typed) -> Result<Typed> {
        match value.sql_type.enum_id() {
            Some(_) => Ok(Typed { expr: self.checked_label(value.expr, value.sql_type)?, ..value }),
            None => Ok(value),
        }
    }

    /// A value that Arrow orders as SQL orders the original.
    pub fn ordering(&self, value: Expr, sql_type: SqlType) -> Expr {
        match sql_type.element().unwrap_or(sql_type) {
            SqlType::Json | SqlType::Record(_) => call("unordered", vec![value, type_operand(sql_type)]),
            _ => sort_key(self.label_positions(value, sql_type), sql_type),
        }
    }

    /// The positions of an enum's labels, also in an array. A value of another type stays as it is.
    pub fn label_positions(&self, value: Expr, sql_type: SqlType) -> Expr {
        if sql_type.enum_id().is_some() { self.with_labels("enum_position", value, sql_type) } else { value }
    }

    /// Applies `pick`, such as `max`, to the positions of enum values, and gives the label of its choice.
    pub fn by_position(
        &mut self,
        values: Vec<Expr>,
        sql_type: SqlType,
        pick: impl FnOnce(&mut Self, Vec<Typed>) -> Result<Typed>,
    ) -> Result<Typed> {
        let held = if sql_type.is_array() { SqlType::Integer.array() } else { SqlType::Integer };
        let positions =
            values.into_iter().map(|value| Typed::new(self.label_positions(value, sql_type), held));
        let positions = positions.collect();
        let picked = pick(self, positions)?;
        Ok(Typed {
            expr: self.with_labels("enum_label", picked.expr, sql_type),
            sql_type,
            origin: Origin::Declared,
        })
    }
}
