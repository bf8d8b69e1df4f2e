//! Privileges, and the lists of grants that hand them out.

use std::ops::{BitAnd, BitOr, Sub};

use serde::{Deserialize, Serialize};

use crate::{Object, ObjectId};

/// A set of privileges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Privileges(u16);

impl Privileges {
    pub const NONE: Self = Self(0);
    pub const INSERT: Self = Self(1);
    pub const SELECT: Self = Self(1 << 1);
    pub const UPDATE: Self = Self(1 << 2);
    pub const DELETE: Self = Self(1 << 3);
    pub const TRUNCATE: Self = Self(1 << 4);
    pub const REFERENCES: Self = Self(1 << 5);
    pub const TRIGGER: Self = Self(1 << 6);
    pub const EXECUTE: Self = Self(1 << 7);
    pub const USAGE: Self = Self(1 << 8);
    pub const CREATE: Self = Self(1 << 9);
    pub const TEMPORARY: Self = Self(1 << 10);
    pub const CONNECT: Self = Self(1 << 11);
    pub const MAINTAIN: Self = Self(1 << 12);
    /// Those that can be granted on a column.
    pub const OF_COLUMNS: Self = Self(Self::INSERT.0 | Self::SELECT.0 | Self::UPDATE.0 | Self::REFERENCES.0);

    /// Each with its name and its letter, in the order of PostgreSQL's `aclitem`.
    pub const EACH: [(Self, &str, char); 13] = [
        (Self::INSERT, "INSERT", 'a'),
        (Self::SELECT, "SELECT", 'r'),
        (Self::UPDATE, "UPDATE", 'w'),
        (Self::DELETE, "DELETE", 'd'),
        (Self::TRUNCATE, "TRUNCATE", 'D'),
        (Self::REFERENCES, "REFERENCES", 'x'),
        (Self::TRIGGER, "TRIGGER", 't'),
        (Self::EXECUTE, "EXECUTE", 'X'),
        (Self::USAGE, "USAGE", 'U'),
        (Self::CREATE, "CREATE", 'C'),
        (Self::TEMPORARY, "TEMPORARY", 'T'),
        (Self::CONNECT, "CONNECT", 'c'),
        (Self::MAINTAIN, "MAINTAIN", 'm'),
    ];

    /// By its name in any case.
    pub fn named(name: &str) -> Option<Self> {
        let name = if name.eq_ignore_ascii_case("temp") { "temporary" } else { name };
        Self::EACH.iter().find(|(_, known, _)| known.eq_ignore_ascii_case(name)).map(|each| each.0)
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        Self::EACH.into_iter().filter(move |each| self.contains(each.0)).map(|each| each.1)
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn contains(self, all: Self) -> bool {
        self & all == all
    }

    pub fn overlaps(self, any: Self) -> bool {
        !(self & any).is_empty()
    }
}

impl BitOr for Privileges {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Privileges {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Privileges {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// A kind of object, as far as privileges go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Securable {
    Database,
    Schema,
    /// A table or a view.
    Table,
    Sequence,
    Type,
    Function,
}

impl Securable {
    pub fn of(object: &Object) -> Option<Self> {
        match object {
            Object::Database(_) => Some(Self::Database),
            Object::Schema(_) => Some(Self::Schema),
            Object::Table(_) | Object::View(_) => Some(Self::Table),
            Object::Sequence(_) => Some(Self::Sequence),
            Object::Enum(_) => Some(Self::Type),
            _ => None,
        }
    }

    /// What `ALL PRIVILEGES` means.
    pub fn privileges(self) -> Privileges {
        use Privileges as P;
        match self {
            Self::Database => P::CREATE | P::TEMPORARY | P::CONNECT,
            Self::Schema => P::USAGE | P::CREATE,
            Self::Table => P::OF_COLUMNS | P::DELETE | P::TRUNCATE | P::TRIGGER | P::MAINTAIN,
            Self::Sequence => P::SELECT | P::UPDATE | P::USAGE,
            Self::Type => P::USAGE,
            Self::Function => P::EXECUTE,
        }
    }

    /// PostgreSQL's `acldefault`.
    pub fn default_grants(self, owner: ObjectId) -> Vec<Grant> {
        let public = match self {
            Self::Database => Some(Privileges::TEMPORARY | Privileges::CONNECT),
            Self::Type | Self::Function => Some(self.privileges()),
            Self::Schema | Self::Table | Self::Sequence => None,
        };
        let public = public.map(|privileges| Grant::new(ObjectId::PUBLIC, owner, privileges));
        public.into_iter().chain([Grant::new(owner, owner, self.privileges())]).collect()
    }
}

/// A list holds at most one for each grantee and grantor, and none that is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// A role, or `ObjectId::PUBLIC`.
    pub grantee: ObjectId,
    pub grantor: ObjectId,
    pub privileges: Privileges,
    /// Those of them that the grantee may pass on.
    pub grantable: Privileges,
}

impl Grant {
    pub fn new(grantee: ObjectId, grantor: ObjectId, privileges: Privileges) -> Self {
        Self { grantee, grantor, privileges, grantable: Privileges::NONE }
    }

    /// Such as `ar*w`, the middle of an `aclitem`.
    pub fn letters(&self) -> String {
        let held = Privileges::EACH.into_iter().filter(|each| self.privileges.contains(each.0));
        held.flat_map(|(one, _, letter)| [Some(letter), self.grantable.contains(one).then_some('*')])
            .flatten()
            .collect()
    }

    fn is_between_same(&self, other: &Self) -> bool {
        (self.grantee, self.grantor) == (other.grantee, other.grantor)
    }

    pub fn add_to(self, grants: &mut Vec<Self>) {
        match grants.iter_mut().find(|known| known.is_between_same(&self)) {
            Some(known) => {
                known.privileges = known.privileges | self.privileges;
                known.grantable = known.grantable | self.grantable;
            }
            None if self.privileges.is_empty() => {}
            None => grants.push(self),
        }
    }

    /// Takes away its privileges, and the right to pass on those and its `grantable` ones.
    pub fn take_from(self, grants: &mut Vec<Self>) {
        for known in grants.iter_mut().filter(|known| known.is_between_same(&self)) {
            known.privileges = known.privileges - self.privileges;
            known.grantable = known.grantable - self.privileges - self.grantable;
        }
        grants.retain(|known| !known.privileges.is_empty());
    }

    /// `grants` without what no chain of grant options, through them or `wider`, leads to from `owner`.
    pub fn founded(grants: &[Self], wider: &[Self], owner: ObjectId) -> Vec<Self> {
        let mut founded = Vec::<Self>::new();
        loop {
            let options = |role| {
                let own = founded.iter().chain(wider).filter(|grant| grant.grantee == role);
                own.fold(Privileges::NONE, |all, grant| all | grant.grantable)
            };
            let part = |grant: &Self| {
                let allowed = if grant.grantor == owner { grant.privileges } else { options(grant.grantor) };
                Self {
                    privileges: grant.privileges & allowed,
                    grantable: grant.grantable & allowed,
                    ..*grant
                }
            };
            let next: Vec<_> = grants.iter().map(part).filter(|grant| !grant.privileges.is_empty()).collect();
            if next == founded {
                return founded;
            }
            founded = next;
        }
    }
}
