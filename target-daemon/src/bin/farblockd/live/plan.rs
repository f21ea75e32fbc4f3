//! Getting ready for a new configuration: everything that can be refused, and nothing that a host
//! could notice.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Medium, NamespaceExport, Storage, SubsystemExport};

use super::fixed::{check_namespace, check_subsystem, check_top};
use super::resize::{Resize, Sizing};
use super::role::closed_group;
use super::{Referrals, Running, Served};
use crate::config::{Config, Namespace};
use crate::control::calls::Flags;
use crate::drive::{Extent, generic};
use crate::load::{Loader, Offline, Reading};
use crate::state::{Adoption, Subject};

pub struct Wish {
    pub flags: Flags,
    pub review: Review,
}

/// What to look at again, though its configuration may be as it was.
#[derive(Clone)]
pub enum Review {
    Nothing,
    /// Whether offline namespaces can be served now, whether drives have grown, and every key file.
    Everything,
    /// Only the first of those.
    Offline,
    /// The same for these offline namespaces, unasked.
    Retry(BTreeSet<(Nqn, u32)>),
    /// The key files of a subsystem's host.
    Keys(Nqn, Nqn),
    /// What is left in the state folder of a subsystem's drives, or of one ID's, which is to go.
    Remains(Nqn, Option<u32>),
    /// Whether this target should have the drives of an ANA group.
    Group(u32),
    /// With `is_given`, the configured size is to be enforced.
    Size {
        nqn: Nqn,
        id: u32,
        is_given: bool,
    },
    Drive {
        nqn: Nqn,
        id: u32,
        adoption: Adoption,
    },
}

/// What is to be served, with the drives that it needs already open.
#[derive(Default)]
pub struct Plan {
    pub exports: Vec<SubsystemExport>,
    pub offline: Offline,
    pub taken_over: Vec<(Nqn, u32, Option<Storage>)>,
    pub handed_over: Vec<(Nqn, u32)>,
    pub resizes: Vec<Resize>,
    pub referrals: Referrals,
    pub warnings: Vec<String>,
}

/// What a namespace needs a loader for.
enum Load {
    New,
    /// With `true`, it may stay offline.
    Again(bool),
    TakeOver,
}

impl Running {
    pub(super) fn plan(
        &self,
        served: &Served,
        config: &Config,
        wish: &Wish,
        loader: &mut Loader<'_>,
    ) -> Result<Plan> {
        check_top(&served.config, config)?;
        if matches!(wish.review, Review::Remains(..)) {
            self.needs_root("forget anything")?;
        }
        let (mut plan, mut loads) = (Plan::default(), Vec::new());
        // What stays comes first, so that nothing new can take its identifiers or its drive.
        for (position, subsystem) in config.subsystems.iter().enumerate() {
            let before = match &subsystem.nqn {
                Some(nqn) => served.export(nqn),
                None => served.exports.get(position),
            };
            match before {
                Some(before) => check_subsystem(served, before, subsystem)?,
                None => self.needs_root("add a subsystem")?,
            }
            let mut export = loader.subsystem(subsystem, before)?;
            let earlier = before.zip(served.config.subsystem(&export.nqn));
            export.grants = loader.grants(subsystem, |host| {
                let is_reviewed = match &wish.review {
                    Review::Keys(nqn, own) => (nqn, own) == (&export.nqn, host),
                    review => matches!(review, Review::Everything),
                };
                let both = earlier.and_then(|(served, wanted)| {
                    served.grants.get(host).zip(wanted.grants.get(host))
                });
                match both.filter(|it| it.1.key_files == subsystem.grants[host].key_files) {
                    Some((served, _)) if !is_reviewed => Reading::Keep(served),
                    Some((served, _)) if served.suspended.is_some() => Reading::Try,
                    _ => Reading::Must,
                }
            })?;
            if earlier.is_none_or(|(_, it)| {
                !it.granted_ids().eq(subsystem.granted_ids())
                    || it.namespaces.len() > subsystem.namespaces.len()
            }) {
                loader.note_idle_ids(subsystem);
            }
            for wanted in &subsystem.namespaces {
                let planned =
                    self.plan_namespace(served, config, (&export.nqn, wanted), wish, &mut plan);
                let (kept, load) = planned.with_context(|| {
                    wanted.at_origin(&format!(
                        "cannot change namespace {} of {}",
                        wanted.id, export.nqn
                    ))
                })?;
                kept.iter().filter(|_| load.is_none()).for_each(|kept| loader.state.keep(kept));
                export.namespaces.extend(kept);
                loads.extend(load.map(|load| (position, wanted, load)));
            }
            if served.promoted.contains(&export.nqn)
                && let Some(reason) = closed_group(config, subsystem)
            {
                plan.warnings.push(format!(
                    "{} stays active here, so hosts get no other path, and {reason}",
                    export.nqn
                ));
            }
            plan.exports.push(export);
        }
        if !loads.is_empty() {
            self.reserve_drives(served, loader);
            let taken_over = loads.iter().filter(|it| matches!(it.2, Load::TakeOver));
            let taken_over = BTreeSet::from_iter(taken_over.map(|it| (it.0, it.1.id)));
            for (position, export) in plan.exports.iter().enumerate() {
                let kept = BTreeSet::from_iter(export.namespaces.iter().map(|it| it.id));
                for wanted in &config.subsystems[position].namespaces {
                    if kept.contains(&wanted.id) && !taken_over.contains(&(position, wanted.id)) {
                        loader.count_descriptors(wanted);
                    }
                }
            }
        }
        for (position, wanted, load) in loads {
            let SubsystemExport { nqn, namespaces, .. } = &mut plan.exports[position];
            let allowed = self.needs_root("add a namespace");
            let is_late = loader.turn_end.is_some_and(|end| Instant::now() > end);
            if matches!(load, Load::Again(true)) && (allowed.is_err() || is_late) {
                let name = (nqn.clone(), wanted.id);
                plan.offline.insert(name.clone(), served.offline[&name].clone());
                continue;
            }
            allowed?;
            let subject = Subject {
                nqn,
                wanted,
                adoption: wish.adoption(nqn, wanted.id),
                may_shrink: wish.flags.allow_shrink,
            };
            let is_promoted = served.promoted.contains(nqn);
            ensure!(
                is_promoted || !(wish.flags.init && wanted.is_promotable),
                "{nqn} is on standby, so nothing can be set up here. Add namespace {} on the \
                 active target first, and then here without --init",
                wanted.id
            );
            let mut open = || match is_promoted {
                true => loader.take_over(subject, wish.flags.init),
                false => loader.namespace(subject),
            };
            match load {
                Load::TakeOver => plan.taken_over.push((
                    nqn.clone(),
                    wanted.id,
                    loader.take_over(subject, false)?.storage,
                )),
                Load::New | Load::Again(false) => namespaces.push(open()?),
                Load::Again(true) => match open() {
                    Ok(export) => namespaces.push(export),
                    Err(error) => {
                        let name = (nqn.clone(), wanted.id);
                        let outage = served.offline[&name].after(&error);
                        plan.warnings.push(format!(
                            "namespace {} of {nqn} is still offline: {outage}",
                            wanted.id
                        ));
                        plan.offline.insert(name, outage);
                    }
                },
            }
        }
        let mut checked = plan.exports.clone();
        for SubsystemExport { nqn, namespaces, .. } in &mut checked {
            namespaces.retain(|it| !served.returns_changed(nqn, it));
        }
        self.target.check(&checked)?;
        let again = matches!(wish.review, Review::Everything);
        plan.referrals = served.referrals.renewed(&config.referrals, again, &mut plan.warnings);
        plan.warnings.append(&mut loader.warnings);
        Ok(plan)
    }

    /// Keeps what is loaded next off the drives that are served.
    pub(super) fn reserve_drives(&self, served: &Served, loader: &mut Loader<'_>) {
        for subsystem in &served.exports {
            for it in &subsystem.namespaces {
                self.target
                    .medium(&subsystem.nqn, it.id)
                    .inspect(|medium| loader.reserve(medium, &it.label));
            }
        }
    }

    pub(super) fn needs_root(&self, deed: &str) -> Result<()> {
        ensure!(
            self.last_state.is_none(),
            "the daemon has dropped root, so it cannot {deed}. Edit its configuration, and \
             restart it"
        );
        Ok(())
    }

    /// What a namespace is to be if it stays, and whether it needs a drive.
    fn plan_namespace(
        &self,
        served: &Served,
        config: &Config,
        (nqn, wanted): (&Nqn, &Namespace),
        wish: &Wish,
        plan: &mut Plan,
    ) -> Result<(Option<NamespaceExport>, Option<Load>)> {
        let (id, is_adopted) = (wanted.id, wish.adoption(nqn, wanted.id).is_some());
        let is_reviewed = match wish.review {
            Review::Everything => true,
            Review::Group(group) => {
                group == wanted.ana_group && wanted.shared_reservations.is_some()
            }
            _ => false,
        };
        let (before, export) = match served.namespace(nqn, id) {
            None => return Ok((None, Some(Load::New))),
            Some((before, Some(export))) => (before, export),
            Some((before, None)) => {
                let reason = &served.offline[&(nqn.clone(), id)];
                ensure!(wish.size(nqn, id).is_none(), "it is offline: {reason}");
                let is_edited =
                    *wanted != Namespace { origin: wanted.origin.clone(), ..before.clone() };
                let must_come = is_adopted
                    || wanted.source != before.source
                    || is_reviewed && matches!(wish.review, Review::Group(_));
                let is_tried = match &wish.review {
                    Review::Drive { .. } | Review::Offline => true,
                    Review::Retry(names) => names.contains(&(nqn.clone(), id)),
                    _ => is_reviewed || is_edited,
                };
                let keeps_source = !is_adopted && wanted.source == before.source;
                if (must_come || is_tried) && keeps_source && reason.last_copy().is_some() {
                    ensure!(!must_come || config.stands_by(wanted), "it is offline: {reason}");
                    let warning = format!("namespace {id} of {nqn} is still offline: {reason}");
                    plan.warnings.push(warning);
                    plan.offline.insert((nqn.clone(), id), reason.clone());
                    return Ok((None, None));
                }
                // A standby opens no drive, so it would come back and drop the file that is kept.
                let is_gone = reason.kept.is_some() && !wanted.path().is_some_and(Path::exists);
                if must_come || is_tried && !(is_gone && config.stands_by(wanted)) {
                    return Ok((None, Some(Load::Again(!must_come))));
                }
                plan.offline.insert((nqn.clone(), id), reason.clone());
                return Ok((None, None));
            }
        };
        let medium = self.target.medium(nqn, id);
        let is_moved = wanted.path() != before.path();
        // A daemon that has dropped root may be unable to look.
        let is_visible = || wanted.path().is_none_or(|path| path.try_exists().is_ok());
        if (is_moved || is_reviewed && is_visible())
            && medium.as_ref().is_some_and(|it| !leads_to(wanted, it))
        {
            let (old, new) = (before.label(), wanted.label());
            ensure!(
                !is_moved,
                "it is {old}, and {new} is not the same drive. Remove it and add it again, or use \
                 `farblockd adopt`"
            );
            plan.warnings.push(format!(
                "{old} no longer leads to the drive that namespace {id} of {nqn} is served from, so \
                 the next start will take that offline. Give it the path that the drive has now"
            ));
        }
        check_namespace(before, export, wanted)?;
        let mut export = export.clone();
        (export.label, export.limits) = (wanted.label(), wanted.limits);
        let sizing = Sizing {
            asked: wanted
                .bytes()
                .filter(|_| wanted.bytes() != before.bytes() || wish.size(nqn, id) == Some(true)),
            follows: matches!(wish.review, Review::Everything)
                && wanted.shared_reservations.is_none(),
            must_follow: wish.size(nqn, id) == Some(false),
            may_shrink: wish.flags.allow_shrink,
        };
        ensure!(
            !sizing.must_follow || wanted.shared_reservations.is_none(),
            "another target can take it over, so its size must be configured. Give the new size"
        );
        let resize = sizing.plan(&mut export, medium.as_ref(), &mut plan.warnings)?;
        plan.resizes.extend(resize);
        if wanted.is_promotable {
            return Ok((Some(export), None));
        }
        let stands_by = config.stands_by(wanted);
        if stands_by && medium.is_some() && (is_reviewed || !served.config.stands_by(before)) {
            plan.handed_over.push((nqn.clone(), id));
        }
        Ok((Some(export), (!stands_by && medium.is_none()).then_some(Load::TakeOver)))
    }
}

impl Wish {
    pub fn adoption(&self, subsystem: &Nqn, nsid: u32) -> Option<Adoption> {
        match &self.review {
            Review::Drive { nqn, id, adoption } if (nqn, *id) == (subsystem, nsid) => {
                Some(*adoption)
            }
            _ => None,
        }
    }

    /// If the namespace is to be resized, whether a size has been given.
    fn size(&self, subsystem: &Nqn, nsid: u32) -> Option<bool> {
        match &self.review {
            Review::Size { nqn, id, is_given } if (nqn, *id) == (subsystem, nsid) => {
                Some(*is_given)
            }
            _ => None,
        }
    }
}

/// Whether the path of `wanted` is a name for `medium`.
pub fn leads_to(wanted: &Namespace, medium: &Medium) -> bool {
    let Some(path) = wanted.path() else { return matches!(medium, Medium::Memory(_)) };
    let block_device = generic::block_device_of(path).ok().flatten();
    Extent::at(block_device.as_deref().unwrap_or(path))
        .is_some_and(|it| Some(it) == Extent::of_medium(medium))
}
