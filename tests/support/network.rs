//! Machines on a bridge, each a network namespace with no way out. Making them needs root.
//!
//! A namespace belongs to a thread, and to the sockets and programs that it makes. So this suits
//! the default `#[tokio::test]`, which has one thread. A namespace ends with its last user.

use std::fs::File;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Uid;

use super::run;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// Machine `number`'s IPv4 and IPv6 addresses.
pub fn addresses(number: u8) -> [IpAddr; 2] {
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into());
    [[192, 0, 2, number].into(), v6.into()]
}

/// Puts the thread back where it was, when it is dropped.
pub struct Entered(File);

impl Entered {
    fn new_namespace() -> Entered {
        let outside = Entered(File::open(OWN_NAMESPACE).unwrap());
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        outside
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

pub struct Machine {
    namespace: File,
    pub addresses: [IpAddr; 2],
}

impl Machine {
    /// One with no link but loopback.
    pub async fn new(number: u8) -> Machine {
        let machine = {
            let _inside = Entered::new_namespace();
            Machine {
                namespace: File::open(OWN_NAMESPACE).unwrap(),
                addresses: addresses(number),
            }
        };
        machine
            .shell("ip link set lo up; sysctl -w net.ipv6.conf.default.accept_dad=0")
            .await;
        machine
    }

    /// What the thread does next happens on this machine.
    pub fn enter(&self) -> Entered {
        let outside = Entered(File::open(OWN_NAMESPACE).unwrap());
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
        outside
    }

    /// Gives the output of a script that must succeed.
    pub async fn shell(&self, script: &str) -> String {
        let _inside = self.enter();
        run(Command::new("sh").args(["-ec", script]))
            .await
            .success()
    }

    /// Joins this machine's `link` to the other's `eth0`.
    pub async fn connect(&self, link: &str, other: &Machine) {
        let (pid, descriptor) = (std::process::id(), other.namespace.as_raw_fd());
        let peer = format!("eth0 netns /proc/{pid}/fd/{descriptor}");
        self.shell(&format!("ip link add {link} up type veth peer {peer}"))
            .await;
        other.shell("ip link set eth0 up").await;
    }

    pub async fn add_addresses(&self, link: &str, [v4, v6]: [IpAddr; 2]) {
        self.shell(&format!(
            "ip address add {v4}/24 dev {link}; ip address add {v6}/64 dev {link} nodad"
        ))
        .await;
    }

    /// Holds a service's addresses as a backend of `direct` does: without announcing them.
    pub async fn hold_silently(&self, [v4, v6]: [IpAddr; 2]) {
        self.shell(&format!(
            "sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2
            ip address add {v4}/32 dev lo; ip address add {v6}/128 dev lo nodad"
        ))
        .await;
    }
}

/// Machine 1, which has the bridge. The thread is on it for as long as this lasts.
pub struct Network {
    pub hub: Machine,
    _inside: Entered,
}

impl Network {
    /// `None`, and a word, unless this is root.
    pub async fn new() -> Option<Network> {
        if !Uid::effective().is_root() {
            // Past the test runner, which hides what a passing test prints.
            let word = b"skipped: making network namespaces needs root\n";
            return std::io::Write::write_all(&mut std::io::stderr(), word)
                .ok()
                .and(None);
        }
        let hub = Machine::new(1).await;
        // With an address of its own, it keeps it as ports are added.
        hub.shell("ip link add bridge0 up address 02:00:00:00:00:01 type bridge mcast_snooping 0")
            .await;
        hub.add_addresses("bridge0", hub.addresses).await;
        Some(Network {
            _inside: hub.enter(),
            hub,
        })
    }

    pub async fn add(&self, number: u8) -> Machine {
        let (machine, link) = (Machine::new(number).await, format!("link{number}"));
        self.hub.connect(&link, &machine).await;
        self.hub
            .shell(&format!("ip link set {link} master bridge0"))
            .await;
        machine.add_addresses("eth0", machine.addresses).await;
        machine
    }
}
