//! Runs the statements of `command.rs`.

use futures::TryStreamExt;
use kindred_catalog::{Column, ColumnId, Result, SqlError, SqlType};
use kindred_planner::sql::{Parameters, type_named};
use kindred_wire::{Command, Outcome, Parameter};

use crate::block::needs_block;
use crate::command::{Discarded, SessionCommand};
use crate::identity::{NO_ROLE, ROLE, SESSION_USER};
use crate::listening::{Change, notification};
use crate::names::syntax_error;
use crate::session::{Columns, Connection, done, runs_alone, text_rows};
use crate::{ddl, key_path};

const ALL_SETTINGS_COLUMNS: [&str; 3] = ["name", "setting", "description"];

impl Connection {
    pub async fn obey(
        &mut self,
        command: &SessionCommand,
        cache: &key_path::Cache,
        parameters: &[Parameter],
    ) -> Result<Outcome> {
        Ok(match command {
            SessionCommand::Set { assignment, is_local } => {
                if *is_local {
                    self.warn_outside_block("SET LOCAL");
                }
                self.set(&assignment.name, assignment.value.as_deref(), *is_local)
                    .await
                    .map(|()| done("SET"))?
            }
            SessionCommand::Reset(Some(name)) => self.set(name, None, false).await.map(|()| done("RESET"))?,
            SessionCommand::Reset(None) => {
                self.settings.reset_all(&[ROLE, SESSION_USER]);
                done("RESET")
            }
            SessionCommand::Show(Some(name)) => {
                let (name, value) = self.settings.show(name)?;
                text_rows([(name, vec![value])], "SHOW")?
            }
            SessionCommand::Show(None) => {
                let (names, values): (Vec<_>, Vec<_>) =
                    self.settings.all().into_iter().map(|one| (one.name, one.value)).unzip();
                let ([name, setting, description], blanks) = (ALL_SETTINGS_COLUMNS, vec![""; names.len()]);
                text_rows([(name, names), (setting, values), (description, blanks)], "SHOW")?
            }
            SessionCommand::Prepare { name, types, statement } => {
                let context = self.start().await?.0;
                let declared =
                    types.iter().map(|of| type_named(&context, of).map(Some)).collect::<Result<_>>()?;
                Command::Prepare { name: name.clone(), statement: statement.clone(), declared }.into()
            }
            SessionCommand::Execute { .. } => {
                return Err(SqlError::internal("the wire did not look the statement up"));
            }
            SessionCommand::Deallocate(name) => Command::Deallocate(name.clone()).into(),
            SessionCommand::Declare { options, .. } if !options.is_held && !self.is_in_block() => {
                return Err(needs_block("DECLARE CURSOR"));
            }
            SessionCommand::Declare { name, options, query } => {
                match self.deadline.bound(self.work(query, cache, parameters)).await? {
                    Outcome::Rows(rows) => {
                        Command::Declare { name: name.clone(), options: *options, rows }.into()
                    }
                    _ => return Err(syntax_error("a cursor's query must return rows")),
                }
            }
            SessionCommand::Fetch(name, direction) => Command::Fetch(name.clone(), *direction).into(),
            SessionCommand::Move(name, direction) => Command::Move(name.clone(), *direction).into(),
            SessionCommand::Close(name) => Command::Close(name.clone()).into(),
            SessionCommand::Discard(what) => self.discard(*what).await?,
            SessionCommand::Listen(change) => {
                if let Change::Join(_) = change {
                    // A member that lags would pass on what was sent before.
                    self.engine.cluster.snapshot().await?;
                }
                self.listener.ask(change.clone())?;
                done(if let Change::Join(_) = change { "LISTEN" } else { "UNLISTEN" })
            }
            SessionCommand::Notify { channel, payload } => {
                let context = self.start().await?.0;
                context.statement.notify(notification(
                    context.session,
                    context.database,
                    channel,
                    payload,
                )?)?;
                done("NOTIFY")
            }
            SessionCommand::Upkeep { tag: "VACUUM", .. } if self.is_in_block() => {
                return Err(runs_alone("VACUUM"));
            }
            SessionCommand::Upkeep { tag, tables } => {
                let context = self.start().await?.0;
                for table in tables {
                    let (schema, name) = context.split(table)?;
                    context.relation(schema.as_deref(), &name)?;
                }
                done(tag)
            }
        })
    }

    async fn set(&mut self, name: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        self.change_settings(|settings| settings.set(name, value, is_local))?;
        if name == SESSION_USER {
            self.settings.set(ROLE, Some(NO_ROLE), is_local)?;
        }
        if name == ROLE || name == SESSION_USER { self.check_identity().await } else { Ok(()) }
    }

    /// Fails if the session may not be who its settings say. It does not fix the transaction's snapshot.
    async fn check_identity(&mut self) -> Result<()> {
        if self.block()?.has_snapshot {
            return self.start().await.map(drop);
        }
        self.identity.refresh(&self.engine.cluster.snapshot().await?.state.catalog, &mut self.settings)
    }

    async fn discard(&mut self, what: Discarded) -> Result<Outcome> {
        if matches!(what, Discarded::All) && self.is_in_block() {
            return Err(runs_alone("DISCARD ALL"));
        }
        if matches!(what, Discarded::All | Discarded::Temporary) && self.temporary.is_used() {
            ddl::discard_temporary(&mut self.start().await?.0);
        }
        Ok(match what {
            Discarded::All => {
                self.settings.reset_all(&[]);
                self.listener.ask(Change::LeaveAll)?;
                self.state.discard().await;
                Command::DiscardAll.into()
            }
            Discarded::Sequences => {
                self.state.sequences.forget();
                done("DISCARD SEQUENCES")
            }
            Discarded::Temporary => done("DISCARD TEMP"),
            Discarded::Plans => done("DISCARD PLANS"),
        })
    }

    pub async fn columns_of_command(
        &mut self,
        command: &SessionCommand,
        parameters: &mut Parameters,
    ) -> Result<Option<Columns>> {
        let texts =
            |names: &[&str]| Some(names.iter().map(|&name| (name.to_owned(), SqlType::Text)).collect());
        Ok(match command {
            SessionCommand::Show(Some(name)) => texts(&[self.settings.show(name)?.0]),
            SessionCommand::Show(None) => texts(&ALL_SETTINGS_COLUMNS),
            SessionCommand::Declare { query, .. } => {
                self.columns_of_work(query, parameters).await.map(|_| None)?
            }
            _ => None,
        })
    }

    /// The arguments of an EXECUTE, as values of `types`.
    pub async fn arguments_of(
        &mut self,
        command: &SessionCommand,
        types: &[SqlType],
    ) -> Result<Vec<Parameter>> {
        let SessionCommand::Execute { name, arguments } = command else { return Ok(Vec::new()) };
        let count = arguments.as_ref().map_or(0, |(count, _)| *count);
        if count != types.len() {
            return Err(syntax_error(format!(
                "wrong number of parameters for prepared statement \"{name}\""
            ))
            .detail(format!("Expected {} parameters but got {count}.", types.len())));
        }
        let Some((_, query)) = arguments else { return Ok(Vec::new()) };
        let column =
            |(of, number): (&SqlType, u32)| Column::new(ColumnId(number), format!("${number}"), of.base());
        let target: Vec<_> = types.iter().zip(1..).map(column).collect();
        let context = self.start().await?.0;
        let bound = context.bind(
            query,
            &mut Parameters { types: Vec::new(), values: Some(Vec::new()) },
            Some(&target),
        )?;
        let batches: Vec<_> = context.run(&bound).await?.try_collect().await?;
        let row = batches
            .iter()
            .find(|batch| batch.num_rows() > 0)
            .ok_or_else(|| SqlError::internal("no arguments"))?;
        let parameter = |(value, column): (&_, &Column)| Parameter {
            sql_type: column.sql_type,
            value: Clone::clone(value),
        };
        Ok(row.columns().iter().zip(&target).map(parameter).collect())
    }
}
