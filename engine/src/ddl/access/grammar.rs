//! Reads the statements about roles, grants and policies.

use std::mem::discriminant;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::tokenizer::Token;
use kindred_catalog::access::{PolicyCommand, Privileges, Securable};
use kindred_catalog::{Result, SqlError, SqlState};
use kindred_planner::sql::{identifier, parse_error};

use super::syntax::{
    AccessAction, Attribute, Configuration, DefaultsChange, Granting, MembershipChange, Objects,
    PolicyChange, PolicyClauses, PolicyVerb, RoleName, RoleOption, Switch,
};
use crate::ddl::syntax::{Action, Definition, Kind};
use crate::ddl::words::Words;
use crate::names::syntax_error;
use crate::set::{self, Assignment};
use crate::settings::boolean;

const ATTRIBUTES: [(&str, Attribute); 6] = [
    ("superuser", Attribute::Superuser),
    ("createdb", Attribute::CreateDatabase),
    ("createrole", Attribute::CreateRole),
    ("inherit", Attribute::Inherit),
    ("login", Attribute::Login),
    ("bypassrls", Attribute::BypassRowSecurity),
];

const PLURALS: [(&str, Securable); 7] = [
    ("tables", Securable::Table),
    ("sequences", Securable::Sequence),
    ("functions", Securable::Function),
    ("routines", Securable::Function),
    ("procedures", Securable::Function),
    ("types", Securable::Type),
    ("schemas", Securable::Schema),
];

/// What stands between GRANT and ON or TO: a privilege or a role, with any columns. `None` for ALL.
type Item = (Option<String>, Vec<String>);

impl Words<'_, '_> {
    /// Reads nothing if the statement is of another kind.
    pub(in crate::ddl) fn access_statement(&mut self) -> Result<Option<Definition>> {
        let is_about_role = |words: &Self, verb| {
            ["role", "user", "group"].iter().any(|noun| words.sees(&format!("{verb} {noun}")))
                && !words.sees(&format!("{verb} user mapping"))
        };
        if !["create", "alter", "drop", "grant", "revoke", "reassign"].iter().any(|verb| self.sees(verb)) {
            return Ok(None);
        }
        let (command, action) = if let Some(verb) =
            ["CREATE", "ALTER", "DROP"].into_iter().find(|verb| is_about_role(self, *verb))
        {
            self.take(verb);
            let is_user = self.take_any(&["role", "user", "group"]) == Some("user");
            (format!("{verb} ROLE"), self.role_statement(verb, is_user)?)
        } else if let Some(command) = self.take_any(&["CREATE POLICY", "ALTER POLICY", "DROP POLICY"]) {
            (command.to_owned(), AccessAction::Policy(self.policy(command)?))
        } else if let Some(verb) = self.take_any(&["GRANT", "REVOKE"]) {
            let action = self.grant(verb == "REVOKE")?;
            (
                if matches!(action, AccessAction::Membership(_)) {
                    format!("{verb} ROLE")
                } else {
                    verb.to_owned()
                },
                action,
            )
        } else if self.take("alter default privileges") {
            ("ALTER DEFAULT PRIVILEGES".to_owned(), AccessAction::DefaultPrivileges(self.defaults()?))
        } else if self.take("reassign owned by") {
            let from = self.list(Self::role_name)?;
            self.expect("to")?;
            ("REASSIGN OWNED".to_owned(), AccessAction::ReassignOwned(from, self.role_name()?))
        } else if self.take("drop owned by") {
            let roles = self.list(Self::role_name)?;
            ("DROP OWNED".to_owned(), AccessAction::DropOwned { roles, cascades: self.cascades() })
        } else if self.sees_database_setting() {
            self.take("alter database");
            let database = self.name()?;
            ("ALTER DATABASE".to_owned(), self.configuration(None, Some(database))?)
        } else {
            return Ok(None);
        };
        Ok(Some(Definition { command, action: Action::Access(Box::new(action)) }))
    }

    fn sees_database_setting(&self) -> bool {
        self.sees("alter database")
            && matches!(&self.0.peek_nth_token_ref(3).token, Token::Word(word)
                if ["set", "reset"].iter().any(|verb| word.value.eq_ignore_ascii_case(verb)))
    }

    pub(in crate::ddl) fn role_name(&mut self) -> Result<RoleName> {
        match self.take_any(&["current_user", "current_role", "session_user"]) {
            Some("session_user") => Ok(RoleName::Session),
            Some(_) => Ok(RoleName::Current),
            None => self.name().map(RoleName::Named),
        }
    }

    fn grantees(&mut self) -> Result<Vec<RoleName>> {
        self.list(|words| {
            words.take("group");
            words.role_name()
        })
    }

    fn role_statement(&mut self, verb: &str, is_user: bool) -> Result<AccessAction> {
        if verb == "DROP" {
            return Ok(AccessAction::DropRoles {
                if_exists: self.take("if exists"),
                names: self.list(Self::name)?,
            });
        }
        if verb == "CREATE" {
            let name = self.name()?;
            let mut options = self.role_options(Some(&name))?;
            options.splice(0..0, is_user.then_some(RoleOption::Attribute(Attribute::Login, true)));
            return Ok(AccessAction::CreateRole(name, options));
        }
        let role = if self.take("all") { None } else { Some(self.role_name()?) };
        let database = self.take("in database").then(|| self.name()).transpose()?;
        match role {
            None if database.is_none() => Err(SqlError::unsupported("ALTER ROLE ALL without IN DATABASE")),
            Some(role) if database.is_none() && !self.sees("set") && !self.sees("reset") => {
                Ok(match self.take("rename to") {
                    true => AccessAction::RenameRole(role, self.name()?),
                    false => AccessAction::AlterRole(role, self.role_options(None)?),
                })
            }
            _ => self.configuration(role, database),
        }
    }

    fn configuration(&mut self, role: Option<RoleName>, database: Option<String>) -> Result<AccessAction> {
        let (name, value) = if self.take("reset") {
            (set::named(self)?, None)
        } else {
            self.expect("set")?;
            Assignment::parse(self).map(|Assignment { name, value }| (Some(name), value))?
        };
        Ok(AccessAction::Configure(Configuration { role, database, name, value }))
    }

    /// Only a role that is being `created` takes memberships here.
    fn role_options(&mut self, created: Option<&str>) -> Result<Vec<RoleOption>> {
        self.take("with");
        let mut options: Vec<RoleOption> = Vec::new();
        while !self.is_at_end() {
            if self.take("noreplication") {
                continue;
            }
            let option = self.role_option(created)?;
            let repeats = |earlier: &RoleOption| match (earlier, &option) {
                (RoleOption::Attribute(one, _), RoleOption::Attribute(other, _)) => one == other,
                (RoleOption::Membership(_), _) => false,
                _ => discriminant(earlier) == discriminant(&option),
            };
            if options.iter().any(repeats) {
                return Err(syntax_error("conflicting or redundant options"));
            }
            options.push(option);
        }
        Ok(options)
    }

    fn role_option(&mut self, created: Option<&str>) -> Result<RoleOption> {
        self.refuse(&["replication", "unencrypted password"])?;
        for (word, attribute) in ATTRIBUTES {
            if self.sees(word) || self.sees(&format!("no{word}")) {
                let is_on = self.sees(word);
                self.0.advance_token();
                return Ok(RoleOption::Attribute(attribute, is_on));
            }
        }
        Ok(if self.take("connection limit") {
            RoleOption::ConnectionLimit(self.integer()?)
        } else if self.take_any(&["password", "encrypted password"]).is_some() {
            RoleOption::Password(if self.take("null") { None } else { Some(self.text()?) })
        } else if self.take("valid until") {
            RoleOption::ValidUntil(self.text()?)
        } else if let Some(name) = created
            && let Some(phrase) = self.take_any(&["in role", "in group", "role", "user", "admin"])
        {
            let (own, others) = (vec![RoleName::Named(name.to_owned())], self.list(Self::role_name)?);
            let (roles, members) = if phrase.starts_with("in") { (others, own) } else { (own, others) };
            let is_admin = (phrase == "admin").then_some(true);
            RoleOption::Membership(MembershipChange { roles, members, is_admin, ..Default::default() })
        } else {
            return Err(self.unexpected());
        })
    }

    fn items(&mut self) -> Result<Vec<Item>> {
        if self.take_any(&["all privileges", "all"]).is_some() {
            return Ok(vec![(None, self.optional_names()?)]);
        }
        self.list(|words| {
            if !matches!(words.0.peek_token_ref().token, Token::Word(_)) {
                return Err(words.unexpected());
            }
            let name = identifier(&words.0.parse_identifier().map_err(parse_error)?);
            Ok((Some(name), words.optional_names()?))
        })
    }

    fn grant(&mut self, is_revoke: bool) -> Result<AccessAction> {
        let options = ["grant option for", "admin option for", "inherit option for", "set option for"];
        let option = if is_revoke { self.take_any(&options) } else { None };
        let items = self.items()?;
        if option.is_none_or(|option| option == options[0]) && self.take("on") {
            let objects = self.objects()?;
            return Ok(AccessAction::Grant(objects, self.granting(is_revoke, option.is_some(), items)?));
        }
        let role = |(name, columns): Item| name.filter(|_| columns.is_empty()).map(RoleName::Named);
        let roles = items.into_iter().map(role).collect::<Option<_>>().filter(|_| option != Some(options[0]));
        let mut change = MembershipChange {
            roles: roles.ok_or_else(|| self.unexpected())?,
            is_revoke,
            ..Default::default()
        };
        self.expect(if is_revoke { "from" } else { "to" })?;
        change.members = self.grantees()?;
        let mut given = Vec::from_iter(option.map(|phrase| (phrase, false)));
        if !is_revoke && self.take("with") {
            given = self.list(|words| {
                let name = words.take_any(&["admin", "inherit", "set"]).ok_or_else(|| words.unexpected())?;
                Ok((name, words.choose(&[("option", true), ("true", true), ("false", false)])?))
            })?;
        }
        let value = |wanted| given.iter().find(|(name, _)| name.starts_with(wanted)).map(|(_, is_on)| *is_on);
        (change.is_admin, change.inherits, change.can_set) = (value("admin"), value("inherit"), value("set"));
        change.grantor = self.take("granted by").then(|| self.role_name()).transpose()?;
        self.cascades();
        Ok(AccessAction::Membership(change))
    }

    fn objects(&mut self) -> Result<Objects> {
        if self.take("all") {
            let kind = self.choose(&PLURALS[..5])?;
            self.expect("in schema")?;
            return Ok(Objects::InSchemas(kind, self.list(Self::object_name)?));
        }
        // These words are not reserved, so each may be a table's name.
        let is_kind = |words: &Self, word: &str| {
            words.sees(word)
                && !["to", "from", ",", "."].iter().any(|next| words.sees(&format!("{word} {next}")))
        };
        let unbuilt = [
            "function",
            "procedure",
            "routine",
            "domain",
            "language",
            "tablespace",
            "parameter",
            "foreign",
            "large",
        ];
        if let Some(word) = unbuilt.into_iter().find(|word| is_kind(self, word)) {
            return Err(SqlError::unsupported(format_args!("GRANT or REVOKE ON {}", word.to_uppercase())));
        }
        let kinds = [Kind::Table, Kind::Sequence, Kind::Schema, Kind::Database, Kind::Type];
        let kind = kinds.into_iter().find(|kind| is_kind(self, kind.word()) && self.take(kind.word()));
        Ok(Objects::Named(kind.unwrap_or(Kind::Table), self.list(Self::object_name)?))
    }

    /// Reads from TO or FROM to the end.
    fn granting(&mut self, is_revoke: bool, is_about_option: bool, items: Vec<Item>) -> Result<Granting> {
        let known = |name: String| {
            Privileges::named(&name)
                .ok_or_else(|| syntax_error(format!("unrecognized privilege type \"{name}\"")))
        };
        let privileges = items.into_iter().map(|(name, columns)| Ok((name.map(known).transpose()?, columns)));
        self.expect(if is_revoke { "from" } else { "to" })?;
        Ok(Granting {
            is_revoke,
            privileges: privileges.collect::<Result<_>>()?,
            grantees: self.grantees()?,
            is_about_option: is_about_option || !is_revoke && self.take("with grant option"),
            grantor: self.take("granted by").then(|| self.role_name()).transpose()?,
            cascades: is_revoke && self.cascades(),
        })
    }

    fn defaults(&mut self) -> Result<DefaultsChange> {
        let (mut creators, mut schemas) = (vec![RoleName::Current], Vec::new());
        while let Some(phrase) = self.take_any(&["for role", "for user", "in schema"]) {
            match phrase {
                "in schema" => schemas = self.list(Self::name)?,
                _ => creators = self.list(Self::role_name)?,
            }
        }
        let is_revoke = self.choose(&[("grant", false), ("revoke", true)])?;
        let (is_about_option, items) = (is_revoke && self.take("grant option for"), self.items()?);
        self.expect("on")?;
        let kind = self.choose(&PLURALS)?;
        Ok(DefaultsChange {
            creators,
            schemas,
            kind,
            granting: self.granting(is_revoke, is_about_option, items)?,
        })
    }

    fn policy(&mut self, command: &str) -> Result<PolicyChange> {
        let (if_exists, name) = (command == "DROP POLICY" && self.take("if exists"), self.name()?);
        self.expect("on")?;
        let table = self.object_name()?;
        let verb = match command {
            "DROP POLICY" => {
                self.cascades();
                PolicyVerb::Drop { if_exists }
            }
            "ALTER POLICY" if self.take("rename to") => PolicyVerb::Rename(self.name()?),
            "ALTER POLICY" => PolicyVerb::Alter(self.policy_clauses()?),
            _ => {
                use PolicyCommand::{All, Delete, Insert, Select, Update};
                let is_permissive =
                    !self.take("as") || self.choose(&[("permissive", true), ("restrictive", false)])?;
                let commands = [
                    ("all", All),
                    ("select", Select),
                    ("insert", Insert),
                    ("update", Update),
                    ("delete", Delete),
                ];
                let command = if self.take("for") { self.choose(&commands)? } else { All };
                PolicyVerb::Create { command, is_permissive, clauses: self.policy_clauses()? }
            }
        };
        Ok(PolicyChange { name, table, verb })
    }

    fn policy_clauses(&mut self) -> Result<PolicyClauses> {
        let roles = self.take("to").then(|| self.list(Self::role_name)).transpose()?;
        let mut condition = |phrase| -> Result<Option<Box<Expr>>> {
            let condition = self.take(phrase).then(|| self.expression()).transpose()?;
            condition.map(|condition| self.expect(")").map(|()| condition)).transpose()
        };
        Ok(PolicyClauses { roles, using: condition("using (")?, check: condition("with check (")? })
    }

    /// An action of ALTER TABLE, if it is about row-level security.
    pub(in crate::ddl) fn row_security(&mut self) -> Option<(Switch, bool)> {
        let switches = [
            ("enable row level security", Switch::RowSecurity, true),
            ("disable row level security", Switch::RowSecurity, false),
            ("force row level security", Switch::ForcedRowSecurity, true),
            ("no force row level security", Switch::ForcedRowSecurity, false),
        ];
        switches.into_iter().find(|(phrase, ..)| self.take(phrase)).map(|(_, switch, is_on)| (switch, is_on))
    }

    /// Reads a view's options in brackets, and returns `security_invoker` if it is among them.
    pub(in crate::ddl) fn view_options(&mut self) -> Result<Option<bool>> {
        let mut is_invoker = None;
        for (name, value) in self.bracketed(Self::table_option)? {
            match (name.as_str(), boolean(&value)) {
                ("security_invoker", Some(is_on)) => is_invoker = Some(is_on),
                // Every view is a barrier to all but its owner.
                ("security_barrier", Some(_)) => {}
                ("check_option", _) => return Err(SqlError::unsupported("a view with a check option")),
                _ => {
                    let message = format!("invalid option for a view: {name} = {value}");
                    return Err(SqlError::new(SqlState::INVALID_PARAMETER_VALUE, message));
                }
            }
        }
        Ok(is_invoker)
    }
}
