//! `kindred demo`: what it shows, and that it leaves nothing behind.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{eventually, exit_status, kindred, signal};
use crate::session::Session;

/// A demo that keeps its temporary files in `scratch`.
fn demo(scratch: &Path) -> Command {
    let mut command = kindred();
    command.args(["demo", "--trades", "20000"]).env("TMPDIR", scratch).current_dir(scratch);
    command
}

/// Whether `scratch` is empty, and no process has it on its command line.
fn nothing_is_left(scratch: &Path) -> bool {
    let processes = Command::new("ps").args(["-A", "-ww", "-o", "args"]).output().unwrap().stdout;
    scratch.read_dir().unwrap().next().is_none()
        && !String::from_utf8_lossy(&processes).contains(scratch.to_str().unwrap())
}

#[test]
fn it_compares_both_placements_and_exits() {
    let scratch = TempDir::new().unwrap();
    // Settings meant for a real member must not reach the demo's.
    let done = demo(scratch.path()).arg("--exit").env("KINDRED_JOIN", "not an address").output().unwrap();
    assert!(done.status.success(), "{done:?}");
    let shown = String::from_utf8(done.stdout).unwrap();
    for part in ["On 3 members", "empty_partitions", "buyer_total_spend", "Buyer "] {
        assert!(shown.contains(part), "{part} is missing from:\n{shown}");
    }
    let [by_buyer, by_id] = ["trade ", "trade_by_id "].map(|table| {
        let line = shown.lines().find(|line| line.trim_start().starts_with(table) && line.contains(" ms"));
        line.unwrap().split_whitespace().last().unwrap().replace(',', "").parse::<u64>().unwrap()
    });
    assert!(0 < by_buyer && by_buyer < by_id, "{shown}");
    assert!(nothing_is_left(scratch.path()));
}

#[tokio::test]
async fn it_serves_until_it_is_stopped_and_then_leaves_nothing() {
    for stop in [Signal::INT, Signal::KILL] {
        let scratch = TempDir::new().unwrap();
        let mut child = demo(scratch.path()).args(["--members", "2"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut shown = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let url = shown.find_map(|line| Some(line.trim().strip_prefix("psql ")?.to_owned())).unwrap();
        let answer = async {
            let session = Session::connect(&url.parse()?).await?;
            session.try_run("SELECT count(*) FROM trade JOIN buyer_total_spend USING (buyer_id)").await
        };
        let answer = answer.await;
        let was_running = !nothing_is_left(scratch.path());

        signal(&child, stop);
        assert_eq!(exit_status(&mut child).await.success(), stop == Signal::INT);
        assert_eq!(answer.unwrap().rows, [["20000"]]);
        assert!(was_running);
        eventually("the demo is gone", async || nothing_is_left(scratch.path())).await;
    }
}
