//! A proxy in front of each member's peer port, which can cut one member off.
//!
//! A cut holds bytes back and delivers them once it heals, as TCP would. Use it on a runtime with
//! several threads, or the clients' own work would hold the members' traffic up too.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::harness::Member;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Calls {
    Incoming,
    Outgoing,
    All,
}

struct Cut {
    process: u32,
    /// The ports at both ends of its calls.
    ports: HashSet<[u16; 2]>,
    address: SocketAddr,
    calls: Calls,
}

#[derive(Default)]
pub struct Network(watch::Sender<Option<Cut>>);

impl Network {
    /// Gives a member that has not started a proxy, as the address that it advertises.
    pub async fn add(&self, member: &mut Member) {
        let listener = TcpListener::bind(member.addresses.peer).await.unwrap();
        let target = TcpListener::bind(member.addresses.peer).await.unwrap().local_addr().unwrap();
        let (address, cut) = (listener.local_addr().unwrap(), self.0.clone());
        member.set("KINDRED_ADVERTISE", address);
        member.set("KINDRED_PEER_LISTEN", target);
        tokio::spawn(async move {
            while let Ok((caller, from)) = listener.accept().await {
                let process =
                    cut.borrow().as_ref().filter(|cut| cut.calls != Calls::Incoming).map(|cut| cut.process);
                if let Some(process) = process {
                    let ports = tokio::task::spawn_blocking(move || ports_of(process)).await.unwrap();
                    cut.send_modify(|cut| cut.iter_mut().for_each(|cut| cut.ports.extend(&ports)));
                }
                let Ok(callee) = TcpStream::connect(target).await else { continue };
                drop((caller.set_nodelay(true), callee.set_nodelay(true)));
                let (caller, callee) = (caller.into_split(), callee.into_split());
                tokio::spawn(forward(caller.0, callee.1, [from, address], cut.subscribe()));
                tokio::spawn(forward(callee.0, caller.1, [from, address], cut.subscribe()));
            }
        });
    }

    pub fn cut(&self, member: &Member, calls: Calls) {
        let (process, address) = (member.process_id(), member.addresses.peer);
        self.0.send_replace(Some(Cut { process, ports: ports_of(process), address, calls }));
    }

    pub fn heal(&self) {
        self.0.send_replace(None);
    }
}

async fn forward(
    mut input: OwnedReadHalf,
    mut output: OwnedWriteHalf,
    [from, to]: [SocketAddr; 2],
    mut cut: watch::Receiver<Option<Cut>>,
) {
    let is_severed = |cut: &Cut| {
        cut.calls != Calls::Outgoing && cut.address == to
            || cut.calls != Calls::Incoming && cut.ports.contains(&[from.port(), to.port()])
    };
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = input.read(&mut buffer).await.unwrap_or(0);
        drop(cut.wait_for(|cut| !cut.as_ref().is_some_and(is_severed)).await);
        if read == 0 || output.write_all(&buffer[..read]).await.is_err() {
            return;
        }
    }
}

/// All members call from one address, so only the kernel knows whose a connection is.
fn ports_of(process: u32) -> HashSet<[u16; 2]> {
    let files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let files: HashSet<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
    let own_ports = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let port = |field: usize| u16::from_str_radix(fields[field].split_once(':')?.1, 16).ok();
        let ports = [port(1)?, port(2)?];
        files.contains(Path::new(&format!("socket:[{}]", fields[9]))).then_some(ports)
    };
    fs::read_to_string(format!("/proc/{process}/net/tcp"))
        .unwrap_or_default()
        .lines()
        .filter_map(own_ports)
        .collect()
}
