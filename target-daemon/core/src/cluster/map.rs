//! What the gateways of a pool share. `docs/internals/formats.md` describes each field.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::export::{FenceRequest, Fenced};

/// A gateway's number, from 1. It keeps that until it is removed.
pub type Slot = u16;
pub type GroupId = u32;

pub const MAX_GATEWAYS: Slot = 64;
pub const MAX_GROUPS: GroupId = 32;
const CONTROLLERS_PER_GATEWAY: u16 = 1023;

/// The CNTLIDs that a gateway gives out.
pub fn controller_ids(slot: Slot) -> RangeInclusive<u16> {
    (slot - 1) * CONTROLLERS_PER_GATEWAY + 1..=slot * CONTROLLERS_PER_GATEWAY
}

pub fn slot_of(controller_id: u16) -> Slot {
    controller_id.div_ceil(CONTROLLERS_PER_GATEWAY)
}

/// The map and the beats, at one instant.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Board {
    pub map: Map,
    /// By [`Gateway::id`].
    pub beats: BTreeMap<Uuid, Beat>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Map {
    /// Rises with each change.
    pub epoch: u64,
    pub gateways: BTreeMap<Slot, Gateway>,
    pub groups: BTreeMap<GroupId, Group>,
    /// The last few [`Gateway::client`]s of expelled gateways, which may have left an image locked.
    pub former_clients: Vec<String>,
    /// The change of volumes that is being made.
    pub change: Option<Change>,
    /// How many times a key of the catalog has been written, and the last few of those keys.
    pub revision: u64,
    pub recent_keys: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gateway {
    /// The identity in its state folder.
    pub id: Uuid,
    pub name: String,
    /// Names its present membership. `None` while it is down.
    pub instance: Option<Uuid>,
    /// The RADOS client through which it beats and manages images.
    pub client: String,
    pub lease_ms: u32,
    pub listeners: Vec<Listener>,
    pub state: GatewayState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub is_rdma: bool,
    pub socket: std::net::SocketAddr,
    pub tls: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayState {
    /// It has yet to listen.
    #[default]
    Starting,
    Serving,
    /// Each of its groups moves once the group's hosts have another path.
    Draining,
    /// Its groups move at once.
    DrainingNow,
    /// The same, since no listener of some transport works.
    NoListener,
    /// It gives up its groups, even if no gateway can take them.
    Stopping,
}

/// Volumes that move together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The gateways that hosts are told of.
    pub paths: Vec<Slot>,
    /// The gateway that should serve it.
    pub owner: Option<Slot>,
    /// The only client that may write to it.
    pub holder: Option<Holder>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub incarnation: Incarnation,
    pub client: String,
    /// Its gateway answers no more for it, but could not end its writes.
    pub is_abandoned: bool,
}

/// One membership of one gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub slot: Slot,
    pub instance: Uuid,
}

/// The lock on the catalog, and what its holder asks of every gateway meanwhile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub incarnation: Incarnation,
    /// Tells it from every other change.
    pub id: Uuid,
    /// The host whose controllers must end, and the only subsystem in which they must.
    pub disconnected: Option<(String, Option<String>)>,
    /// The images that no gateway may have open.
    pub closed: BTreeSet<Uuid>,
    /// The images whose users the beats must name.
    pub asked: BTreeSet<Uuid>,
}

/// A gateway's sign of life, and what it tells the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Beat {
    pub instance: Uuid,
    pub count: u64,
    /// It does nothing that the map and the catalog of this epoch forbid.
    pub applied: u64,
    /// It has been in touch for long enough to be given more groups.
    pub is_steady: bool,
    /// How many pairs of a host and a volume are connected, in each group.
    pub connections: BTreeMap<GroupId, usize>,
    /// A host that is connected to each image in [`Change::asked`].
    pub users: BTreeMap<Uuid, String>,
    /// Why it cannot open some of its images, and why it cannot take some of its groups.
    pub image_faults: BTreeMap<Uuid, String>,
    pub group_faults: BTreeMap<GroupId, String>,
    /// The groups that it has lately failed to take, and that another gateway should try.
    pub refused: BTreeSet<GroupId>,
    /// The Fence commands that it passes on, and its answers to those of others.
    pub fences: Vec<FenceRequest>,
    pub fenced: Vec<(FenceRequest, Fenced)>,
}

/// What a gateway must do about a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty<'a> {
    Nothing,
    /// The group comes here once its holder has released it.
    Prepare,
    /// Blocklist this client, if there is one, and then claim the group.
    Claim(Option<&'a str>),
    /// Serve it, through this client.
    Serve(&'a str),
    /// End the writes of this client, and then release the group.
    Release(&'a str),
}

impl Map {
    pub fn is_up(&self, incarnation: Incarnation) -> bool {
        self.gateways
            .get(&incarnation.slot)
            .is_some_and(|it| it.instance == Some(incarnation.instance))
    }

    /// The gateways that are up.
    pub fn incarnations(&self) -> impl Iterator<Item = (Incarnation, &Gateway)> + Clone {
        self.gateways
            .iter()
            .filter_map(|(&slot, it)| Some((Incarnation { slot, instance: it.instance? }, it)))
    }

    /// Whether a holder may still answer for its group. Any other must be blocklisted.
    pub fn is_live(&self, holder: &Holder) -> bool {
        !holder.is_abandoned && self.is_up(holder.incarnation)
    }

    /// The gateway that serves a group.
    pub fn server(&self, group: &Group) -> Option<Slot> {
        group.holder.as_ref().filter(|it| self.is_live(it)).map(|it| it.incarnation.slot)
    }

    /// Whether a group is on its way to its owner.
    pub fn has_move(&self) -> bool {
        self.groups.values().any(|group| group.owner.is_some() && group.owner != self.server(group))
    }

    pub fn duty(&self, group: GroupId, incarnation: Incarnation) -> Duty<'_> {
        let Some(group) = self.groups.get(&group).filter(|_| self.is_up(incarnation)) else {
            return Duty::Nothing;
        };
        let is_owner = group.owner == Some(incarnation.slot);
        match &group.holder {
            Some(holder) if self.is_live(holder) && holder.incarnation == incarnation => {
                match is_owner {
                    true => Duty::Serve(&holder.client),
                    false => Duty::Release(&holder.client),
                }
            }
            _ if !is_owner => Duty::Nothing,
            Some(holder) if self.is_live(holder) => Duty::Prepare,
            holder => Duty::Claim(holder.as_ref().map(|it| &*it.client)),
        }
    }

    /// Makes `client` the group's holder, if that is still due now that `fenced` is blocklisted.
    pub fn claim(
        &mut self,
        group: GroupId,
        incarnation: Incarnation,
        client: &str,
        fenced: Option<&str>,
    ) {
        if self.duty(group, incarnation) == Duty::Claim(fenced) {
            let holder = Holder { incarnation, client: client.to_owned(), is_abandoned: false };
            self.groups.entry(group).or_default().holder = Some(holder);
        }
    }

    /// Records that `client` has closed the group's images.
    pub fn release(&mut self, group: GroupId, client: &str) {
        if let Some(group) = self.groups.get_mut(&group) {
            group.holder.take_if(|it| it.client == client);
        }
    }

    /// Has `client` blocklisted by the group's next holder. Its gateway must have stopped answering.
    pub fn abandon(&mut self, group: GroupId, client: &str) {
        let holder = self.groups.get_mut(&group).and_then(|it| it.holder.as_mut());
        holder.filter(|it| it.client == client).into_iter().for_each(|it| it.is_abandoned = true);
    }

    /// Ends a membership whose lease has ended.
    pub fn expel(&mut self, incarnation: Incarnation) {
        let is_meant = |it: &&mut Gateway| it.instance == Some(incarnation.instance);
        let Some(gateway) = self.gateways.get_mut(&incarnation.slot).filter(is_meant) else {
            return;
        };
        gateway.instance = None;
        self.former_clients.insert(0, gateway.client.clone());
        self.former_clients.truncate(MAX_GATEWAYS.into());
        self.change.take_if(|it| it.incarnation == incarnation);
    }
}

impl Board {
    /// The beat of a gateway's present membership.
    pub fn beat(&self, slot: Slot) -> Option<&Beat> {
        let gateway = self.map.gateways.get(&slot)?;
        self.beats.get(&gateway.id).filter(|beat| Some(beat.instance) == gateway.instance)
    }

    /// A gateway that may still do what the map of `epoch` forbids: one that has yet to follow it,
    /// or one whose client has yet to be blocklisted.
    pub fn unconfirmed_by(&self, epoch: u64) -> Option<Slot> {
        let is_behind = |slot: &Slot| self.beat(*slot).is_none_or(|it| it.applied < epoch);
        let holders = self.map.groups.values().flat_map(|it| &it.holder);
        let unfenced = holders.filter(|it| !self.map.is_live(it)).map(|it| it.incarnation.slot);
        self.map
            .incarnations()
            .map(|(incarnation, _)| incarnation.slot)
            .filter(is_behind)
            .chain(unfenced)
            .next()
    }
}

#[test]
fn the_gateways_controller_ids_are_valid_and_lead_back_to_them() {
    for slot in 1..=MAX_GATEWAYS {
        let is_own = |id| {
            slot_of(id) == slot && crate::export::SubsystemExport::CONTROLLER_IDS.contains(&id)
        };
        assert!(controller_ids(slot).all(is_own));
    }
}
