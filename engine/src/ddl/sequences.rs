//! CREATE SEQUENCE and ALTER SEQUENCE, and the sequences behind `SERIAL` and identity columns.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::ObjectName;
use kindred_catalog::{
    Column, ColumnDefault, ColumnId, Object, ObjectId, Result, Sequence, SqlError, SqlState, SqlType,
};
use kindred_cluster::{Counter, fresh_id};
use kindred_planner::sql::sql_type;

use super::Job;
use super::draft::Draft;
use super::naming::{made_up, relation_exists};
use super::syntax::{NewName, SequenceOption};
use crate::names::{missing_column, parts, syntax_error};
use crate::sequences::{counter, value_at};

fn invalid(message: impl Into<String>) -> SqlError {
    SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// `what` has the type, for the message.
fn range_of(sql_type: SqlType, what: &str) -> Result<(i64, i64)> {
    match sql_type {
        SqlType::SmallInt => Ok((i16::MIN.into(), i16::MAX.into())),
        SqlType::Integer => Ok((i32::MIN.into(), i32::MAX.into())),
        SqlType::BigInt => Ok((i64::MIN, i64::MAX)),
        _ => Err(invalid(format!("{what} type must be smallint, integer, or bigint"))),
    }
}

/// The options that would make another like it.
pub(super) fn options_of(sequence: &Sequence) -> Vec<SequenceOption> {
    let Sequence { start, increment, least, greatest, cycles, .. } = *sequence;
    use SequenceOption::{Cycles, Greatest, Increment, Least, Start};
    vec![Start(start), Increment(increment), Least(Some(least)), Greatest(Some(greatest)), Cycles(cycles)]
}

fn blank(schema: ObjectId, name: String, sql_type: SqlType) -> Sequence {
    let object = ObjectId(fresh_id());
    Sequence {
        object,
        schema,
        name,
        sql_type,
        start: 0,
        increment: 1,
        least: 0,
        greatest: 0,
        cycles: false,
        owner: None,
        counter: object,
        first: 0,
    }
}

/// Bounds that were those of the old type become those of the new.
pub(super) fn retype(sequence: &mut Sequence, to: SqlType, what: &str) -> Result<()> {
    let (old, new) = (range_of(sequence.sql_type, what)?, range_of(to, what)?);
    sequence.least = if sequence.least == old.0 { new.0 } else { sequence.least };
    sequence.greatest = if sequence.greatest == old.1 { new.1 } else { sequence.greatest };
    sequence.sql_type = to;
    Ok(())
}

impl Job<'_, '_> {
    pub(super) fn create_sequence(&mut self, new: &NewName, options: &[SequenceOption]) -> Result<()> {
        let Some((schema, name)) = self.free_destination(new)? else { return Ok(()) };
        let sequence = self.with_options(blank(schema, name, SqlType::BigInt), options, true)?;
        self.put(Object::Sequence(Arc::new(sequence))).map(drop)
    }

    pub(super) fn create_owned_sequence(
        &mut self,
        draft: &Draft,
        column: &Column,
        options: &[SequenceOption],
    ) -> Result<ObjectId> {
        range_of(column.sql_type, "identity column")?;
        let (catalog, table) = (self.catalog(), &draft.table);
        let mut name = made_up(&table.name, &[&column.name], "seq", |name| draft.is_taken(&catalog, name));
        for option in options {
            match option {
                SequenceOption::Name(given) => name = self.context.split(given)?.1,
                SequenceOption::Type(_) | SequenceOption::OwnedBy(_) => {
                    return Err(syntax_error("conflicting or redundant options"));
                }
                _ => {}
            }
        }
        if draft.is_taken(&catalog, &name) {
            return Err(relation_exists(&name));
        }
        let sequence =
            Sequence { owner: Some((table.object, column.id)), ..blank(table.schema, name, column.sql_type) };
        let sequence = self.with_options(sequence, options, true)?;
        Ok(self.put(Object::Sequence(Arc::new(sequence)))?.id())
    }

    /// RESTART takes a new counter, so a rollback undoes it.
    pub(super) async fn alter_sequence(&mut self, old: &Sequence, options: &[SequenceOption]) -> Result<()> {
        let mut new = self.with_options(old.clone(), options, false)?;
        let steps =
            |sequence: &Sequence| (sequence.increment, sequence.least, sequence.greatest, sequence.cycles);
        if new.counter == old.counter && steps(&new) != steps(old) {
            self.carry_position(old, &mut new).await?;
        }
        self.put(Object::Sequence(Arc::new(new))).map(drop)
    }

    /// Makes the next value follow the last one by the new increment.
    async fn carry_position(&self, old: &Sequence, new: &mut Sequence) -> Result<()> {
        let cluster = &self.context.engine.cluster;
        let position = cluster.take_values(counter(old), 0).await?;
        if position == old.first.into() {
            return check_within("RESTART", old.first, new);
        }
        let end = if old.increment > 0 { old.greatest } else { old.least };
        let last = value_at(old, position - i128::from(old.increment)).unwrap_or(end);
        check_within("RESTART", last, new)?;
        let next = i128::from(last) + i128::from(new.increment);
        // Turning the old counter back would repeat values, should the transaction be rolled back.
        if let (true, Ok(first)) = (new.increment.signum() != old.increment.signum(), i64::try_from(next)) {
            (new.counter, new.first) = (ObjectId(fresh_id()), first);
            return Ok(());
        }
        match i64::try_from(next - position) {
            Ok(0) => Ok(()),
            // One draw of the difference moves the counter without losing what others draw meanwhile.
            Ok(step) => {
                cluster.take_values(Counter { step, ..counter(old) }, 1).await?;
                cluster.take_values(counter(new), 0).await.map(drop)
            }
            Err(_) => cluster.set_next_value(counter(new), next).await,
        }
    }

    fn with_options(
        &self,
        mut sequence: Sequence,
        options: &[SequenceOption],
        is_new: bool,
    ) -> Result<Sequence> {
        let (mut least, mut greatest) =
            if is_new { (None, None) } else { (Some(sequence.least), Some(sequence.greatest)) };
        let (mut start, mut restart) = ((!is_new).then_some(sequence.start), is_new.then_some(None));
        if let Some(SequenceOption::Type(to)) =
            options.iter().find(|option| matches!(option, SequenceOption::Type(_)))
        {
            retype(&mut sequence, sql_type(to)?, "sequence")?;
            (least, greatest) = (least.and(Some(sequence.least)), greatest.and(Some(sequence.greatest)));
        }
        for option in options {
            match *option {
                SequenceOption::Increment(0) => return Err(invalid("INCREMENT must not be zero")),
                SequenceOption::Increment(increment) => sequence.increment = increment,
                SequenceOption::Least(bound) => least = bound,
                SequenceOption::Greatest(bound) => greatest = bound,
                SequenceOption::Start(value) => start = Some(value),
                SequenceOption::Restart(value) => restart = Some(value),
                SequenceOption::Cycles(cycles) => sequence.cycles = cycles,
                SequenceOption::Cache(count @ ..=0) => {
                    return Err(invalid(format!("CACHE ({count}) must be greater than zero")));
                }
                SequenceOption::OwnedBy(ref column) => {
                    sequence.owner = self.new_owner(&sequence, column.as_ref())?
                }
                SequenceOption::Name(_) if !is_new || sequence.owner.is_none() => {
                    return Err(syntax_error("invalid sequence option SEQUENCE NAME"));
                }
                SequenceOption::Type(_) | SequenceOption::Cache(_) | SequenceOption::Name(_) => {}
            }
        }
        let ((lowest, highest), rises) = (range_of(sequence.sql_type, "sequence")?, sequence.increment > 0);
        let least = least.unwrap_or(if rises { 1 } else { lowest });
        let greatest = greatest.unwrap_or(if rises { highest } else { -1 });
        for (option, bound) in [("MAXVALUE", greatest), ("MINVALUE", least)] {
            if !(lowest..=highest).contains(&bound) {
                return Err(invalid(format!(
                    "{option} ({bound}) is out of range for sequence data type {}",
                    sequence.sql_type
                )));
            }
        }
        if least >= greatest {
            return Err(invalid(format!("MINVALUE ({least}) must be less than MAXVALUE ({greatest})")));
        }
        let start = start.unwrap_or(if rises { least } else { greatest });
        let mut sequence = Sequence { least, greatest, start, ..sequence };
        check_within("START", start, &sequence)?;
        if let Some(first) = restart.map(|value| value.unwrap_or(start)) {
            check_within("RESTART", first, &sequence)?;
            (sequence.counter, sequence.first) = (ObjectId(fresh_id()), first);
        }
        Ok(sequence)
    }

    fn new_owner(
        &self,
        sequence: &Sequence,
        column: Option<&ObjectName>,
    ) -> Result<Option<(ObjectId, ColumnId)>> {
        if is_identity(&self.catalog(), sequence) {
            return Err(SqlError::unsupported("changing the owner of an identity sequence"));
        }
        let Some(column) = column else { return Ok(None) };
        let (table, name) = match column.0.split_last() {
            Some((_, table)) if !table.is_empty() => {
                (ObjectName(table.to_vec()), parts(column)?.pop().unwrap_or_default())
            }
            _ => {
                return Err(syntax_error("invalid OWNED BY option")
                    .hint("Write OWNED BY table.column or OWNED BY NONE."));
            }
        };
        let table = self.context.table(&table)?;
        if table.schema != sequence.schema {
            let message = "sequence must be in same schema as table it is linked to";
            return Err(SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        let catalog = self.context.statement.catalog();
        let owner = catalog
            .get(sequence.object)
            .map_or(self.context.rights.role, |_| catalog.access(sequence.object).owner);
        if catalog.access(table.object).owner != owner {
            let message = "sequence must have same owner as table it is linked to";
            return Err(SqlError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        let position = table.position(&name).ok_or_else(|| missing_column(&table.name, &name))?;
        Ok(Some((table.object, table.columns[position].id)))
    }
}

pub fn is_identity(catalog: &kindred_catalog::Catalog, sequence: &Sequence) -> bool {
    let columns =
        sequence.owner.and_then(|(table, _)| catalog.table(table)).map_or(&[][..], |table| &table.columns);
    columns.iter().any(|column| matches!(column.default, Some(ColumnDefault::Sequence(id, Some(_))) if id == sequence.object))
}

fn check_within(option: &str, value: i64, &Sequence { least, greatest, .. }: &Sequence) -> Result<()> {
    if value < least {
        return Err(invalid(format!("{option} value ({value}) cannot be less than MINVALUE ({least})")));
    }
    if value > greatest {
        return Err(invalid(format!(
            "{option} value ({value}) cannot be greater than MAXVALUE ({greatest})"
        )));
    }
    Ok(())
}
