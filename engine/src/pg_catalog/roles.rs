//! Roles, their privileges and their policies.

use std::collections::BTreeMap;

use kindred_catalog::access::{Grant, Policy, PolicyCommand, Role, Securable};
use kindred_catalog::{ObjectId, Result, SqlError, SqlState};

use super::definitions::Tree;
use super::directory::{PolicyEntry, hashed};
use super::relations::{Out, fill};
use super::scene::Scene;
use super::value::{Oid, Value};

/// What stands for a password in the relations that anybody may read.
const HIDDEN_PASSWORD: &str = "********";

/// The letters that `acldefault` and `pg_default_acl` use.
const KINDS: [(Securable, char, char); 6] = [
    (Securable::Database, 'd', 'd'),
    (Securable::Schema, 'n', 'n'),
    (Securable::Table, 'r', 'r'),
    (Securable::Sequence, 's', 'S'),
    (Securable::Type, 'T', 'T'),
    (Securable::Function, 'f', 'f'),
];

impl Scene {
    pub fn role(&self, oid: Oid) -> Option<&Role> {
        self.catalog().role(self.directory().shared(oid)?).map(|role| &**role)
    }

    /// Grants as PostgreSQL prints `aclitem`s, such as `reader=r/kindred`.
    pub fn acl(&self, grants: &[Grant]) -> Vec<String> {
        let role = |id| match self.name(id) {
            name if name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') => {
                name.to_owned()
            }
            name => format!("\"{}\"", name.replace('"', "\"\"")),
        };
        let item =
            |grant: &Grant| format!("{}={}/{}", role(grant.grantee), grant.letters(), role(grant.grantor));
        grants.iter().map(item).collect()
    }

    /// `None` while the object has the default grants.
    pub fn acl_of(&self, object: ObjectId) -> Option<Vec<String>> {
        self.catalog().access(object).grants.as_deref().map(|grants| self.acl(grants))
    }

    pub fn default_acl(&self, kind: &str, owner: Oid) -> Result<Vec<String>> {
        let owner = self.role(owner).map_or(ObjectId::PUBLIC, |role| role.object);
        match KINDS.iter().find(|(_, letter, _)| kind.starts_with(*letter)) {
            Some((kind, ..)) => Ok(self.acl(&kind.default_grants(owner))),
            // Columns, and the kinds of object that Kindred lacks.
            None if kind.starts_with(['c', 'l', 'L', 'F', 'S', 't', 'p']) => Ok(Vec::new()),
            None => Err(SqlError::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("no kind of object is called \"{kind}\""),
            )),
        }
    }

    /// A row for each privilege in a list of `aclitem`s: grantor, grantee, name, and whether it is grantable.
    pub fn exploded_acl(&self, items: &[Value]) -> Result<Vec<Vec<Value>>> {
        let mut rows = Vec::new();
        for item in items.iter().map(Value::text) {
            let invalid = || {
                SqlError::new(SqlState::INVALID_TEXT_REPRESENTATION, format!("invalid ACL item \"{item}\""))
            };
            let mut is_quoted = false;
            let parts = item.split(|letter| {
                is_quoted ^= letter == '"';
                !is_quoted && ['=', '/'].contains(&letter)
            });
            let [grantee, letters, grantor] = parts.collect::<Vec<_>>()[..] else { return Err(invalid()) };
            let role = |name: &str| match name
                .strip_prefix('"')
                .and_then(|rest| rest.strip_suffix('"'))
                .unwrap_or(name)
            {
                "" => Ok(0),
                name => {
                    self.catalog().role_named(&name.replace("\"\"", "\"")).map(|role| self.oid(role.object))
                }
            };
            for (_, name, letter) in kindred_catalog::access::Privileges::EACH {
                if let Some((_, rest)) = letters.split_once(letter) {
                    rows.push(vec![
                        role(grantor)?.into(),
                        role(grantee)?.into(),
                        name.into(),
                        rest.starts_with('*').into(),
                    ]);
                }
            }
        }
        Ok(rows)
    }

    pub fn policy(&self, entry: &PolicyEntry) -> Policy {
        self.catalog().access(entry.table.object).policies[entry.position].clone()
    }

    fn policies(&self) -> impl Iterator<Item = (&PolicyEntry, Policy)> {
        self.directory().policies.iter().map(|entry| (entry, self.policy(entry)))
    }
}

fn assignments(settings: &BTreeMap<String, String>) -> Option<Vec<String>> {
    (!settings.is_empty()).then(|| settings.iter().map(|(name, value)| format!("{name}={value}")).collect())
}

fn roles(scene: &Scene, out: &mut Out, shows_passwords: bool) -> Result<()> {
    macro_rules! with {
        ($role:ident => $($rest:tt)*) => {
            fill!(out, for $role in scene.catalog().roles() => {
                oid: scene.oid($role.object),
                rolname: &$role.name,
                rolsuper: $role.is_superuser,
                rolinherit: $role.inherits,
                rolcreaterole: $role.creates_roles,
                rolcreatedb: $role.creates_databases,
                rolcanlogin: $role.can_log_in,
                rolreplication: false,
                rolbypassrls: $role.bypasses_row_security,
                rolconnlimit: $role.connection_limit.map_or(-1, i64::from),
                rolvaliduntil: $role.valid_until,
                $($rest)*
            })
        };
    }
    match shows_passwords {
        true => with!(role => rolpassword: role.verifier.as_ref()),
        false => with!(role => rolpassword: HIDDEN_PASSWORD, rolconfig: assignments(&role.settings)),
    }
    Ok(())
}

pub fn pg_authid(scene: &Scene, out: &mut Out) -> Result<()> {
    roles(scene, out, true)
}

pub fn pg_roles(scene: &Scene, out: &mut Out) -> Result<()> {
    roles(scene, out, false)
}

fn users(scene: &Scene, out: &mut Out, shows_passwords: bool) -> Result<()> {
    fill!(out, for role in scene.catalog().roles().filter(|role| role.can_log_in) => {
        usename: &role.name,
        usesysid: scene.oid(role.object),
        usecreatedb: role.creates_databases,
        usesuper: role.is_superuser,
        userepl: false,
        usebypassrls: role.bypasses_row_security,
        passwd: if shows_passwords { role.verifier.as_deref() } else { Some(HIDDEN_PASSWORD) },
        valuntil: role.valid_until,
        useconfig: assignments(&role.settings),
    });
    Ok(())
}

pub fn pg_shadow(scene: &Scene, out: &mut Out) -> Result<()> {
    users(scene, out, true)
}

pub fn pg_user(scene: &Scene, out: &mut Out) -> Result<()> {
    users(scene, out, false)
}

pub fn pg_group(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for group in scene.catalog().roles().filter(|role| !role.can_log_in) => {
        groname: &group.name,
        grosysid: scene.oid(group.object),
        grolist: {
            let members = scene.catalog().roles().filter(|role| role.memberships.iter().any(|own| own.role == group.object));
            Value::list(members.map(|role| scene.oid(role.object)))
        },
    });
    Ok(())
}

pub fn pg_auth_members(scene: &Scene, out: &mut Out) -> Result<()> {
    let roles = scene.catalog().roles();
    fill!(out, for (member, own) in roles.flat_map(|role| role.memberships.iter().map(|own| (role.object, own))) => {
        oid: hashed(member, &format!("member of {}", own.role)),
        roleid: scene.oid(own.role),
        member: scene.oid(member),
        grantor: scene.oid(ObjectId::FIRST_ROLE),
        admin_option: own.is_admin,
        inherit_option: own.inherits,
        set_option: own.can_set,
    });
    Ok(())
}

pub fn pg_db_role_setting(scene: &Scene, out: &mut Out) -> Result<()> {
    let catalog = scene.catalog();
    let mut rows: Vec<_> =
        catalog.roles().map(|role| (0, role.object, assignments(&role.settings))).collect();
    for database in catalog.children(ObjectId::ROOT).map(|database| database.id()) {
        let access = catalog.access(database);
        rows.extend(
            access
                .settings
                .iter()
                .map(|(role, settings)| (scene.oid(database), *role, assignments(settings))),
        );
    }
    fill!(out, for (database, role, settings) in rows.into_iter().filter(|(.., settings)| settings.is_some()) => {
        setdatabase: database,
        setrole: scene.oid(role),
        setconfig: settings,
    });
    Ok(())
}

pub fn pg_default_acl(scene: &Scene, out: &mut Out) -> Result<()> {
    let schemas = scene.directory().namespaces.iter().filter_map(|own| Some((own.object?, own.oid)));
    for (place, namespace) in schemas.chain([(scene.database, 0)]) {
        let access = scene.catalog().access(place);
        fill!(out, for default in &access.defaults => {
            oid: hashed(place, &format!("defaults of {} {:?}", default.creator, default.kind)),
            defaclrole: scene.oid(default.creator),
            defaclnamespace: namespace,
            defaclobjtype: KINDS.iter().find(|(kind, ..)| *kind == default.kind).map(|(.., letter)| *letter),
            defaclacl: scene.acl(&default.grants),
        });
    }
    Ok(())
}

fn command_names(command: PolicyCommand) -> (char, &'static str) {
    match command {
        PolicyCommand::All => ('*', "ALL"),
        PolicyCommand::Select => ('r', "SELECT"),
        PolicyCommand::Insert => ('a', "INSERT"),
        PolicyCommand::Update => ('w', "UPDATE"),
        PolicyCommand::Delete => ('d', "DELETE"),
    }
}

pub fn pg_policy(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (entry, policy) in scene.policies() => {
        oid: entry.oid,
        polname: &policy.name,
        polrelid: scene.oid(entry.table.object),
        polcmd: command_names(policy.command).0,
        polpermissive: policy.is_permissive,
        polroles: Value::list(policy.roles.iter().map(|&role| scene.oid(role))),
        polqual: policy.using.is_some().then(|| Tree::Using.of(entry.oid)),
        polwithcheck: policy.check.is_some().then(|| Tree::WithCheck.of(entry.oid)),
    });
    Ok(())
}

pub fn pg_policies(scene: &Scene, out: &mut Out) -> Result<()> {
    let name = |&role: &ObjectId| if role == ObjectId::PUBLIC { "public" } else { scene.name(role) };
    fill!(out, for (entry, policy) in scene.policies() => {
        schemaname: scene.name(entry.table.schema),
        tablename: &entry.table.name,
        policyname: &policy.name,
        permissive: if policy.is_permissive { "PERMISSIVE" } else { "RESTRICTIVE" },
        roles: Value::list(policy.roles.iter().map(name)),
        cmd: command_names(policy.command).1,
        qual: scene.tree_text(Tree::Using, entry.oid, false)?,
        with_check: scene.tree_text(Tree::WithCheck, entry.oid, false)?,
    });
    Ok(())
}
