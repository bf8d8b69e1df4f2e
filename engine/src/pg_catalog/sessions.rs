//! The cluster's sessions, and this one's prepared statements and cursors.

use std::time::UNIX_EPOCH;

use kindred_catalog::Result;
use kindred_cluster::{SessionRequest, SessionStatus};
use kindred_wire::{Entry, EntryKind};

use super::relations::{Out, fill};
use super::scene::Scene;
use crate::activity::may_see;

pub fn pg_stat_activity(scene: &Scene, out: &mut Out) -> Result<()> {
    let mut sessions = scene.wait(scene.engine.cluster.ask_sessions(SessionRequest::List));
    sessions.sort_by_key(|session| session.process_id);
    let with_details =
        sessions.iter().map(|session| (session, Some(session).filter(|one| may_see(&scene.rights, one))));
    fill!(out, for (session, details) in with_details => {
        datid: scene.oid(session.database),
        datname: scene.name(session.database),
        pid: session.process_id,
        usesysid: scene.oid(session.role),
        usename: scene.name(session.role),
        application_name: &session.application,
        client_addr: details.and_then(|one| one.client).map(|client| client.ip().to_string()),
        client_port: details.and_then(|one| one.client).map(|client| i32::from(client.port())),
        backend_start: details.map(|one| one.connected_at),
        xact_start: details.and_then(|one| one.transaction_began_at),
        query_start: details.and_then(|one| one.query_began_at),
        state_change: details.map(|one| one.state_changed_at),
        state: details.map(|one| match one.state {
            SessionStatus::Idle => "idle",
            SessionStatus::Active => "active",
            SessionStatus::IdleInTransaction => "idle in transaction",
            SessionStatus::IdleInFailedTransaction => "idle in transaction (aborted)",
        }),
        query: details.map_or("<insufficient privilege>", |one| &*one.query),
        backend_type: "client backend",
    });
    Ok(())
}

fn made_at(entry: &Entry) -> i64 {
    entry.made_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

pub fn pg_cursors(scene: &Scene, out: &mut Out) -> Result<()> {
    let entries = scene.session.listing.entries();
    let cursors = entries.iter().filter_map(|entry| match entry.kind {
        EntryKind::Cursor(options) => Some((entry, options)),
        EntryKind::Statement { .. } => None,
    });
    fill!(out, for (entry, options) in cursors => {
        name: &entry.name,
        statement: &*entry.text,
        is_holdable: options.is_held,
        is_binary: options.is_binary,
        is_scrollable: options.is_scrollable,
        creation_time: made_at(entry),
    });
    Ok(())
}

pub fn pg_prepared_statements(scene: &Scene, out: &mut Out) -> Result<()> {
    let entries = scene.session.listing.entries();
    let statements = entries.iter().filter_map(|entry| match &entry.kind {
        EntryKind::Statement { is_from_sql, parameters } => Some((entry, *is_from_sql, parameters)),
        EntryKind::Cursor(_) => None,
    });
    fill!(out, for (entry, is_from_sql, parameters) in statements => {
        name: &entry.name,
        statement: &*entry.text,
        prepare_time: made_at(entry),
        parameter_types: Vec::from_iter(parameters.iter().map(|&of| scene.type_oid(of))),
        from_sql: is_from_sql,
    });
    Ok(())
}
