//! The connection manager: the table of IDs, and what concerns more than one of them.

mod id;
mod socket;

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::io::Errno;

pub use self::id::{Event, EventChannel, Id};
pub use self::socket::Parameters;
use self::socket::Received;
use crate::device::Device;
use crate::events::Subject;
use crate::report::{breach, journal};
use crate::sys;

static IDS: Mutex<BTreeMap<Subject, Id>> = Mutex::new(BTreeMap::new());

/// A peer has said something.
static HEARD: Condvar = Condvar::new();

/// How long a card waits for a peer that is silent.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// Blocks while `is_waiting` says that the ID waits for its peer.
pub fn wait_until_settled(id: Subject, is_waiting: impl Fn(&Id) -> bool) {
    let (ids, waits) =
        (IDS.lock().unwrap(), |ids: &BTreeMap<_, _>| ids.get(&id).is_some_and(&is_waiting));
    if waits(&ids) {
        journal(format_args!("waits for its peer"));
    }
    drop(HEARD.wait_timeout_while(ids, PEER_TIMEOUT, |ids| waits(ids)));
}

pub fn owner_of(qp: *mut sys::ibv_qp) -> Option<Subject> {
    let ids = IDS.lock().unwrap();
    ids.values().find(|id| id.pair.as_ref().is_some_and(|pair| pair.raw() == qp)).map(Id::subject)
}

pub fn device_removed(device: &Device) {
    IDS.lock().unwrap().values().for_each(|id| id.device_removed(device));
}

pub fn insert(id: Id) {
    IDS.lock().unwrap().insert(id.subject(), id);
}

pub fn with<T>(id: Subject, act: impl FnOnce(&mut Id) -> T) -> T {
    let mut ids = IDS.lock().unwrap();
    act(ids.get_mut(&id).unwrap_or_else(|| breach!("an ID was used after it was destroyed")))
}

pub fn destroy(subject: Subject) {
    let mut ids = IDS.lock().unwrap();
    let Some(mut id) = ids.remove(&subject) else { breach!("an ID was destroyed twice") };
    if id.pair.is_some() {
        breach!("an ID was destroyed before its queue pair");
    }
    id.close();
    // A listener takes with it the requests that the program has not seen.
    ids.retain(|_, other| other.pending_at() != Some(subject));
    drop(ids);
    for event in id.channel.withdraw(subject) {
        if event.listener.is_some() {
            destroy(event.id);
        }
    }
    id.channel.wait_for_acknowledgements(subject, "rdma_destroy_id");
}

/// Moves an ID, and its waiting events, to another channel.
pub fn migrate(subject: Subject, channel: Arc<EventChannel>) {
    let old = with(subject, |id| {
        for event in id.channel.withdraw(subject) {
            channel.push(subject, event);
        }
        mem::replace(&mut id.channel, channel)
    });
    old.wait_for_acknowledgements(subject, "rdma_migrate_id");
}

/// An ID's socket is readable, unless the ID has been destroyed meanwhile.
pub fn socket_ready(subject: Subject) {
    let mut ids = IDS.lock().unwrap();
    let Some(id) = ids.get_mut(&subject) else { return };
    let Some(socket) = id.socket() else { return };
    if id.is_listening() {
        match socket::accept(socket).and_then(|socket| id.incoming(socket)) {
            Ok(incoming) => _ = ids.insert(incoming.subject(), incoming),
            Err(Errno::AGAIN) => {}
            Err(error) => panic!("the card cannot accept a connection: {error}"),
        }
        return;
    }
    match socket::receive(socket) {
        Received::Message(message, file) => id.received(message, file),
        Received::Nothing => {}
        Received::Closed if id.pending_at().is_some() => _ = ids.remove(&subject),
        Received::Closed => id.socket_closed(),
    }
    HEARD.notify_all();
}
