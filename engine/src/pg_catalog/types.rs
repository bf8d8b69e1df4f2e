//! Types, casts and functions.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use kindred_catalog::{ObjectId, Reg, Result, SqlType};
use kindred_planner::sql::{cast_context, plain_functions};

use super::directory::{CATALOG_NAMESPACE, Enumeration, hashed};
use super::functions::FUNCTIONS;
use super::relations::{Out, fill};
use super::scene::Scene;
use super::server::{C_COLLATION, DEFAULT_COLLATION, INTERNAL_LANGUAGE};
use super::value::{Oid, Value};

/// Built-in functions have OIDs below this.
const FUNCTION_OID_END: Oid = 10_000;
const FIRST_CAST: Oid = 10_000;
const CODEC_ENDINGS: [&str; 4] = ["in", "out", "recv", "send"];

/// A row of `pg_proc`.
pub struct Routine {
    pub name: String,
    pub parameters: Vec<SqlType>,
    pub result: SqlType,
    pub is_volatile: bool,
    pub gives_rows: bool,
}

/// The functions that have fixed signatures, and the codecs by whose names drivers recognize types.
pub static ROUTINES: LazyLock<BTreeMap<Oid, Routine>> = LazyLock::new(|| {
    let plain = |name: &str, parameters: &[SqlType], result, is_volatile| Routine {
        name: name.to_owned(),
        parameters: parameters.to_vec(),
        result,
        is_volatile,
        gives_rows: false,
    };
    let mut all: Vec<_> =
        plain_functions().map(|(name, takes, gives, varies)| plain(name, takes, gives, varies)).collect();
    all.extend(FUNCTIONS.iter().filter(|own| !own.name.contains([':', '.'])).map(|own| Routine {
        gives_rows: own.gives_rows(),
        ..plain(own.name, &own.parameters, own.outputs[0].1, own.is_volatile)
    }));
    for of in SqlType::all().chain([SqlType::Enum(ObjectId::ROOT)]) {
        let signatures =
            [(SqlType::Text, of), (of, SqlType::Text), (SqlType::Bytea, of), (of, SqlType::Bytea)];
        for (ending, (takes, gives)) in CODEC_ENDINGS.into_iter().zip(signatures) {
            let name = codec_name(of, ending);
            if all.iter().all(|known| known.name != name) {
                all.push(plain(&name, &[takes], gives, false));
            }
        }
    }
    all.sort_by_cached_key(|routine| format!("{}{:?}", routine.name, routine.parameters));
    let mut routines = BTreeMap::new();
    for routine in all {
        let wanted = hashed(ObjectId::ROOT, &format!("{}{:?}", routine.name, routine.parameters));
        let free = (wanted..).map(|oid| 1 + oid % FUNCTION_OID_END).find(|oid| !routines.contains_key(oid));
        routines.extend(free.map(|oid| (oid, routine)));
    }
    routines
});

fn codec_name(of: SqlType, ending: &str) -> String {
    use SqlType::{Date, Interval, Json, Jsonb, Numeric, Time, Timestamp, TimestampTz, Uuid, Void};
    match of {
        SqlType::Array(_) => format!("array_{ending}"),
        SqlType::Enum(_) => format!("enum_{ending}"),
        Date
        | Time
        | Timestamp
        | TimestampTz
        | Interval
        | Numeric(_)
        | Uuid
        | Json
        | Jsonb
        | Void
        | SqlType::Record(_) => {
            format!("{}_{ending}", of.short_name())
        }
        _ => format!("{}{ending}", of.short_name()),
    }
}

fn codec(of: SqlType, ending: &str) -> Oid {
    static BY_NAME: LazyLock<BTreeMap<&str, Oid>> =
        LazyLock::new(|| ROUTINES.iter().map(|(oid, routine)| (routine.name.as_str(), *oid)).collect());
    BY_NAME.get(codec_name(of, ending).as_str()).copied().unwrap_or(0)
}

pub fn length(of: SqlType) -> i16 {
    if matches!(of, SqlType::Enum(_)) { 4 } else { of.size() }
}

pub fn is_by_value(of: SqlType) -> bool {
    (1..=8).contains(&length(of))
}

pub fn alignment(of: SqlType) -> char {
    match (of, length(of)) {
        (SqlType::Array(item), _) if alignment(item.sql_type()) == 'd' => 'd',
        (SqlType::Uuid | SqlType::Name, _) | (_, 1) => 'c',
        (_, 2) => 's',
        (SqlType::Record(_), _) | (_, 8 | 16) => 'd',
        _ => 'i',
    }
}

pub fn storage(of: SqlType) -> char {
    match of {
        SqlType::Numeric(_) => 'm',
        SqlType::Int2Vector | SqlType::OidVector => 'p',
        _ if length(of) > 0 => 'p',
        _ => 'x',
    }
}

pub fn collation(of: SqlType) -> Oid {
    match of.element().unwrap_or(of) {
        SqlType::Text | SqlType::Varchar(_) | SqlType::Char(_) => DEFAULT_COLLATION,
        SqlType::Name => C_COLLATION,
        _ => 0,
    }
}

fn category(of: SqlType) -> char {
    use SqlType::{BigInt, Date, Double, Integer, Numeric, Real, SmallInt, Time, Timestamp, TimestampTz};
    match of {
        _ if matches!(of.element().unwrap_or(of), SqlType::Record(_)) => 'P',
        _ if of.element().is_some() => 'A',
        _ if collation(of) != 0 => 'S',
        SqlType::Boolean => 'B',
        SmallInt | Integer | BigInt | Real | Double | Numeric(_) | SqlType::Oid | SqlType::Reg(_) => 'N',
        Date | Time | Timestamp | TimestampTz => 'D',
        SqlType::Interval => 'T',
        SqlType::Enum(_) => 'E',
        SqlType::Void => 'P',
        SqlType::InternalChar => 'Z',
        _ => 'U',
    }
}

impl Scene {
    pub fn enumeration(&self, of: SqlType) -> Option<&Enumeration> {
        self.directory().enumeration(self.oid(of.enum_id()?))
    }

    pub fn type_oid(&self, of: SqlType) -> Oid {
        self.enumeration(of).map_or(of.oid(), |own| if of.is_array() { own.array_oid } else { own.oid })
    }

    pub fn type_with_oid(&self, oid: Oid) -> Option<SqlType> {
        let Some(own) = self.directory().enumeration(oid) else { return SqlType::from_oid(oid) };
        let item = SqlType::Enum(own.definition.object);
        Some(if oid == own.oid { item } else { item.array() })
    }

    pub fn type_namespace(&self, of: SqlType) -> Oid {
        self.enumeration(of).map_or(CATALOG_NAMESPACE, |own| self.oid(own.definition.schema))
    }

    /// Its name in `pg_type`.
    pub fn short_type_name(&self, of: SqlType) -> String {
        match self.enumeration(of) {
            Some(own) => format!("{}{}", if of.is_array() { "_" } else { "" }, own.definition.name),
            None => of.short_name().to_owned(),
        }
    }
}

pub fn pg_type(scene: &Scene, out: &mut Out) -> Result<()> {
    let enumerations = scene.directory().enumerations.iter().map(|own| SqlType::Enum(own.definition.object));
    fill!(out, for of in SqlType::all().chain(enumerations.flat_map(|item| [item, item.array()])) => {
        oid: scene.type_oid(of),
        typname: scene.short_type_name(of),
        typnamespace: scene.type_namespace(of),
        typowner: scene.oid(scene.owner(of.enum_id())),
        typlen: length(of),
        typbyval: is_by_value(of),
        typtype: match category(of) {
            'E' => 'e',
            'P' => 'p',
            _ => 'b',
        },
        typcategory: category(of),
        typispreferred: {
            use SqlType::{Boolean, Double, Interval, Text, TimestampTz};
            matches!(of, Boolean | Text | SqlType::Oid | Double | TimestampTz | Interval)
        },
        typisdefined: true,
        typdelim: ',',
        typelem: of.element().map_or(0, |item| scene.type_oid(item)),
        typarray: if of.can_be_item() { scene.type_oid(of.array()) } else { 0 },
        typinput: codec(of, "in"),
        typoutput: codec(of, "out"),
        typreceive: codec(of, "recv"),
        typsend: codec(of, "send"),
        typalign: alignment(of),
        typstorage: storage(of),
        typtypmod: -1,
        typcollation: collation(of),
        typacl: of.enum_id().filter(|_| !of.is_array()).and_then(|id| scene.acl_of(id)),
    });
    Ok(())
}

pub fn pg_enum(scene: &Scene, out: &mut Out) -> Result<()> {
    for own in &scene.directory().enumerations {
        fill!(out, for (at, (label, oid)) in own.definition.labels.iter().zip(&own.label_oids).enumerate() => {
            oid: *oid,
            enumtypid: own.oid,
            enumsortorder: (at + 1) as f64,
            enumlabel: label,
        });
    }
    Ok(())
}

pub fn pg_proc(scene: &Scene, out: &mut Out) -> Result<()> {
    fill!(out, for (oid, routine) in ROUTINES.iter() => {
        oid: *oid,
        proname: &routine.name,
        pronamespace: CATALOG_NAMESPACE,
        proowner: scene.oid(ObjectId::FIRST_ROLE),
        prolang: INTERNAL_LANGUAGE,
        procost: 1.0,
        prokind: 'f',
        proisstrict: true,
        proretset: routine.gives_rows,
        provolatile: if routine.is_volatile { 'v' } else { 's' },
        proparallel: 's',
        pronargs: routine.parameters.len(),
        prorettype: routine.result.oid(),
        proargtypes: Value::list(routine.parameters.iter().map(|of| of.oid())),
        prosrc: &routine.name,
    });
    Ok(())
}

/// As in PostgreSQL, the casts of arrays, and those through text, are not listed.
pub fn pg_cast(_: &Scene, out: &mut Out) -> Result<()> {
    let scalars = || SqlType::all().filter(|of| of.element().is_none());
    let pairs = scalars().flat_map(|from| scalars().map(move |to| (from, to)));
    let is_listed = |&(from, to): &(SqlType, SqlType)| {
        from != to && ((category(from) == 'S') == (category(to) == 'S') || to == SqlType::Reg(Reg::Class))
    };
    let casts = pairs.filter(is_listed).filter_map(|(from, to)| Some((from, to, cast_context(from, to)?)));
    fill!(out, for (oid, (from, to, context)) in (FIRST_CAST..).zip(casts) => {
        oid: oid,
        castsource: from.oid(),
        casttarget: to.oid(),
        castcontext: context,
        castmethod: 'f',
    });
    Ok(())
}
