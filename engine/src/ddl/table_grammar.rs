//! Reads the bodies of CREATE TABLE and ALTER TABLE.

use datafusion::sql::sqlparser::ast::{Expr, ObjectName};
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::{Deferral, Identity, OnCommit, ReferentialAction, Result, SqlError};
use kindred_planner::sql::parse_error;

use super::syntax::{
    Alteration, ColumnChange, ColumnDefinition, Constraint, CreateTable, DefaultClause, Element, Like,
    NewName, References, Removal, Rule, TableOption,
};
use super::words::Words;
use crate::names::{option_text, parts, syntax_error};

/// What LIKE can include.
const INCLUDED: [&str; 9] = [
    "comments",
    "compression",
    "constraints",
    "defaults",
    "generated",
    "identity",
    "indexes",
    "statistics",
    "storage",
];

fn check_collation(name: &ObjectName) -> Result<()> {
    kindred_planner::sql::check_collation(name, kindred_catalog::SqlType::Text)
}

/// For where a COLLATE after an expression is a clause of its own.
pub(super) fn without_collation(expr: Expr) -> Result<Expr> {
    match expr {
        Expr::Collate { expr, collation } => check_collation(&collation).map(|()| *expr),
        other => Ok(other),
    }
}

impl Words<'_, '_> {
    pub(super) fn table(&mut self, new: NewName) -> Result<CreateTable> {
        self.refuse(&["partition of", "of"])?;
        let lists_names =
            self.sees("(") && matches!(self.0.peek_nth_token_ref(2).token, Token::Comma | Token::RParen);
        let column_names = if lists_names { self.bracketed(Self::name)? } else { Vec::new() };
        let has_elements = !lists_names && self.sees("(");
        let elements =
            if has_elements && !self.take("( )") { self.bracketed(Self::element)? } else { Vec::new() };
        self.refuse(&["inherits", "partition by"])?;
        self.take("using heap");
        self.take("without oids");
        let options = if self.take("with") { self.bracketed(Self::table_option)? } else { Vec::new() };
        let actions = [
            ("preserve rows", OnCommit::PreserveRows),
            ("delete rows", OnCommit::DeleteRows),
            ("drop", OnCommit::Drop),
        ];
        let on_commit = self.take("on commit").then(|| self.choose(&actions)).transpose()?;
        self.take("tablespace pg_default");
        self.refuse(&["tablespace", "using"])?;
        let query = if has_elements {
            None
        } else {
            self.expect("as")?;
            self.refuse(&["execute"])?;
            Some(self.0.parse_query().map_err(parse_error)?)
        };
        let has_data = has_elements || self.take_any(&["with data", "with no data"]) != Some("with no data");
        Ok(CreateTable { new, elements, options, on_commit, query, column_names, has_data })
    }

    pub fn table_option(&mut self) -> Result<TableOption> {
        let name = self.option_name()?;
        Ok((name, if self.take("=") { option_text(&*self.expression()?)? } else { "true".to_owned() }))
    }

    fn option_name(&mut self) -> Result<String> {
        Ok(parts(&self.object_name()?)?.join("."))
    }

    fn element(&mut self) -> Result<Element> {
        if self.take("like") {
            return self.like().map(Element::Like);
        }
        if self.sees_constraint() {
            self.table_constraint().map(Element::Constraint)
        } else {
            self.column().map(Element::Column)
        }
    }

    fn like(&mut self) -> Result<Like> {
        let mut like = Like { table: self.object_name()?, included: Vec::new() };
        while let Some(verb) = self.take_any(&["including", "excluding"]) {
            let named = if self.take("all") {
                INCLUDED.to_vec()
            } else {
                vec![self.choose(&INCLUDED.map(|word| (word, word)))?]
            };
            like.included.retain(|word| !named.contains(word));
            like.included.extend(named.into_iter().filter(|_| verb == "including"));
        }
        Ok(like)
    }

    fn sees_constraint(&self) -> bool {
        let starts = [
            "constraint",
            "check",
            "unique",
            "primary key",
            "foreign key",
            "not null",
            "exclude using",
            "exclude (",
        ];
        starts.iter().any(|start| self.sees(start))
    }

    fn constraint_name(&mut self) -> Result<Option<String>> {
        self.take("constraint").then(|| self.name()).transpose()
    }

    fn table_constraint(&mut self) -> Result<Constraint> {
        let name = self.constraint_name()?;
        self.refuse(&["exclude"])?;
        let rule = if self.take("not null") {
            Rule::NotNull(self.name()?)
        } else if self.take("foreign key") {
            let columns = self.bracketed(Self::name)?;
            self.expect("references")?;
            self.references(columns)?
        } else {
            self.check_or_key(None)?.ok_or_else(|| self.unexpected())?
        };
        self.attributes(name, rule)
    }

    /// `column` is the one in whose definition the constraint stands.
    fn check_or_key(&mut self, column: Option<&str>) -> Result<Option<Rule>> {
        if self.take("check (") {
            let condition = self.expression()?;
            return self.expect(")").map(|()| Some(Rule::Check(condition)));
        }
        let Some(phrase) = self.take_any(&["primary key", "unique"]) else { return Ok(None) };
        let is_primary = phrase != "unique";
        self.null_treatment()?;
        let columns = match column {
            Some(column) => vec![column.to_owned()],
            None if self.take("using index") => {
                return Ok(Some(Rule::KeyUsingIndex { is_primary, index: self.name()? }));
            }
            None => self.bracketed(|words| {
                words.name().and_then(|name| words.refuse(&["without overlaps"]).map(|()| name))
            })?,
        };
        if self.take("include") {
            self.bracketed(Self::name)?;
        }
        self.storage_hints().map(|()| Some(Rule::Key { is_primary, columns }))
    }

    pub fn null_treatment(&mut self) -> Result<()> {
        self.take("nulls distinct");
        self.refuse(&["nulls not distinct"])
    }

    /// How to store an index, which cannot change an answer.
    pub fn storage_hints(&mut self) -> Result<()> {
        if self.take("with") {
            self.bracketed(Self::table_option)?;
        }
        self.take_any(&["using index tablespace pg_default", "tablespace pg_default"]);
        self.refuse(&["using index tablespace", "tablespace"])
    }

    fn references(&mut self, columns: Vec<String>) -> Result<Rule> {
        let (parent, parent_columns) = (self.object_name()?, self.optional_names()?);
        self.refuse(&["match partial"])?;
        let match_full = self.take_any(&["match full", "match simple"]) == Some("match full");
        let (mut on_delete, mut on_update) = (None, None);
        loop {
            let event = if on_delete.is_none() && self.take("on delete") {
                &mut on_delete
            } else if on_update.is_none() && self.take("on update") {
                &mut on_update
            } else {
                break;
            };
            *event = Some(self.choose(&[
                ("no action", ReferentialAction::NoAction),
                ("restrict", ReferentialAction::Restrict),
                ("cascade", ReferentialAction::Cascade),
                ("set null", ReferentialAction::SetNull),
                ("set default", ReferentialAction::SetDefault),
            ])?);
            if self.sees("(") {
                return Err(SqlError::unsupported("a referential action on some of the columns"));
            }
        }
        let [on_delete, on_update] =
            [on_delete, on_update].map(|action| action.unwrap_or(ReferentialAction::NoAction));
        let deferral = Deferral::NotDeferrable;
        Ok(Rule::References(References {
            columns,
            parent,
            parent_columns,
            match_full,
            on_delete,
            on_update,
            deferral,
        }))
    }

    fn attributes(&mut self, name: Option<String>, mut rule: Rule) -> Result<Constraint> {
        let is_spared = self.take("not valid");
        let deferral = self.deferral()?;
        while self.take_any(&["no inherit", "enforced"]).is_some() {}
        self.refuse(&["not enforced"])?;
        let is_verified = !is_spared && !self.take("not valid");
        match &mut rule {
            Rule::References(references) => references.deferral = deferral,
            _ if deferral != Deferral::NotDeferrable => {
                return Err(SqlError::unsupported("deferring a constraint other than a foreign key"));
            }
            Rule::Check(_) => {}
            _ if !is_verified => return Err(SqlError::unsupported("NOT VALID for this constraint")),
            _ => {}
        }
        Ok(Constraint { name, rule, is_verified })
    }

    fn deferral(&mut self) -> Result<Deferral> {
        let mut said = Vec::new();
        while let Some(phrase) =
            self.take_any(&["deferrable", "not deferrable", "initially deferred", "initially immediate"])
        {
            said.push(phrase);
        }
        Ok(match (said.contains(&"initially deferred"), said.contains(&"deferrable")) {
            (true, _) if said.contains(&"not deferrable") => {
                return Err(syntax_error("constraint declared INITIALLY DEFERRED must be DEFERRABLE"));
            }
            (true, _) => Deferral::InitiallyDeferred,
            (false, true) => Deferral::InitiallyImmediate,
            (false, false) => Deferral::NotDeferrable,
        })
    }

    fn column(&mut self) -> Result<ColumnDefinition> {
        let (name, data_type) = (self.name()?, self.0.parse_data_type().map_err(parse_error)?);
        let mut column =
            ColumnDefinition { name, data_type, nullable: None, default: None, constraints: Vec::new() };
        loop {
            self.collation()?;
            let (name, own) = (self.constraint_name()?, &column.name);
            if let Some(phrase) = self.take_any(&["null", "not null"]) {
                if column.nullable.replace(phrase == "null") == Some(phrase != "null") {
                    return Err(syntax_error(format!(
                        "conflicting NULL/NOT NULL declarations for column \"{own}\""
                    )));
                }
            } else if let Some(default) = self.default_clause()? {
                if column.default.replace(default).is_some() {
                    return Err(syntax_error(format!(
                        "multiple default values specified for column \"{own}\""
                    )));
                }
            } else if self.take("references") {
                let rule = self.references(vec![own.clone()])?;
                column.constraints.push(self.attributes(name, rule)?);
            } else if let Some(rule) = self.check_or_key(Some(own))? {
                column.constraints.push(self.attributes(name, rule)?);
            } else {
                return if name.is_none() { Ok(column) } else { Err(self.unexpected()) };
            }
        }
    }

    fn collation(&mut self) -> Result<()> {
        if self.take("collate") { check_collation(&self.object_name()?) } else { Ok(()) }
    }

    fn default_clause(&mut self) -> Result<Option<DefaultClause>> {
        if self.take("default") {
            // The expression must not swallow a NOT NULL that follows it.
            let value =
                self.0.parse_subexpr(PostgreSqlDialect {}.prec_value(Precedence::Is)).map_err(parse_error)?;
            return Ok(Some(DefaultClause::Expression(Box::new(without_collation(value)?))));
        }
        if !self.take("generated") {
            return Ok(None);
        }
        let identity = self.identity()?;
        if self.sees("as (") {
            return Err(SqlError::unsupported("a generated column"));
        }
        self.expect("as identity")?;
        let mut options = Vec::new();
        if self.take("(") {
            options = self.sequence_options()?;
            self.expect(")")?;
        }
        Ok(Some(DefaultClause::Identity(identity, options)))
    }

    fn identity(&mut self) -> Result<Identity> {
        self.choose(&[("always", Identity::Always), ("by default", Identity::ByDefault)])
    }

    pub(super) fn alteration(&mut self) -> Result<Alteration> {
        Ok(if self.take("add") {
            if self.sees_constraint() {
                return self.table_constraint().map(Alteration::AddConstraint);
            }
            self.take("column");
            Alteration::AddColumn { if_not_exists: self.take("if not exists"), column: self.column()? }
        } else if self.take("drop constraint") {
            Alteration::DropConstraint(self.removal()?)
        } else if self.take_any(&["drop column", "drop"]).is_some() {
            Alteration::DropColumn(self.removal()?)
        } else if self.take("alter constraint") {
            Alteration::Defer(self.name()?, self.deferral()?)
        } else if self.take_any(&["alter column", "alter"]).is_some() {
            Alteration::Column(self.name()?, self.column_change()?)
        } else if self.take("validate constraint") {
            Alteration::Validate(self.name()?)
        } else if self.sees("set (") {
            self.take("set");
            Alteration::Set(self.bracketed(Self::table_option)?)
        } else if let Some((switch, is_on)) = self.row_security() {
            Alteration::Switch(switch, is_on)
        } else if self.take("reset") {
            Alteration::Reset(self.bracketed(Self::option_name)?)
        } else if self
            .take_any(&["set logged", "set unlogged", "set without cluster", "set without oids"])
            .is_some()
        {
            Alteration::Set(Vec::new())
        } else {
            let others = [
                "attach", "cluster", "detach", "disable", "enable", "force", "inherit", "no", "not", "of",
                "owner", "replica", "set",
            ];
            return Err(match self.take_any(&others) {
                Some(word) => {
                    SqlError::unsupported(format_args!("this ALTER TABLE ... {}", word.to_uppercase()))
                }
                None => self.unexpected(),
            });
        })
    }

    fn removal(&mut self) -> Result<Removal> {
        Ok(Removal { if_exists: self.take("if exists"), name: self.name()?, cascades: self.cascades() })
    }

    fn column_change(&mut self) -> Result<ColumnChange> {
        self.refuse(&["set expression", "drop expression"])?;
        Ok(if self.take_any(&["type", "set data type"]).is_some() {
            let data_type = self.0.parse_data_type().map_err(parse_error)?;
            self.collation()?;
            ColumnChange::Type(data_type, self.take("using").then(|| self.expression()).transpose()?)
        } else if self.take("set default") {
            ColumnChange::Default(Some(DefaultClause::Expression(self.expression()?)))
        } else if self.take("drop default") {
            ColumnChange::Default(None)
        } else if let Some(phrase) = self.take_any(&["set not null", "drop not null"]) {
            ColumnChange::Nullable(phrase == "drop not null")
        } else if self.sees("add generated") {
            self.take("add");
            ColumnChange::Default(self.default_clause()?)
        } else if self.take("drop identity") {
            ColumnChange::DropIdentity { if_exists: self.take("if exists") }
        } else if self.take("set statistics") {
            self.integer().map(|_| ColumnChange::Hint)?
        } else if self.take_any(&["set storage", "set compression"]).is_some() {
            self.name().map(|_| ColumnChange::Hint)?
        } else {
            self.identity_change()?
        })
    }

    fn identity_change(&mut self) -> Result<ColumnChange> {
        let (mut identity, mut options) = (None, Vec::new());
        loop {
            if self.take("set generated") {
                identity = Some(self.identity()?);
            } else if self.sees("restart") || self.take("set") {
                options.push(self.sequence_option()?.ok_or_else(|| self.unexpected())?);
            } else if identity.is_none() && options.is_empty() {
                return Err(self.unexpected());
            } else {
                return Ok(ColumnChange::Identity(identity, options));
            }
        }
    }
}
