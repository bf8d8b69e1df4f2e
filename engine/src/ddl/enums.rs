//! Enum types. Rows hold the labels themselves, so adding one changes no row.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::{EnumType, Object, ObjectId, Result, SqlError, SqlState};
use kindred_cluster::fresh_id;

use super::Job;
use super::naming::{is_taken, type_exists};

const LABEL_BYTES_MAX: usize = 63;
const LABELS_MAX: usize = 10_000;

fn label_exists(label: &str) -> SqlError {
    SqlError::new(SqlState::DUPLICATE_OBJECT, format!("enum label \"{label}\" already exists"))
}

fn position(enumeration: &EnumType, label: &str) -> Result<usize> {
    let missing = || {
        SqlError::new(SqlState::INVALID_PARAMETER_VALUE, format!("\"{label}\" is not an existing enum label"))
    };
    enumeration.labels.iter().position(|known| known == label).ok_or_else(missing)
}

impl Job<'_, '_> {
    pub(super) fn create_enum(&mut self, name: &ObjectName, labels: &[String]) -> Result<()> {
        let (schema, name) = self.destination(name, false)?;
        if is_taken(&self.catalog(), schema, &name) {
            return Err(type_exists(&name));
        }
        self.put_enum(EnumType { object: ObjectId(fresh_id()), schema, name, labels: labels.to_vec() })
    }

    pub(super) fn add_label(
        &mut self,
        old: &EnumType,
        label: &str,
        if_not_exists: bool,
        beside: Option<(&str, bool)>,
    ) -> Result<()> {
        if position(old, label).is_ok() {
            return self.skip_if(if_not_exists, label_exists(label));
        }
        let at = match beside {
            Some((neighbour, is_after)) => position(old, neighbour)? + usize::from(is_after),
            None => old.labels.len(),
        };
        let mut new = old.clone();
        new.labels.insert(at, label.to_owned());
        self.put_enum(new)
    }

    fn put_enum(&mut self, enumeration: EnumType) -> Result<()> {
        let (labels, mut seen) = (&enumeration.labels, HashSet::new());
        if labels.len() > LABELS_MAX {
            return Err(SqlError::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                format!("an enum can have at most {LABELS_MAX} labels"),
            ));
        }
        if let Some(label) = labels.iter().find(|label| label.len() > LABEL_BYTES_MAX) {
            return Err(SqlError::new(SqlState::INVALID_NAME, format!("invalid enum label \"{label}\""))
                .detail(format!("A label has at most {LABEL_BYTES_MAX} bytes.")));
        }
        if let Some(label) = labels.iter().find(|label| !seen.insert(*label)) {
            return Err(label_exists(label));
        }
        self.put(Object::Enum(Arc::new(enumeration))).map(drop)
    }
}
