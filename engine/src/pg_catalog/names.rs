//! The names behind `regclass` and its kin, read from text and printed.

use datafusion::sql::sqlparser::ast::DataType;
use kindred_catalog::{Object, ObjectId, Reg, Result, SqlError, SqlState, SqlType};
use kindred_planner::sql::{name_parts, parse_each, parse_error, type_spelt};

use super::CATALOG_SCHEMA;
use super::directory::{Class, Namespace};
use super::scene::Scene;
use super::types::{ROUTINES, Routine};
use super::value::Oid;
use crate::names::{missing_relation, quoted};

fn missing(state: SqlState, kind: &str, name: &str) -> SqlError {
    SqlError::new(state, format!("{kind} \"{name}\" does not exist"))
}

/// Whether an error says only that a name means nothing, for which `to_regclass` and its kin give NULL.
pub fn is_miss(error: &SqlError) -> bool {
    use SqlState as S;
    [
        S::UNDEFINED_TABLE,
        S::UNDEFINED_OBJECT,
        S::UNDEFINED_FUNCTION,
        S::AMBIGUOUS_FUNCTION,
        S::INVALID_SCHEMA_NAME,
        S::INVALID_NAME,
    ]
    .contains(&error.state)
}

fn only_name(text: &str) -> Result<String> {
    let [name] = <[String; 1]>::try_from(name_parts(text)?)
        .map_err(|_| SqlError::new(SqlState::INVALID_NAME, "invalid name syntax"))?;
    Ok(name)
}

impl Scene {
    pub fn schema_called(&self, name: &str) -> Result<&Namespace> {
        self.namespace_named(name).ok_or_else(|| missing(SqlState::INVALID_SCHEMA_NAME, "schema", name))
    }

    /// The namespaces in which to look for a name, the schema if it has one, and its last part.
    fn places<'a>(&self, parts: &'a [String]) -> Result<(Vec<Oid>, Option<&'a str>, &'a str)> {
        match parts {
            [name] => Ok((self.path().to_vec(), None, name)),
            [database @ .., schema, name]
                if database.len() < 2 && database.iter().all(|own| own == self.name(self.database)) =>
            {
                let namespace = self.schema_called(schema)?;
                match namespace.object.filter(|_| !self.may_use(namespace)) {
                    Some(schema) => Err(self.catalog().denial(schema)),
                    None => Ok((vec![namespace.oid], Some(schema), name)),
                }
            }
            _ => Err(SqlError::unsupported(format_args!("the cross-database reference {}", parts.join(".")))),
        }
    }

    pub fn class_called(&self, text: &str) -> Result<&Class> {
        let parts = name_parts(text)?;
        let (places, schema, name) = self.places(&parts)?;
        let found = places.into_iter().find_map(|namespace| self.directory().class_named(namespace, name));
        found.ok_or_else(|| missing_relation(schema, name))
    }

    fn enumeration_called(&self, schema: Option<&str>, name: &str) -> Option<ObjectId> {
        let parts = Vec::from_iter(schema.into_iter().chain([name]).map(str::to_owned));
        let (places, ..) = self.places(&parts).ok()?;
        let within =
            |namespace| match self.catalog().find(self.directory().namespace(namespace)?.object?, name)? {
                Object::Enum(found) => Some(found.object),
                _ => None,
            };
        places.into_iter().find_map(within)
    }

    /// A type that Kindred lacks does not exist, since no OID stands for it.
    fn type_spelt(&self, data_type: &DataType) -> Result<SqlType> {
        type_spelt(data_type, &|schema, name| self.enumeration_called(schema, name))
            .map_err(|_| missing(SqlState::UNDEFINED_OBJECT, "type", &data_type.to_string().to_lowercase()))
    }

    fn types_called(&self, text: &str) -> Result<Vec<SqlType>> {
        let lists = parse_each(text, |parser| {
            parser.parse_comma_separated(|parser| parser.parse_data_type()).map_err(parse_error)
        })?;
        lists.iter().flatten().map(|data_type| self.type_spelt(data_type)).collect()
    }

    pub fn type_called(&self, text: &str) -> Result<SqlType> {
        match self.types_called(text)?[..] {
            [only] => Ok(only),
            _ => Err(SqlError::new(SqlState::SYNTAX_ERROR, format!("invalid type name \"{text}\""))),
        }
    }

    /// Takes a bare name, or one with its parameters' types.
    fn routine_called(&self, text: &str) -> Result<Oid> {
        let (name, list) = text.trim_end().strip_suffix(')').and_then(|text| text.split_once('(')).unzip();
        let (parts, types) =
            (name_parts(name.unwrap_or(text))?, list.map(|list| self.types_called(list)).transpose()?);
        let is_it = |routine: &Routine| {
            parts.last() == Some(&routine.name)
                && parts.iter().rev().skip(1).all(|schema| schema == CATALOG_SCHEMA)
                && types.as_ref().is_none_or(|types| {
                    types.iter().map(|of| of.base()).eq(routine.parameters.iter().copied())
                })
        };
        let mut found = ROUTINES.iter().filter(|(_, routine)| is_it(routine));
        match (found.next(), found.next()) {
            (Some((oid, _)), None) => Ok(*oid),
            (None, _) => Err(missing(SqlState::UNDEFINED_FUNCTION, "function", text)),
            _ => Err(SqlError::new(
                SqlState::AMBIGUOUS_FUNCTION,
                format!("more than one function named \"{text}\""),
            )),
        }
    }

    pub fn oid_of_name(&self, kind: Reg, text: &str) -> Result<Oid> {
        if text == "-" {
            return Ok(0);
        }
        if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
            let message = || format!("value \"{text}\" is out of range for type oid");
            return text.parse().map_err(|_| SqlError::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message()));
        }
        Ok(match kind {
            Reg::Class => self.class_called(text)?.oid,
            Reg::Type => self.type_oid(self.type_called(text)?),
            Reg::Proc | Reg::Procedure => self.routine_called(text)?,
            Reg::Role => self.oid(self.catalog().role_named(&only_name(text)?)?.object),
            Reg::Namespace => self.schema_called(&only_name(text)?)?.oid,
        })
    }

    /// An OID that means nothing is printed as a number.
    pub fn name_of_oid(&self, kind: Reg, oid: Oid) -> String {
        let name = match kind {
            _ if oid == 0 => Some("-".to_owned()),
            Reg::Class => self.directory().class(oid).map(|class| self.class_name(class)),
            Reg::Type => self.type_with_oid(oid).map(|_| self.formatted_type(oid, None)),
            Reg::Proc => ROUTINES.get(&oid).map(|routine| quoted(&routine.name)),
            Reg::Procedure => ROUTINES
                .get(&oid)
                .map(|routine| format!("{}({})", quoted(&routine.name), routine.parameter_list(","))),
            Reg::Role => self.role(oid).map(|role| quoted(&role.name)),
            Reg::Namespace => self.directory().namespace(oid).map(|namespace| quoted(&namespace.name)),
        };
        name.unwrap_or_else(|| oid.to_string())
    }

    pub fn is_type_visible(&self, of: SqlType) -> bool {
        self.enumeration(of)
            .is_none_or(|own| self.enumeration_called(None, &own.definition.name) == of.enum_id())
    }

    /// As a definition would spell it, so that it is read back as the very same type.
    pub fn type_text(&self, of: SqlType) -> String {
        let brackets = if of.is_array() { "[]" } else { "" };
        match self.enumeration(of).map(|own| &own.definition.name) {
            Some(name) if self.is_type_visible(of) => quoted(name) + brackets,
            Some(name) => self.qualified(self.type_namespace(of), name) + brackets,
            // `character` would mean `character(1)`.
            None if of.element().unwrap_or(of) == SqlType::Char(None) => format!("bpchar{brackets}"),
            None => of.to_string(),
        }
    }

    /// `format_type`.
    pub fn formatted_type(&self, oid: Oid, modifier: Option<i64>) -> String {
        match (self.type_with_oid(oid), modifier) {
            (None, _) => if oid == 0 { "-" } else { "???" }.to_owned(),
            (Some(of), None) if of.enum_id().is_none() => of.name().to_owned(),
            (Some(of), _) => self.type_text(of.with_modifier(modifier.unwrap_or(-1) as i32)),
        }
    }
}

impl Routine {
    pub fn parameter_list(&self, separator: &str) -> String {
        self.parameters.iter().map(|of| of.name()).collect::<Vec<_>>().join(separator)
    }
}
