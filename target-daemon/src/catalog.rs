//! What is served, in the form that every worker shares.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, RwLock};
use std::time::UNIX_EPOCH;

use farblock_fabric::Endpoint;
use farblock_nvme::{ALL_NAMESPACES, Nqn, Status};

use crate::ana::{AnaState, Port};
use crate::export::{Access, Medium, NamespaceExport, SubsystemExport, WriteCache};
use crate::gate::{Gate, Rules};
use crate::mailbox::Mailboxes;
use crate::roster::Roster;

pub(crate) struct Catalog {
    /// The discovery service is among them, with no namespaces.
    pub subsystems: BTreeMap<Nqn, Arc<Subsystem>>,
    /// Every namespace, at its [`Namespace::index`].
    pub namespaces: Vec<Arc<Namespace>>,
    pub ports: RwLock<Vec<Arc<Port>>>,
    /// Rises whenever an ANA log may have changed.
    pub ana_changes: AtomicU64,
    pub identity: [u8; 16],
    /// Where the discovery log's generation starts: higher than under any earlier process.
    pub first_generation: u64,
    pub mailboxes: Arc<Mailboxes>,
}

impl Catalog {
    pub(crate) fn new(exports: Vec<SubsystemExport>, identity: [u8; 16], workers: usize) -> Self {
        let mailboxes = Arc::new(Mailboxes::new(workers));
        let serial = identity[..10].iter().map(|byte| format!("{byte:02x}")).collect();
        let discovery = SubsystemExport::new(Nqn::discovery(), serial, Access::AnyHost, Vec::new());
        let (mut subsystems, mut all) = (BTreeMap::new(), Vec::new());
        for SubsystemExport { nqn, serial, model, access, mut namespaces, controller_ids } in
            exports.into_iter().chain([discovery])
        {
            namespaces.sort_by_key(|namespace| namespace.id);
            let first = all.len();
            for mut export in namespaces {
                all.push(Arc::new(Namespace {
                    gate: Gate {
                        rules: Rules::new(export.storage.take(), true).into(),
                        ..Gate::default()
                    },
                    export,
                    index: all.len(),
                    tallies: (0..workers).map(|_| Tally::default()).collect(),
                    lost_writes: AtomicBool::new(false),
                }));
            }
            let (namespaces, roster) =
                (all[first..].to_vec(), Roster::new(mailboxes.clone(), controller_ids));
            subsystems.insert(
                nqn.clone(),
                Arc::new(Subsystem { nqn, serial, model, access, namespaces, roster }),
            );
        }
        let first_generation = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self {
            subsystems,
            namespaces: all,
            ports: RwLock::default(),
            ana_changes: AtomicU64::new(0),
            identity,
            first_generation,
            mailboxes,
        }
    }

    /// The listener through which a connection has reached `local`.
    pub(crate) fn port(&self, local: Endpoint) -> Option<Arc<Port>> {
        let ports = self.ports.read().unwrap();
        let serving = ports.iter().filter(|port| port.serves(local));
        serving.min_by_key(|port| port.endpoint.socket.ip().is_unspecified()).cloned()
    }
}

pub(crate) struct Subsystem {
    pub nqn: Nqn,
    pub serial: String,
    pub model: Option<String>,
    pub access: Access,
    /// In the order of their IDs.
    pub namespaces: Vec<Arc<Namespace>>,
    pub roster: Roster,
}

impl Subsystem {
    /// Where in [`Subsystem::namespaces`] the one with this ID is.
    pub(crate) fn position(&self, nsid: u32) -> Result<usize, Status> {
        let found = self.namespaces.binary_search_by_key(&nsid, |namespace| namespace.export.id);
        found.map_err(|_| Status::INVALID_NAMESPACE)
    }

    pub(crate) fn namespace(&self, nsid: u32) -> Result<&Namespace, Status> {
        self.position(nsid).map(|position| &*self.namespaces[position])
    }

    /// The one with this ID, or all.
    pub(crate) fn namespaces_named(&self, nsid: u32) -> Result<&[Arc<Namespace>], Status> {
        Ok(if nsid == ALL_NAMESPACES {
            &self.namespaces
        } else {
            &self.namespaces[self.position(nsid)?..][..1]
        })
    }

    /// The state and the namespace IDs of each group, at `port`. A group is inaccessible while
    /// another target has any of its namespaces.
    pub(crate) fn ana_groups(&self, port: &Port) -> BTreeMap<u32, (AnaState, Vec<u32>)> {
        let mut groups = BTreeMap::new();
        for namespace in &self.namespaces {
            let NamespaceExport { id, ana_group, .. } = namespace.export;
            let (state, ids) =
                groups.entry(ana_group).or_insert((port.state(ana_group), Vec::new()));
            ids.push(id);
            if namespace.gate.rules().storage.is_none() {
                *state = AnaState::Inaccessible;
            }
        }
        groups
    }

    pub(crate) fn has_write_cache(&self) -> bool {
        self.namespaces.iter().any(|namespace| namespace.caches_writes())
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        self.namespaces.iter().any(|namespace| namespace.has_lost_writes())
    }
}

pub(crate) struct Namespace {
    /// Its storage is in the gate.
    pub export: NamespaceExport,
    pub gate: Gate,
    pub index: usize,
    /// One for each worker.
    pub tallies: Box<[Tally]>,
    lost_writes: AtomicBool,
}

impl Namespace {
    /// The bytes of a run of blocks, if it lies inside.
    pub(crate) fn locate(&self, start: u64, blocks: u32) -> Result<Range<u64>, Status> {
        let geometry = &self.export.geometry;
        let end = start.checked_add(blocks.into()).filter(|&end| end <= geometry.blocks);
        let (end, block) = (end.ok_or(Status::LBA_OUT_OF_RANGE)?, u64::from(geometry.block_bytes));
        Ok(start * block..end * block)
    }

    pub(crate) fn caches_writes(&self) -> bool {
        self.export.write_cache == WriteCache::Back && !self.export.read_only
    }

    /// Whether its device has become too small for it.
    pub(crate) fn has_shrunk(&self) -> bool {
        self.gate.rules().storage.is_some_and(|storage| match &storage.medium {
            Medium::Device(disk) => rustix::fs::seek(disk, rustix::fs::SeekFrom::End(0))
                .is_ok_and(|end| end < self.export.geometry.bytes()),
            _ => false,
        })
    }

    /// A flush has failed. The kernel reports that once and then forgets the data, so no later
    /// flush may claim that everything is safe.
    pub(crate) fn note_lost_writes(&self) {
        self.lost_writes.store(true, Release);
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        self.lost_writes.load(Acquire)
    }
}

/// One worker's counts for one namespace, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Tally {
    pub reads: Count,
    pub writes: Count,
    pub bytes_read: Count,
    pub bytes_written: Count,
    pub media_errors: Count,
}

/// A count that one thread adds to, and any thread reads.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    /// Returns the new value.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        let sum = self.0.load(Relaxed) + amount;
        self.0.store(sum, Relaxed);
        sum
    }
}

/// What a namespace has done since the target started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Read and Compare commands.
    pub reads: u64,
    /// Write commands.
    pub writes: u64,
    /// The data of those reads.
    pub bytes_read: u64,
    /// The data of those writes.
    pub bytes_written: u64,
    /// Operations that the medium failed.
    pub media_errors: u64,
}

impl Counters {
    pub(crate) fn sum(namespaces: &[Arc<Namespace>]) -> Self {
        let total = |count: fn(&Tally) -> &Count| {
            let tallies = namespaces.iter().flat_map(|namespace| &namespace.tallies);
            tallies.map(|tally| count(tally).0.load(Relaxed)).sum()
        };
        Self {
            reads: total(|tally| &tally.reads),
            writes: total(|tally| &tally.writes),
            bytes_read: total(|tally| &tally.bytes_read),
            bytes_written: total(|tally| &tally.bytes_written),
            media_errors: total(|tally| &tally.media_errors),
        }
    }
}
