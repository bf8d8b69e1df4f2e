//! The messages of the extended protocol.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use kindred_catalog::codec::{ColumnBuilder, text_of};
use kindred_catalog::{Result, SqlError, SqlState, SqlType};
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{BindComplete, CloseComplete, ParseComplete, PortalSuspended};
use pgwire::messages::response::EmptyQueryResponse;

use crate::commands::Started;
use crate::connection::Connection;
use crate::cursors::{Direction, cannot_run};
use crate::inbox::Body;
use crate::listing::EntryKind;
use crate::named::{Portal, Prepared, Progress, no_portal};
use crate::retry::Tries;
use crate::rows::{Cursor, Formats};
use crate::session::{Description, Parameter, Statement};
use crate::{Flow, violation};

/// Leaves a parameter's type to the server: none, and `unknown`.
const UNDECLARED_OIDS: [u32; 2] = [0, 705];

impl Connection<'_> {
    pub async fn parse(&mut self, mut body: Body) -> Flow {
        let (name, text, oids) = (body.text()?, body.text()?, body.list(|body| Ok(body.int32()? as u32))?);
        body.end()?;
        self.text = text.into();
        self.named.make_room_for_statement(&name)?;
        let declared = oids.iter().map(|&oid| declared_type(oid)).collect::<Result<Vec<_>>>()?;
        let mut statements = self.interrupt.watch(&mut self.inbox, self.session.parse(&self.text)).await?;
        if statements.len() > 1 {
            return Err(SqlError::new(
                SqlState::SYNTAX_ERROR,
                "cannot insert multiple commands into a prepared statement",
            )
            .into());
        }
        self.prepare(name, statements.pop(), &declared, None).await?;
        self.outbox.push(&ParseComplete::new());
        Ok(())
    }

    /// `asker` is the PREPARE, if there was one.
    pub async fn prepare(
        &mut self,
        name: String,
        statement: Option<Statement>,
        declared: &[Option<SqlType>],
        asker: Option<&Statement>,
    ) -> Flow {
        let mut description = match &statement {
            Some(statement) => {
                self.interrupt.watch(&mut self.inbox, self.session.describe(statement, declared)).await?
            }
            None => Description::default(),
        };
        if let Some(rows) = statement.as_ref().and_then(|statement| statement.rows_of.as_ref()) {
            description.columns = self.named.columns_of(rows);
        }
        // A client may declare, and then bind, parameters that the statement never uses.
        let unused = declared.iter().skip(description.parameters.len());
        description.parameters.extend(unused.map(|sql_type| sql_type.unwrap_or(SqlType::Text)));
        let parameter_oids = description.parameters.iter().map(|sql_type| sql_type.oid()).collect();
        let listed = asker.or(statement.as_ref()).filter(|_| !name.is_empty()).map(|source| {
            let kind = EntryKind::Statement {
                is_from_sql: asker.is_some(),
                parameters: description.parameters.clone(),
            };
            self.session.listing().add(&name, source.text.clone(), kind)
        });
        self.named
            .statements
            .insert(name, (Arc::new(Prepared { statement, description, parameter_oids }), listed));
        Ok(())
    }

    pub fn bind(&mut self, mut body: Body) -> Result<()> {
        let (name, statement_name) = (body.text()?, body.text()?);
        let (value_codes, values, result_codes) =
            (body.list(Body::int16)?, body.list(Body::value)?, body.list(Body::int16)?);
        body.end()?;
        let prepared = self.named.statement(&statement_name)?.clone();
        self.named.make_room_for_portal(&name)?;
        let Description { parameters: types, columns } = &prepared.description;
        if values.len() != types.len() {
            return Err(violation(format!(
                "bind message supplies {} parameters, but prepared statement \"{statement_name}\" requires {}",
                values.len(),
                types.len()
            )));
        }
        let value_formats = Formats::new(&value_codes, values.len(), "parameters")?;
        let formats =
            Formats::new(&result_codes, columns.as_ref().map_or(result_codes.len(), Vec::len), "columns")?;
        let zone = self.session.zone();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
        let mut parameters = Vec::with_capacity(values.len());
        for (index, (value, &sql_type)) in values.iter().zip(types).enumerate() {
            // A modifier belongs to a column: `WHERE price = $1` must not round its parameter.
            let sql_type = sql_type.base();
            let mut builder = ColumnBuilder::new(sql_type, zone.clone(), 1).at(now);
            let pushed = match value {
                Some(bytes) if value_formats.is_binary(index) => builder.push_binary(bytes),
                Some(bytes) => text_of(bytes).and_then(|text| builder.push_text(text)),
                None => {
                    builder.push_null();
                    Ok(())
                }
            };
            pushed.map_err(|error| error.context(format!("parameter ${}", index + 1)))?;
            parameters.push(Parameter { sql_type, value: builder.finish() });
        }
        let (progress, savepoints_made) = (Progress::Bound(parameters), self.session.savepoints().made);
        self.named.portals.insert(name, Portal { prepared, formats, progress, savepoints_made });
        self.outbox.push(&BindComplete::new());
        Ok(())
    }

    pub fn describe(&mut self, body: Body) -> Result<()> {
        let (columns, formats) = match Target::read(body)? {
            Target::Statement(name) => {
                let prepared = self.named.statement(&name)?;
                self.outbox.push(&ParameterDescription::new(prepared.parameter_oids.clone()));
                (prepared.description.columns.as_ref(), &Formats::default())
            }
            Target::Portal(name) if let Some(cursor) = self.named.cursors.get(&name) => {
                (Some(&cursor.columns), &Formats::all(cursor.options.is_binary))
            }
            Target::Portal(name) => {
                let portal = self.named.portals.get(&name).ok_or_else(|| no_portal("portal", &name))?;
                (portal.prepared.description.columns.as_ref(), &portal.formats)
            }
        };
        match columns {
            Some(columns) => self.outbox.describe_rows(columns, formats),
            None => self.outbox.push(&NoData::new()),
        }
        Ok(())
    }

    pub fn close(&mut self, body: Body) -> Result<()> {
        match Target::read(body)? {
            Target::Statement(name) => drop(self.named.statements.remove(&name)),
            Target::Portal(name) => _ = self.named.close(&name),
        }
        self.outbox.push(&CloseComplete::new());
        Ok(())
    }

    pub async fn execute(&mut self, mut body: Body) -> Flow {
        let (name, rows_max) = (body.text()?, body.int32()?);
        body.end()?;
        let rows_max = u64::try_from(rows_max).ok().filter(|&rows| rows > 0).unwrap_or(u64::MAX);
        if self.named.cursors.contains_key(&name) {
            self.session.resume()?;
            let direction = Direction::Rows(rows_max.try_into().unwrap_or(i64::MAX));
            let (rows, is_binary) = Box::pin(self.fetch(&name, direction)).await?;
            let cursor = Cursor::new(rows, Formats::all(is_binary), self.session.zone());
            return Box::pin(self.resume(cursor, rows_max)).await.map(drop);
        }
        let Portal { prepared, formats, progress, mut savepoints_made } =
            self.named.portals.remove(&name).ok_or_else(|| no_portal("portal", &name))?;
        let progress = match (&prepared.statement, progress) {
            (None, progress) => {
                self.outbox.push(&EmptyQueryResponse::new());
                progress
            }
            (Some(statement), Progress::Bound(parameters)) => {
                savepoints_made = self.session.savepoints().made;
                let mut tries = Tries::new(self.outbox);
                loop {
                    match self
                        .run_portal(statement, &parameters, &prepared.description, &formats, rows_max)
                        .await
                    {
                        Ok(progress) => break progress,
                        Err(stop) => self.retry_after(stop, &mut tries).await?,
                    }
                }
            }
            (_, Progress::Sending(cursor)) => {
                self.session.resume()?;
                self.resume(cursor, rows_max).await?
            }
            (_, Progress::Done) => return Err(cannot_run(&name).into()),
        };
        if !self.is_committed {
            self.named.portals.insert(name, Portal { prepared, formats, progress, savepoints_made });
        }
        Ok(())
    }

    async fn run_portal(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
        description: &Description,
        formats: &Formats,
        rows_max: u64,
    ) -> Flow<Progress> {
        let (rows, open): (_, fn(_, _, _) -> Cursor) = match self.start(statement, parameters).await? {
            Started::Rows(rows) => (rows, Cursor::new),
            Started::Fetched(rows, _) => (rows, Cursor::fetched),
            Started::Done(tag) => {
                self.commit_before_sync().await?;
                self.complete(tag);
                return Ok(Progress::Done);
            }
        };
        check_unchanged(description.columns.as_deref(), &rows.columns)?;
        self.resume(open(rows, formats.clone(), self.session.zone()), rows_max).await
    }

    async fn resume(&mut self, mut cursor: Cursor, rows_max: u64) -> Flow<Progress> {
        let sent = self.send_rows(&mut cursor, rows_max).await?;
        let tag = (sent < rows_max).then(|| cursor.tag(sent));
        let cursor = Some(cursor).filter(|_| !self.ends_at_sync());
        self.commit_before_sync().await?;
        match tag {
            Some(tag) => self.complete(tag),
            None => self.outbox.push(&PortalSuspended::new()),
        }
        Ok(cursor.map_or(Progress::Done, Progress::Sending))
    }

    /// Whether the next message, which has arrived, ends an implicit transaction.
    fn ends_at_sync(&self) -> bool {
        self.inbox.has_sync_next() && self.is_outside_block()
    }

    /// Commits while the statement can still be retried, if nothing else can join its transaction.
    async fn commit_before_sync(&mut self) -> Result<()> {
        if self.ends_at_sync() {
            self.commit_implicit().await?;
            self.is_committed = true;
        }
        Ok(())
    }
}

/// What a Describe or a Close message is about.
enum Target {
    Statement(String),
    Portal(String),
}

impl Target {
    fn read(mut body: Body) -> Result<Self> {
        let (kind, name) = (body.byte()?, body.text()?);
        body.end()?;
        match kind {
            b'S' => Ok(Self::Statement(name)),
            b'P' => Ok(Self::Portal(name)),
            _ => Err(violation(format!("invalid message subtype {kind}"))),
        }
    }
}

fn declared_type(oid: u32) -> Result<Option<SqlType>> {
    match SqlType::from_oid(oid) {
        None if !UNDECLARED_OIDS.contains(&oid) => {
            Err(SqlError::unsupported(format_args!("a parameter of the type with OID {oid}")))
        }
        sql_type => Ok(sql_type),
    }
}

/// A client decodes rows by the description it was given, which DDL may have made stale since.
pub(crate) fn check_unchanged(
    described: Option<&[(String, SqlType)]>,
    actual: &[(String, SqlType)],
) -> Result<()> {
    let oid = |(_, sql_type): &(String, SqlType)| sql_type.oid();
    if described.is_some_and(|described| described.iter().map(oid).eq(actual.iter().map(oid))) {
        return Ok(());
    }
    Err(SqlError::new(SqlState::FEATURE_NOT_SUPPORTED, "cached plan must not change result type"))
}
