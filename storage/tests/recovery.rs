//! Files: checkpoints, restarts and damage.

use std::fs;

use kindred_catalog::{CommitVersion, PartitionId, ReadView, SqlState};
use kindred_storage::Manifest;
use kindred_storage::files::{self, FolderLock};
use tempfile::TempDir;

use crate::fixture::{Fixture, pairs, sorted, transaction};

fn checkpoint(fixture: &Fixture) -> Manifest {
    let mut saved = None;
    let checkpoint = fixture.store.checkpoint(fixture.version).unwrap();
    let keep = |manifest| {
        saved = Some(manifest);
        Ok(())
    };
    checkpoint.save(keep).unwrap();
    saved.unwrap()
}

#[test]
fn checkpoints_keep_every_row_in_few_files() {
    let mut fixture = Fixture::of_pairs(4);
    for round in 0..30 {
        fixture.load(&pairs(round * 100..round * 100 + 90));
        fixture.commit_in_record(&pairs(round * 100 + 90..round * 100 + 100));
        let manifest = checkpoint(&fixture);
        assert!(fixture.files().len() <= 5);
        if round % 7 == 1 {
            fixture.reopen();
            fixture.store.restore(manifest, fixture.version).unwrap();
            assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(0..round * 100 + 100)));
        }
    }
}

#[test]
fn a_restart_loads_committed_files_and_removes_the_rest() {
    let mut fixture = Fixture::of_pairs(4);
    for (sequence, keys) in [(1, 0..100), (2, 100..200)] {
        fixture.write(transaction(sequence), 1, &pairs(keys));
        fixture.store.stage(transaction(sequence), fixture.table.id).unwrap();
    }
    fs::write(fixture.folder.path().join("torn.rows"), b"KINDRED\n\x01").unwrap();

    fixture.reopen();
    fixture.advance(|store, table, version| store.commit_staged(transaction(2), table, version));
    fixture.store.finish_recovery(fixture.version).unwrap();
    assert_eq!(fixture.rows(fixture.latest()), sorted(pairs(100..200)));
    assert_eq!(fixture.files().len(), 1);
}

#[test]
fn a_reader_whose_own_rows_died_in_a_restart_is_refused() {
    let mut fixture = Fixture::of_pairs(1);
    fixture.write(transaction(1), 1, &pairs(0..10));
    let view = ReadView { version: fixture.version, own_writes: Some((transaction(1), 2)) };
    assert_eq!(fixture.rows(view).len(), 10);

    fixture.reopen();
    let refusal =
        |fixture: &Fixture| fixture.store.read(fixture.table.id, PartitionId(0), &view).unwrap_err();
    assert_eq!(refusal(&fixture).state, SqlState::SERIALIZATION_FAILURE);
    fixture.advance(|store, _, version| store.finish_recovery(version));
    assert_eq!(refusal(&fixture).state, SqlState::SERIALIZATION_FAILURE);
}

#[test]
fn any_damage_is_refused_with_the_name_of_the_file() {
    let mut fixture = Fixture::of_pairs(2);
    fixture.load(&pairs(0..6));
    let (manifest, path) = (checkpoint(&fixture), fixture.files().remove(0));
    let whole = fs::read(&path).unwrap();
    let mut restore = || {
        fixture.reopen();
        fixture.store.restore(manifest.clone(), CommitVersion(1))
    };
    for at in 0..whole.len() {
        let (mut flipped, mut zeroed) = (whole.clone(), whole.clone());
        flipped[at] ^= 1 << (at % 8);
        zeroed[at..].fill(0);
        for damaged in [flipped, zeroed, whole[..at].to_vec()] {
            // Some file systems wait for the disk when a file is overwritten.
            fs::remove_file(&path).unwrap();
            fs::write(&path, damaged).unwrap();
            let error = restore().unwrap_err();
            assert_eq!(error.state, SqlState::DATA_CORRUPTED);
            assert!(error.message.contains(path.to_str().unwrap()), "{error}");
        }
    }
    fs::write(&path, whole).unwrap();
    restore().unwrap();
    fs::remove_file(&path).unwrap();
    assert!(restore().unwrap_err().message.contains(path.to_str().unwrap()));
}

#[test]
fn a_torn_replacement_leaves_the_old_value() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("value");
    assert_eq!(files::load::<u32>(&path).unwrap(), None);
    files::save(&path, &1_u32).unwrap();
    fs::write(path.with_extension("new"), b"KIND").unwrap();
    assert_eq!(files::load::<u32>(&path).unwrap(), Some(1));
    files::save(&path, &2_u32).unwrap();
    assert_eq!(files::load::<u32>(&path).unwrap(), Some(2));
}

#[test]
fn a_folder_has_one_owner_at_a_time() {
    let folder = TempDir::new().unwrap();
    let lock = FolderLock::acquire(folder.path()).unwrap();
    assert!(FolderLock::acquire(folder.path()).is_err_and(|error| error.message.contains("is locked")));
    drop(lock);
    FolderLock::acquire(folder.path()).unwrap();
}
