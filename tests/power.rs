//! Power cuts: a killed member's folder loses whatever was not synced, names of files included.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rand::Rng;
use tempfile::TempDir;

use crate::harness::{Member, files};

/// Holds the library that `record_syncs.c` builds, and each member's notes.
pub struct Power(TempDir);

impl Power {
    pub fn new() -> Self {
        let power = Self(TempDir::new().unwrap());
        let source = power.0.path().join("record_syncs.c");
        fs::write(&source, include_str!("record_syncs.c")).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-o"]).arg(power.library()).arg(source).arg("-ldl");
        assert!(compile.status().unwrap().success());
        power
    }

    fn library(&self) -> PathBuf {
        self.0.path().join("record_syncs.so")
    }

    fn record(&self, member: &Member) -> PathBuf {
        self.0.path().join(&member.name)
    }

    pub fn watch(&self, member: &Member, command: &mut Command) {
        fs::create_dir_all(self.record(member)).unwrap();
        command.env("LD_PRELOAD", self.library()).env("SYNC_RECORD", self.record(member));
    }

    /// Most files lose all that was not synced. Some keep a part, as a torn write leaves.
    pub fn cut(&self, member: &Member, rng: &mut impl Rng) {
        let (record, data) = (self.record(member), member.data().canonicalize().unwrap());
        let notes = fs::read_to_string(record.join("journal")).unwrap();
        let notes = &notes[..notes.rfind('\n').map_or(0, |last| last + 1)];
        let (mut lengths, mut folders) = (HashMap::<u64, (u64, u64)>::new(), HashMap::new());
        for line in notes.lines() {
            match &line.split('\t').collect::<Vec<_>>()[..] {
                ["file", inode, written, length] => {
                    _ = lengths
                        .insert(inode.parse().unwrap(), (written.parse().unwrap(), length.parse().unwrap()))
                }
                ["folder", path, entries @ ..] => drop(folders.insert(Path::new(*path), entries.to_vec())),
                _ => panic!("{line}"),
            }
        }
        files(&data).iter().for_each(|path| fs::remove_file(path).unwrap());
        for (folder, entries) in folders.iter().filter(|(folder, _)| folder.starts_with(&data)) {
            for entry in entries.chunks(2) {
                fs::hard_link(record.join(entry[1]), folder.join(entry[0])).unwrap();
            }
        }
        let mut journal = File::create(record.join("journal")).unwrap();
        journal.write_all(notes.as_bytes()).unwrap();
        for path in files(&data) {
            let (status, bytes) = (path.metadata().unwrap(), fs::read(&path).unwrap());
            let written = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u64 + 1);
            let (synced, length) = lengths.get(&status.ino()).copied().unwrap_or_default();
            let (synced, length) = (synced.min(written), length.min(status.len()));
            let kept = if rng.random_ratio(1, 3) { rng.random_range(synced..=written) } else { synced };
            let (file, length) = (File::options().write(true).open(&path).unwrap(), length.max(kept));
            file.set_len(kept).and_then(|()| file.set_len(length)).unwrap();
            writeln!(journal, "file\t{}\t{kept}\t{length}", status.ino()).unwrap();
        }
    }
}
