//! What passes from the old process to the new one in an upgrade.
//!
//! First come the descriptors, each attached to one byte, and then one byte with none. Then come
//! two lines of JSON: the [`FORMAT`], and a [`Manifest`] that says what the descriptors are.
//! Fields may be added within a format, if they have defaults.

use std::collections::HashMap;
use std::io::{self, BufReader, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};

use super::drain::OldProcesses;
use super::listeners::{Binding, Owner};
use super::service::Inherited;
use crate::admin::control::{ControlSocket, receive, send};
use crate::balance::Saved;
use crate::config::Protocol;
use crate::net::listen::Group;
use crate::upstream::discovery::SavedEndpoints;

const FORMAT: u32 = 1;

const DESCRIPTOR: u8 = 1;
const NO_MORE: u8 = 0;

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// Their sockets come first, in this order.
    groups: Vec<GroupEntry>,
    /// The control socket's path and its links. Its descriptor comes last.
    control: Option<(PathBuf, Vec<PathBuf>)>,
    pools: HashMap<String, Saved>,
    #[serde(default)]
    answers: SavedEndpoints,
    /// Where the sender, and those that it replaced, answer queries about their work.
    #[serde(default)]
    draining: Vec<PathBuf>,
    /// The nftables table, which the sender has stopped writing.
    #[serde(default)]
    table: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct GroupEntry {
    owner: Owner,
    protocol: String,
    listen: String,
    sockets: usize,
}

/// All that a successor takes over. The default is that of a process that has no predecessor.
#[derive(Default)]
pub struct Handover {
    pub inherited: Inherited,
    pub control: Option<ControlSocket>,
    pub draining: OldProcesses,
}

impl Handover {
    /// Blocks until it is written.
    pub fn send(self, mut channel: &UnixStream) -> io::Result<()> {
        let bindings = &self.inherited.bindings;
        let listening = bindings.iter().flat_map(|it| &it.group.sockets);
        let control = self.control.iter().map(AsFd::as_fd);
        for descriptor in listening.map(AsFd::as_fd).chain(control) {
            let attached = [ControlMessage::ScmRights(&[descriptor.as_raw_fd()])];
            let byte = [IoSlice::new(&[DESCRIPTOR])];
            sendmsg::<()>(
                channel.as_raw_fd(),
                &byte,
                &attached,
                MsgFlags::empty(),
                None,
            )?;
        }
        channel.write_all(&[NO_MORE])?;

        let entry = |binding: &Binding| GroupEntry {
            owner: binding.owner.clone(),
            protocol: binding.protocol.to_string(),
            listen: binding.group.listen.to_string(),
            sockets: binding.group.sockets.len(),
        };
        let manifest = Manifest {
            groups: bindings.iter().map(entry).collect(),
            control: self.control.map(|it| (it.path, it.links)),
            pools: self.inherited.pools,
            answers: self.inherited.endpoints,
            draining: self.draining.sockets,
            table: self.inherited.table,
        };
        send(channel, &FORMAT)?;
        send(channel, &manifest)
    }

    /// Blocks until all of it has come.
    pub fn receive(channel: &UnixStream) -> io::Result<Handover> {
        let descriptors = std::iter::from_fn(|| receive_descriptor(channel).transpose());
        let mut descriptors = descriptors.collect::<io::Result<Vec<_>>>()?.into_iter();
        let mut lines = BufReader::new(channel);
        let format: u32 = receive(&mut lines)?;
        if format != FORMAT {
            let mismatch = format!("it sends format {format}, and this version reads {FORMAT}");
            return Err(io::Error::other(mismatch + "; restart instead"));
        }
        let manifest: Manifest = receive(&mut lines)?;

        let binding = |entry: GroupEntry| {
            let protocol = Protocol::ALL.iter().find(|it| it.name() == entry.protocol);
            let protocol = *protocol.ok_or(io::ErrorKind::InvalidData)?;
            let listen = entry.listen.parse().map_err(io::Error::other)?;
            let sockets = descriptors.by_ref().take(entry.sockets).collect();
            Ok(Binding {
                owner: entry.owner,
                protocol,
                group: Group::adopt(listen, protocol.into(), sockets)?,
            })
        };
        let bindings = manifest.groups.into_iter().map(binding);
        Ok(Handover {
            inherited: Inherited {
                bindings: bindings.collect::<io::Result<_>>()?,
                pools: manifest.pools,
                endpoints: manifest.answers,
                table: manifest.table,
            },
            control: (manifest.control.zip(descriptors.next()))
                .map(|((path, links), socket)| ControlSocket::adopt(socket, path, links)),
            draining: OldProcesses {
                sockets: manifest.draining,
                silent_parent: None,
            },
        })
    }
}

#[expect(unsafe_code)]
fn receive_descriptor(channel: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let (mut byte, mut space) = ([NO_MORE], nix::cmsg_space!(RawFd));
    let (mut into, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::empty());
    let message = recvmsg::<()>(channel.as_raw_fd(), &mut into, Some(&mut space), flags)?;
    let Some(ControlMessageOwned::ScmRights(attached)) = message.cmsgs()?.next() else {
        return Ok(None);
    };
    let &raw = attached.first().ok_or(io::ErrorKind::InvalidData)?;
    // SAFETY: the kernel has just made this descriptor for this process, and nothing else has it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(raw) };
    // Or the next successor would hold it open for ever.
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(Some(descriptor))
}
