//! The checks of a reachable target: discovery, and then for each subsystem a Connect, an Identify
//! and one read.

use std::collections::BTreeMap;
use std::slice;
use std::time::{Duration, Instant};

use farblock::polled::{self, Operation, Subsystem};
use farblock::{
    Address, DiscoveryEntry, EntryKind, Error, Host, Location, NamespaceInfo, Nqn, Options,
    PathState,
};
use farblock_core::frontend;
use farblock_fabric::Size;

use super::hardware::Interface;
use super::remedy::{Remedy, quoted};
use super::report::{Finding, Level, Report};
use super::system::System;

/// Enough for many packets of any MTU.
const READ_BYTES: u64 = 128 << 10;

const EXPORT_ADVICE: &str = "Export one on the target. If `farblockd status` has it there, see \
                             whether it is offline, or hidden by this host's `namespaces`.";

/// Longer than the default deadline, whose error names a cause. It bounds `--deadline never`.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// With more subsystems than this, each one that works gets a single line.
const MAX_DETAILED_SUBSYSTEMS: usize = 2;

const STANDARD_MTU: u32 = 1500;

pub struct StorageCheck<'a> {
    pub location: &'a Location,
    pub host: Host,
    pub options: Options,
    /// The interface whose MTU the switches must match.
    pub ethernet: Option<&'a Interface>,
    pub system: &'a System,
}

/// Each subsystem to try, and the other addresses that discovery lists for it.
type Candidates = BTreeMap<Nqn, Vec<Address>>;

impl StorageCheck<'_> {
    pub fn run(&self, report: &mut Report) {
        let entries = polled::discover(self.location.address(), &self.options);
        let resolved = frontend::resolve_names(slice::from_ref(self.location), &self.options);
        let named = resolved.as_ref().map_or(self.location.nqn(), |locations| locations[0].nqn());
        let (finding, candidates) = self.check_discovery(named, entries.as_deref());
        report.add(finding);
        if let (Err(error), Some(name)) = (&resolved, named) {
            return report.add(self.failure("access", error).about(name));
        }
        let entries = entries.unwrap_or_default();
        let mut any_read = false;
        for (nqn, others) in &candidates {
            let mut steps = Vec::new();
            let mut last = self.try_subsystem(nqn, others, &entries, &mut steps);
            let is_quiet = candidates.len() > MAX_DETAILED_SUBSYSTEMS;
            for step in steps {
                if is_quiet && step.level == Level::Ok {
                    report.add_to_json(step)
                } else {
                    report.add(step)
                }
            }
            any_read |= last.level == Level::Ok;
            // Among several subsystems, one that lacks the namespace is no failure.
            if last.check == "identify" && candidates.len() > 1 {
                last.level = Level::Note;
            }
            report.add(last);
        }
        if !any_read && !report.has_failed() {
            let finding = Finding::fail("identify", "no subsystem has a namespace that matches");
            report.add(finding.advice(EXPORT_ADVICE));
        }
    }

    fn check_discovery(
        &self,
        named: Option<&Nqn>,
        entries: Result<&[DiscoveryEntry], &Error>,
    ) -> (Finding, Candidates) {
        let address = self.location.address();
        let mut candidates = Candidates::from_iter(named.map(|nqn| (nqn.clone(), Vec::new())));
        let entries = match entries {
            Ok(entries) => entries,
            // A subsystem that is named needs no discovery.
            Err(error) => {
                let level = if named.is_some() { Level::Note } else { Level::Fail };
                let finding = match error {
                    Error::UnknownSubsystem { .. } => {
                        let advice =
                            named.is_none().then(|| format!("Name a subsystem: {address}/NQN"));
                        Finding::new(level, "discovery", "there is no discovery service here")
                            .remedy(Remedy { advice, fix: None })
                    }
                    _ => Finding { level, ..self.failure("discovery", error) },
                };
                return (finding, candidates);
            }
        };
        let storage = || entries.iter().filter(|entry| entry.kind == EntryKind::Storage);
        let mut offered = Candidates::new();
        for entry in storage().filter(|entry| entry.address.transport() == address.transport()) {
            let others = offered.entry(entry.nqn.clone()).or_default();
            others.extend(Some(entry.address.clone()).filter(|it| it != address));
        }
        let listed = format!("offers this host {}", counted(offered.len(), "subsystem"));
        let mut finding = Finding::new(Level::Ok, "discovery", listed);
        if named.is_none() {
            candidates = offered;
        }
        if candidates.is_empty() {
            let referral = entries.iter().find(|entry| entry.kind == EntryKind::Referral);
            finding = match storage().next().or(referral) {
                Some(entry) => Finding::fail("discovery", "it lists only other addresses")
                    .advice(try_instead(&entry.address)),
                None => Finding::fail("access", "the target offers this host nothing")
                    .advice(self.allow_host()),
            };
        }
        (finding, candidates)
    }

    /// Returns the last finding, and adds the earlier ones to `steps`.
    fn try_subsystem(
        &self,
        nqn: &Nqn,
        others: &[Address],
        entries: &[DiscoveryEntry],
        steps: &mut Vec<Finding>,
    ) -> Finding {
        let given = self.location.address();
        let connect = |addresses| frontend::connect_after(addresses, nqn, &self.options, &[]);
        let connected = match connect(slice::from_ref(given)) {
            // The address may serve discovery alone.
            Err(Error::UnknownSubsystem { .. } | Error::HostNotAllowed { .. })
                if !others.is_empty() =>
            {
                connect(others)
            }
            connected => connected,
        };
        let elsewhere = entries.iter().find(|it| it.nqn == *nqn && it.address != *given);
        let nsid = self.location.nsid();
        let subsystem = match (connected, elsewhere) {
            (Ok(subsystem), _) => subsystem,
            (Err(Error::UnknownSubsystem { .. }), Some(entry)) => {
                let there = Location::new(entry.address.clone(), Some(nqn.clone()), nsid);
                let finding = Finding::fail("access", "it is served at another address");
                return finding.about(nqn).advice(try_instead(there));
            }
            (Err(error), _) => return self.failure("access", &error).about(nqn),
        };
        let paths = subsystem.paths();
        let path = paths.iter().find(|path| path.controller_id.is_some());
        let at = path.filter(|it| it.address != *given).map(|it| format!(" at {}", it.address));
        let message = format!("lets this host in{}", at.unwrap_or_default());
        steps.push(Finding::new(Level::Ok, "access", message).about(nqn));

        if frontend::has_gateways(&subsystem) {
            let finding = super::paths::of_gateways(&paths).about(nqn);
            if finding.level == Level::Fail {
                return finding;
            }
            steps.push(finding);
        } else if path.is_some_and(|path| path.state == PathState::Inaccessible) {
            let message = "the target serves no I/O at this address (ANA inaccessible)";
            let advice = "Use another, or on the target: farblockd ana optimized --group N";
            return Finding::fail("read", message).about(nqn).advice(advice);
        }
        let namespaces = subsystem.namespaces();
        let Some(namespace) = namespaces.iter().find(|it| nsid.is_none_or(|id| id == it.id)) else {
            return missing(nsid, &namespaces).about(nqn);
        };
        let info = subsystem.info();
        let count = counted(namespaces.len(), "namespace");
        let message = format!("{} {}, with {count}", info.model, info.firmware);
        steps.push(Finding::new(Level::Ok, "identify", message).about(nqn));

        let finding = match read(&subsystem, namespace) {
            Ok(bytes) => {
                let (bytes, size) = (Size(bytes), Size(namespace.size_bytes));
                let read_only = if namespace.read_only { ", which are read-only" } else { "" };
                let message = format!("read {bytes} of its {size}{read_only}");
                Finding::new(Level::Ok, "read", message)
            }
            Err(Error::ReservationConflict) => {
                let address = path.map_or(given, |path| &path.address).clone();
                let there = Location::new(address, Some(nqn.clone()), Some(namespace.id));
                let advice = format!(
                    "Have the holder release it, or preempt a dead one. `farblock reservation show \
                     {}` names it.",
                    quoted(there)
                );
                Finding::fail("read", "another host has reserved it").advice(advice)
            }
            Err(error) => self.failure("read", &error),
        };
        finding.about(format!("{nqn}/{}", namespace.id))
    }

    fn failure(&self, check: &'static str, error: &Error) -> Finding {
        let failed = |message: &str| Finding::fail(check, message);
        let reason = match error {
            Error::HostNotAllowed { .. } => {
                return failed("it does not let this host in").advice(self.allow_host());
            }
            Error::UnknownSubsystem { nqn, advice, .. } if frontend::may_be_short(nqn) => {
                return failed("the target has no such subsystem").advice(advice.clone());
            }
            Error::UnknownSubsystem { address, .. } => {
                let advice = format!("`farblock discover {}` lists those it has.", quoted(address));
                return failed("the target has no such subsystem").advice(advice);
            }
            Error::Unreachable { reason, .. }
            | Error::Deadline { reason, .. }
            | Error::Authentication { reason, .. } => reason,
            _ => &error.to_string(),
        };

        let is_silent = reason.contains("not answer");
        match self.ethernet {
            _ if reason.contains("memlock") => {
                failed("the memlock limit leaves no room for buffers")
                    .remedy(self.system.raise_memlock())
            }
            // Connecting takes only small packets, and all later steps take large ones.
            Some(interface) if interface.mtu > STANDARD_MTU && is_silent => {
                let Interface { name, mtu, .. } = interface;
                let advice = format!(
                    "The switches and the target must all take its MTU of {mtu}. To do without:"
                );
                let message = format!(
                    "the target connects, then is silent. Jumbo frames from {name} may be lost"
                );
                failed(&message).remedy(self.system.set_mtu(name, STANDARD_MTU).with_advice(advice))
            }
            _ => failed(reason),
        }
    }

    fn allow_host(&self) -> String {
        format!(
            "On the target, run `farblockd host add SUBSYSTEM {0}`, or start it with --allow-host {0}.",
            quoted(self.host.nqn())
        )
    }
}

fn try_instead(location: impl std::fmt::Display) -> String {
    format!("Use {} instead.", quoted(location))
}

fn missing(nsid: Option<u32>, namespaces: &[NamespaceInfo]) -> Finding {
    let mut ids = Vec::from_iter(namespaces.iter().take(8).map(|it| it.id.to_string()));
    ids.extend((namespaces.len() > ids.len()).then(|| "and more".into()));
    match nsid {
        Some(id) if !ids.is_empty() => {
            Finding::fail("identify", format!("it has no namespace {id}"))
                .advice(format!("Name one that it has: {}.", ids.join(", ")))
        }
        _ => Finding::fail("identify", "it has no namespace").advice(EXPORT_ADVICE),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Reads the start of a namespace with one command, and returns how many bytes it read.
fn read(subsystem: &Subsystem, namespace: &NamespaceInfo) -> Result<u64, Error> {
    let most = READ_BYTES.min(namespace.max_transfer_bytes.into()).min(namespace.size_bytes);
    let block = u64::from(namespace.block_size);
    let bytes = (most / block).max(1) * block;
    let mut queue = subsystem.queue()?;
    let no_room = || Error::System("the memlock limit leaves no room for one block".into());
    let buffer = queue.buffer(bytes as usize).ok_or_else(no_room)?;
    queue.submit(namespace.id, Operation::Read { offset: 0, buffer }, 0);
    let deadline = Instant::now() + READ_TIMEOUT;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        queue.wait(Some(left));
        if let Some(done) = queue.completion() {
            return done.result.map(|_| bytes);
        }
    }
    let seconds = READ_TIMEOUT.as_secs();
    Err(Error::System(format!("the target does not answer a read in {seconds} s. See its log")))
}
