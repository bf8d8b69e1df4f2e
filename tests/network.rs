//! A proxy in front of each member's peer port, which can cut one member off.
//!
//! A cut holds bytes back and delivers them once it heals, as TCP would.

use std::fs;
use std::net::SocketAddr;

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

#[derive(Clone, Copy)]
struct Cut {
    process: u32,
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
        let (address, cut) = (listener.local_addr().unwrap(), self.0.subscribe());
        member.set("KINDRED_ADVERTISE", address);
        member.set("KINDRED_PEER_LISTEN", target);
        tokio::spawn(async move {
            while let Ok((caller, from)) = listener.accept().await {
                let Ok(callee) = TcpStream::connect(target).await else { continue };
                drop((caller.set_nodelay(true), callee.set_nodelay(true)));
                let (caller, callee) = (caller.into_split(), callee.into_split());
                tokio::spawn(forward(caller.0, callee.1, [from, address], cut.clone()));
                tokio::spawn(forward(callee.0, caller.1, [from, address], cut.clone()));
            }
        });
    }

    pub fn cut(&self, member: &Member, calls: Calls) {
        self.0.send_replace(Some(Cut {
            process: member.process_id(),
            address: member.addresses.peer,
            calls,
        }));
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
    let is_severed = |Cut { process, address, calls }| {
        calls != Calls::Outgoing && address == to
            || calls != Calls::Incoming && has_socket(process, [from, to])
    };
    let mut buffer = vec![0; 64 << 10];
    cut.mark_changed();
    loop {
        let read = input.read(&mut buffer).await.unwrap_or(0);
        if cut.has_changed().unwrap_or(false) {
            drop(cut.wait_for(|cut| !cut.is_some_and(is_severed)).await);
        }
        if read == 0 || output.write_all(&buffer[..read]).await.is_err() {
            return;
        }
    }
}

/// All members call from one address, so only the kernel knows whose a connection is.
fn has_socket(process: u32, ends: [SocketAddr; 2]) -> bool {
    let sockets = fs::read_to_string(format!("/proc/{process}/net/tcp")).unwrap_or_default();
    let [local, remote] = ends.map(|end| format!(":{:04X}", end.port()));
    let inode = sockets.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields[1].ends_with(&local) && fields[2].ends_with(&remote))
            .then(|| format!("socket:[{}]", fields[9]))
    });
    let mut files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    // A socket that nobody owns was closed while it was cut off.
    inode.is_some_and(|inode| {
        inode == "socket:[0]"
            || files.any(|file| fs::read_link(file.path()).is_ok_and(|to| to.as_os_str() == &*inode))
    })
}
