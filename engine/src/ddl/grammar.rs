//! Reads CREATE, ALTER and DROP. sqlparser reads their expressions, types and queries.

use datafusion::sql::sqlparser::parser::Parser;
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::parse_error;

use super::access::RoleName;
use super::syntax::{
    Action, Alter, Change, CreateIndex, CreateView, Definition, DropNamed, Kind, NewName, SequenceOption,
};
use super::table_grammar::without_collation;
use super::words::Words;
use crate::names::{option_text, syntax_error};

/// The first words of PostgreSQL's other kinds of object.
const UNBUILT: &str = "access aggregate cast collation constraint conversion default domain event extension foreign \
    function language large materialized operator procedural procedure publication recursive \
    routine rule server statistics subscription system tablespace text transform trigger trusted user";

/// Reads the next statement if it starts with CREATE, ALTER or DROP, or is about access.
pub fn parse(parser: &mut Parser<'_>) -> Result<Option<Definition>> {
    let words = &mut Words(parser);
    if words.take("comment on") {
        return Ok(Some(Definition {
            command: "COMMENT".to_owned(),
            action: Action::Comment(words.comment()?),
        }));
    }
    if let Some(definition) = words.access_statement()? {
        return Ok(Some(definition));
    }
    let Some(verb) = words.take_any(&["CREATE", "ALTER", "DROP"]) else { return Ok(None) };
    let (kind, action) = match verb {
        "CREATE" => words.create()?,
        "ALTER" => words.alter().map(|alter| (alter.kind, Action::Alter(alter)))?,
        _ => words.drop_named().map(|drop| (drop.kind, Action::Drop(drop)))?,
    };
    Ok(Some(Definition { command: format!("{verb} {}", kind.word().to_uppercase()), action }))
}

impl Words<'_, '_> {
    pub(super) fn kind(&mut self, verb: &str) -> Result<Kind> {
        if let Some(word) = UNBUILT.split(' ').find(|word| self.sees(word)) {
            let view = if ["materialized", "recursive"].contains(&word) { " VIEW" } else { "" };
            return Err(SqlError::unsupported(format_args!("{verb} {}{view}", word.to_uppercase())));
        }
        self.choose(&Kind::ALL.map(|kind| (kind.word(), kind)))
    }

    fn create(&mut self) -> Result<(Kind, Action)> {
        let (replaces, is_unique) = (self.take("or replace"), self.take("unique"));
        self.take_any(&["global", "local"]);
        // An unlogged table may lose its rows in a crash, but need not.
        let persistence = self.take_any(&["temporary", "temp", "unlogged"]);
        let kind = self.kind("CREATE")?;
        let is_relation = matches!(kind, Kind::Table | Kind::View | Kind::Sequence);
        if replaces && kind != Kind::View
            || is_unique && kind != Kind::Index
            || persistence.is_some() && !is_relation
        {
            return Err(syntax_error(format!("syntax error at or near \"{}\"", kind.word().to_uppercase())));
        }
        let is_temporary = persistence.is_some_and(|word| word != "unlogged");
        let new_name = |words: &mut Self| {
            let if_not_exists = kind != Kind::View && words.take("if not exists");
            words.object_name().map(|name| NewName { name, is_temporary, if_not_exists })
        };
        let action = match kind {
            Kind::Table => {
                let new = new_name(self)?;
                Action::CreateTable(Box::new(self.table(new)?))
            }
            Kind::View => {
                let new = new_name(self)?;
                Action::CreateView(self.view(new, replaces)?)
            }
            Kind::Sequence => Action::CreateSequence(new_name(self)?, self.sequence_options()?),
            Kind::Index => Action::CreateIndex(self.index(is_unique)?),
            Kind::Type => self.enumeration()?,
            Kind::Schema => self.schema()?,
            Kind::Database => self.database()?,
        };
        Ok((kind, action))
    }

    fn view(&mut self, new: NewName, replaces: bool) -> Result<CreateView> {
        let column_names = self.optional_names()?;
        let is_invoker = self.take("with") && self.view_options()? == Some(true);
        self.expect("as")?;
        let query = self.0.parse_query().map_err(parse_error)?;
        self.refuse(&["with check option", "with local check option", "with cascaded check option"])?;
        Ok(CreateView { new, replaces, is_invoker, column_names, query })
    }

    fn index(&mut self, is_unique: bool) -> Result<CreateIndex> {
        let (is_concurrent, if_not_exists) = (self.take("concurrently"), self.take("if not exists"));
        let name = (if_not_exists || !self.sees("on")).then(|| self.name()).transpose()?;
        self.expect("on")?;
        self.take("only");
        let table = self.object_name()?;
        let method = if self.take("using") {
            self.take_any(&["btree", "hash", "brin", "gin", "gist", "spgist"])
        } else {
            Some("btree")
        };
        let Some(method) = method else {
            let message = format!("access method \"{}\" does not exist", self.name()?);
            return Err(SqlError::new(SqlState::UNDEFINED_OBJECT, message));
        };
        let items = self.bracketed(|words| {
            let mut item = words.0.parse_create_index_expr().map_err(parse_error)?;
            item.column.expr = without_collation(item.column.expr)?;
            Ok(item)
        })?;
        let included = if self.take("include") { self.bracketed(Self::name)? } else { Vec::new() };
        self.null_treatment()?;
        self.storage_hints()?;
        let condition = self.take("where").then(|| self.expression()).transpose()?;
        Ok(CreateIndex {
            name,
            table,
            is_unique,
            is_concurrent,
            if_not_exists,
            method,
            items,
            included,
            condition,
        })
    }

    fn enumeration(&mut self) -> Result<Action> {
        let name = self.object_name()?;
        if !self.take("as enum") {
            return Err(SqlError::unsupported("creating a type that is not an enum"));
        }
        Ok(Action::CreateEnum(name, if self.take("( )") { Vec::new() } else { self.bracketed(Self::text)? }))
    }

    fn schema(&mut self) -> Result<Action> {
        let if_not_exists = self.take("if not exists");
        let name = (!self.sees("authorization")).then(|| self.name()).transpose()?;
        let owner = if self.take("authorization") { self.role_name()? } else { RoleName::Current };
        if self.sees("create") || self.sees("grant") {
            return Err(SqlError::unsupported("a statement inside CREATE SCHEMA"));
        }
        Ok(Action::CreateSchema { name, owner, if_not_exists })
    }

    /// Takes only the options that describe every database as it is.
    fn database(&mut self) -> Result<Action> {
        let (name, mut owner) = (self.name()?, RoleName::Current);
        self.take("with");
        while !self.is_at_end() {
            let option =
                if self.take("connection limit") { "connection limit".to_owned() } else { self.name()? };
            self.take("=");
            let value = match option.as_str() {
                "connection limit" => self.integer()?.to_string(),
                _ => option_text(&self.0.parse_prefix().map_err(parse_error)?)?,
            };
            if option == "owner" && value != "default" {
                owner = RoleName::Named(value);
                continue;
            }
            let accepted: &[&str] = match option.as_str() {
                "encoding" => &["utf8", "utf-8", "unicode"],
                "template" => &["template0", "template1"],
                "locale" | "lc_collate" | "lc_ctype" | "builtin_locale" => {
                    &["c", "posix", "c.utf8", "c.utf-8"]
                }
                "locale_provider" => &["libc", "builtin"],
                "connection limit" => &["-1"],
                "strategy" => &["wal_log", "file_copy"],
                _ => &[],
            };
            if value != "default" && !accepted.contains(&value.to_lowercase().as_str()) {
                return Err(SqlError::unsupported(format_args!("a database with {option} \"{value}\"")));
            }
        }
        Ok(Action::CreateDatabase(name, owner))
    }

    pub(super) fn sequence_options(&mut self) -> Result<Vec<SequenceOption>> {
        let mut options: Vec<SequenceOption> = Vec::new();
        while let Some(option) = self.sequence_option()? {
            if options
                .iter()
                .any(|earlier| std::mem::discriminant(earlier) == std::mem::discriminant(&option))
            {
                return Err(syntax_error("conflicting or redundant options"));
            }
            options.push(option);
        }
        Ok(options)
    }

    pub(super) fn sequence_option(&mut self) -> Result<Option<SequenceOption>> {
        Ok(Some(if self.take("as") {
            SequenceOption::Type(self.0.parse_data_type().map_err(parse_error)?)
        } else if self.take_any(&["increment by", "increment"]).is_some() {
            SequenceOption::Increment(self.integer()?)
        } else if let Some(phrase) = self.take_any(&["minvalue", "no minvalue"]) {
            SequenceOption::Least((phrase == "minvalue").then(|| self.integer()).transpose()?)
        } else if let Some(phrase) = self.take_any(&["maxvalue", "no maxvalue"]) {
            SequenceOption::Greatest((phrase == "maxvalue").then(|| self.integer()).transpose()?)
        } else if self.take_any(&["start with", "start"]).is_some() {
            SequenceOption::Start(self.integer()?)
        } else if self.take("restart") {
            let has_value = self.take("with") || self.sees_integer();
            SequenceOption::Restart(has_value.then(|| self.integer()).transpose()?)
        } else if self.take("cache") {
            SequenceOption::Cache(self.integer()?)
        } else if let Some(phrase) = self.take_any(&["cycle", "no cycle"]) {
            SequenceOption::Cycles(phrase == "cycle")
        } else if self.take("owned by") {
            SequenceOption::OwnedBy(if self.take("none") { None } else { Some(self.object_name()?) })
        } else if self.take("sequence name") {
            SequenceOption::Name(self.object_name()?)
        } else {
            return Ok(None);
        }))
    }

    fn alter(&mut self) -> Result<Alter> {
        let (kind, if_exists) = (self.kind("ALTER")?, self.take("if exists"));
        // No table inherits from another.
        self.take("only");
        let name = self.object_name()?;
        let change = if self.take("rename to") {
            Change::Rename(self.name()?)
        } else if !matches!(kind, Kind::Database | Kind::Schema | Kind::Index) && self.take("set schema") {
            Change::SetSchema(self.name()?)
        } else if self.take("owner to") {
            Change::Owner(self.role_name()?)
        } else {
            self.change_of(kind)?
        };
        Ok(Alter { kind, name, if_exists, change })
    }

    fn change_of(&mut self, kind: Kind) -> Result<Change> {
        Ok(match kind {
            Kind::Table if self.take("rename constraint") => self.renaming(Change::RenameConstraint)?,
            Kind::Table | Kind::View if self.take_any(&["rename column", "rename"]).is_some() => {
                self.renaming(Change::RenameColumn)?
            }
            Kind::View if self.sees("set (") && self.take("set") => Change::Invoker(self.view_options()?),
            Kind::View if self.take("reset") => {
                let names = self.bracketed(Self::name)?;
                Change::Invoker(names.iter().any(|name| name == "security_invoker").then_some(false))
            }
            Kind::Table => Change::Table(self.list(Self::alteration)?),
            Kind::Sequence => match self.sequence_options()? {
                none if none.is_empty() => return Err(self.unexpected()),
                options => Change::Sequence(options),
            },
            Kind::Type if self.take("add value") => {
                let (if_not_exists, label) = (self.take("if not exists"), self.text()?);
                let side = self.take_any(&["before", "after"]);
                let neighbour = side.map(|_| self.text()).transpose()?;
                Change::AddLabel { label, if_not_exists, neighbour, is_after: side == Some("after") }
            }
            _ if self.is_at_end() => return Err(self.unexpected()),
            _ => {
                return Err(SqlError::unsupported(format_args!(
                    "this form of ALTER {}",
                    kind.word().to_uppercase()
                )));
            }
        })
    }

    fn renaming(&mut self, change: fn(String, String) -> Change) -> Result<Change> {
        let old = self.name()?;
        self.expect("to")?;
        Ok(change(old, self.name()?))
    }

    fn drop_named(&mut self) -> Result<DropNamed> {
        let kind = self.kind("DROP")?;
        let (is_concurrent, if_exists) =
            (kind == Kind::Index && self.take("concurrently"), self.take("if exists"));
        let names = self.list(Self::object_name)?;
        let cascades = kind == Kind::Database || self.cascades();
        let forces = kind == Kind::Database && self.take_any(&["with ( force )", "( force )"]).is_some();
        Ok(DropNamed { kind, names, if_exists, cascades, is_concurrent, forces })
    }
}
