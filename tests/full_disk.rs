//! Members whose disks fill up.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::harness::{Member, eventually};
use crate::session::{Session, lines, reported};

/// A file system of 32 MiB, mounted where only one waiting process and its owner see it.
struct SmallDisk {
    holder: Child,
    path: PathBuf,
    _mount_point: TempDir,
}

impl SmallDisk {
    /// `None` on a system that lets no user mount one.
    fn mount() -> Option<Self> {
        let folder = TempDir::new().unwrap();
        let script = "mount -t tmpfs -o size=32m tmpfs \"$0\" && echo mounted && read -r _";
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(folder.path());
        let holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        let path = format!("/proc/{}/root{}", holder.id(), folder.path().display()).into();
        let mut disk = Self { holder, path, _mount_point: folder };
        BufReader::new(disk.holder.stdout.take()?).lines().next().map(|_| disk)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.holder.wait().unwrap();
    }
}

/// Loads `rows` at a time from `first` on until the disk refuses, and returns the next id.
async fn fill(session: &Session, mut first: u64, rows: u64) -> u64 {
    loop {
        let data = lines(first..first + rows, |id| format!("{id}\t{}", "x".repeat(10_000)));
        match session.copy("COPY filling FROM STDIN", &data).await {
            Ok(_) => first += rows,
            Err(error) => {
                assert_eq!(reported(&error).code().code(), "53100");
                return first;
            }
        }
    }
}

/// The last member has the small disk, and the client talks to the first.
async fn survive_a_full_disk(size: usize) {
    let Some(disk) = SmallDisk::mount() else { return eprintln!("skipped: could not mount a small disk") };
    let start = async |member: &mut Member, is_small: bool| {
        let mut command = member.command();
        command
            .env("KINDRED_PARTITIONS", "13")
            .envs(is_small.then(|| ("KINDRED_DATA", disk.path.join("data"))));
        member.start_with(command).await;
    };
    let mut members: Vec<Member> = Vec::new();
    for (name, number) in ["a", "b", "c"].into_iter().zip(1..=size) {
        let mut member = Member::new(name, members.first());
        start(&mut member, number == size).await;
        members.push(member);
    }
    let session = members[0].connect().await;
    session
        .run("CREATE TABLE filling (id BIGINT PRIMARY KEY, note TEXT); CREATE TABLE other (id BIGINT)")
        .await;
    let write_succeeds = async |session: &Session| {
        eventually("there is room", async || session.try_run("INSERT INTO other VALUES (1)").await.is_ok())
            .await;
    };

    // First through staged files, then through the log.
    let in_files = fill(&session, 0, 200).await;
    let rows = fill(&session, in_files, 5).await;
    assert!(in_files >= 600, "{in_files}");
    assert_eq!(session.row("SELECT count(*) FROM filling").await, rows.to_string());
    assert_eq!(session.run("DELETE FROM filling WHERE id >= 400").await.count, rows - 400);
    write_succeeds(&session).await;

    // Another program takes every last byte.
    let mut hog = File::create(disk.path.join("hog")).unwrap();
    members[size - 1].kill();
    std::io::copy(&mut std::io::repeat(1), &mut hog).unwrap_err();
    start(&mut members[size - 1], true).await;
    let session = members[0].connect().await;
    eventually("writes are refused", async || {
        let refusal = session.try_run("UPDATE other SET id = 2").await.err();
        refusal.is_some_and(|error| reported(&error).code().code() == "53100")
    })
    .await;
    assert_eq!(session.run("DELETE FROM filling WHERE id < 10").await.count, 10);
    assert_eq!(session.row("SELECT count(*) FROM filling").await, "390");
    session.run("DROP TABLE filling").await;
    let rows_folder = disk.path.join("data/rows");
    let file_bytes = || {
        rows_folder
            .read_dir()
            .unwrap()
            .flatten()
            .flat_map(|file| file.metadata())
            .map(|file| file.len())
            .sum::<u64>()
    };
    eventually("the dropped rows leave the disk", async || file_bytes() < 100_000).await;

    hog.set_len(0).unwrap();
    write_succeeds(&session).await;
    assert_eq!(members[size - 1].connect().await.row("SELECT count(*) FROM other").await, "2");
}

#[tokio::test]
async fn a_full_disk_refuses_new_rows_and_still_restarts_deletes_and_drops() {
    survive_a_full_disk(1).await;
}

#[tokio::test]
async fn so_does_the_full_disk_of_another_member() {
    survive_a_full_disk(3).await;
}
