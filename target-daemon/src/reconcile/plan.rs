//! Preparing for a new configuration: everything that can be refused, and nothing that a host
//! could notice.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::{Adoption, Error, ErrorCode};
use farblock_target_core::Target;
use farblock_target_core::export::{Access, Hosts, NamespaceExport, Storage, SubsystemExport};

use super::load::{ContentsChanged, Loader, Offline, leads_to};
use super::options::{ChangeOptions, Recheck};
use super::resize::{Resize, plan_size};
use super::served::Served;
use super::{hosts, immutable, keys};
use crate::config::{Namespace, Subsystem};
use crate::state::LoadRequest;
use crate::volumes::Volumes;

/// What is to be served, with the drives that it needs already open.
#[derive(Default)]
pub struct Plan {
    pub exports: Vec<SubsystemExport>,
    pub hosts: Arc<Hosts>,
    pub offline: Offline,
    /// The namespaces that leave standby, with their storage.
    pub taken_over: Vec<(Nqn, u32, Option<Storage>)>,
    /// The namespaces that go on standby.
    pub handed_over: Vec<(Nqn, u32)>,
    pub resizes: Vec<Resize>,
}

/// What becomes of a namespace of the new configuration.
enum Next {
    /// It is served on, like this.
    Keep(NamespaceExport),
    /// It is served on, like this, and leaves standby.
    TakeOver(NamespaceExport),
    /// Its drive must be loaded.
    Load,
    /// It is offline, and stays so if its drive still cannot be loaded.
    Retry,
    StayOffline,
}

struct Planner<'a, 'b> {
    served: &'a Served,
    target: Option<&'a Target>,

    options: &'a ChangeOptions,
    loader: &'a mut Loader<'b>,
    plan: Plan,
}

/// Plans the change from `served` to the configuration of `loader`, which also collects the
/// warnings. At a start nothing is `running` yet.
pub fn plan(
    served: &Served,
    running: Option<(&Target, &Volumes)>,
    options: &ChangeOptions,
    loader: &mut Loader<'_>,
) -> Result<Plan> {
    let config = loader.config;
    immutable::check_top(&served.config, config)?;
    if matches!(options.recheck, Recheck::Forget(..)) {
        served.require_root("forget anything")?;
    }
    let (target, volumes) = running.unzip();
    let hosts = hosts::plan(served, volumes, &options.recheck, loader)?.into();
    let plan = Plan { hosts, ..Plan::default() };
    let mut planner = Planner { served, target, options, loader, plan };
    // What stays comes first, so that nothing new can take its identifiers or its drive.
    let (mut kept, mut loads) = (Vec::new(), Vec::new());
    for (position, subsystem) in config.subsystems.iter().enumerate() {
        let mut export = planner.subsystem(position, subsystem)?;
        for wanted in &subsystem.namespaces {
            let (nqn, id) = (&export.nqn, wanted.id);
            let context = || wanted.at_origin(&format!("cannot change namespace {id} of {nqn}"));
            match planner.namespace(nqn, wanted).with_context(context)? {
                Next::Keep(namespace) => {
                    planner.loader.state.keep(&namespace);
                    export.namespaces.push(namespace);
                    kept.push(wanted);
                }
                Next::StayOffline => planner.stay_offline(nqn, id),
                next => loads.push((position, wanted, next)),
            }
        }
        planner.plan.exports.push(export);
    }
    if let Some(target) = target.filter(|_| !loads.is_empty()) {
        planner.loader.reserve_drives(target, &served.exports);
        kept.into_iter().for_each(|wanted| planner.loader.count_descriptors(wanted));
    }
    for (position, wanted, next) in loads {
        let nqn = planner.plan.exports[position].nqn.clone();
        let loaded = planner.load(&nqn, wanted, next)?;
        planner.plan.exports[position].namespaces.extend(loaded);
    }

    let Planner { plan, loader, .. } = planner;
    for (subsystem, export) in config.subsystems.iter().zip(&plan.exports) {
        loader.state.bind_grants(subsystem, export);
    }
    if let Some(target) = target {
        let mut checked = plan.exports.clone();
        for SubsystemExport { nqn, namespaces, .. } in &mut checked {
            namespaces.retain(|export| !served.returns_changed(nqn, export));
        }
        target.check(&checked)?;
    }
    Ok(plan)
}

impl Planner<'_, '_> {
    /// A subsystem with its hosts and their keys, but with no namespaces yet.
    fn subsystem(&mut self, position: usize, wanted: &Subsystem) -> Result<SubsystemExport> {
        let (served, recheck) = (self.served, &self.options.recheck);
        let old_export = match &wanted.nqn {
            Some(nqn) => served.export(nqn),
            None => served.exports.get(position),
        };
        match old_export {
            Some(old_export) => immutable::check_subsystem(served, old_export, wanted)?,
            None => served.require_root("add a subsystem")?,
        }
        let mut export = self.loader.subsystem(wanted, old_export)?;
        let nqn = &export.nqn;
        if matches!(recheck, Recheck::Start { .. })
            && export.access == Access::Hosts(Vec::new())
            && wanted.grantees.is_empty()
        {
            self.loader.warnings.push(format!(
                "no host may use {nqn}. Add a [[subsystem.host]], or set allow_any_host = true"
            ));
        }

        let (defined, warnings) = (&self.loader.config.hosts, &mut self.loader.warnings);
        let before = served.config.subsystem(nqn);
        let is_new = |group: &&String| before.is_none_or(|it| it.groups().all(|it| it != *group));
        warnings.extend(wanted.groups().filter(is_new).filter_map(|it| defined.empty_group(it)));
        for (host, wanted) in &wanted.grants {
            let name = defined.name_of(host);
            let grant = keys::grant(served, (nqn, host, name), wanted, recheck, warnings)?;
            export.grants.insert(host.clone(), grant);
        }
        if before.is_none_or(|old| {
            !old.granted_ids().eq(wanted.granted_ids())
                || old.namespaces.len() > wanted.namespaces.len()
        }) {
            for (host, id) in wanted.granted_ids().filter(|it| wanted.namespace(it.1).is_none()) {
                let host = defined.name_of(host);
                warnings.push(format!(
                    "{host} may use namespace {id}, and there is none. It will get whichever is \
                     given that ID"
                ));
            }
        }
        if served.promoted.contains(nqn)
            && let Some(reason) = self.loader.config.closed_group(wanted)
        {
            let warning =
                format!("{nqn} stays active here, so hosts get no other path, and {reason}");
            warnings.push(warning);
        }
        Ok(export)
    }

    fn namespace(&mut self, nqn: &Nqn, wanted: &Namespace) -> Result<Next> {
        let (id, options) = (wanted.id, self.options);
        let is_rechecked = match options.recheck {
            Recheck::Everything => true,
            Recheck::Group(group) => group == wanted.ana_group && wanted.is_shared(),
            _ => false,
        };
        let (old, export) = match self.served.namespace(nqn, id) {
            None => return Ok(Next::Load),
            Some((old, None)) => return self.offline_namespace(nqn, old, wanted, is_rechecked),
            Some((old, Some(export))) => (old, export),
        };
        let backend = self.target.and_then(|target| target.backend(nqn, id));
        let is_moved = wanted.path() != old.path();
        // A daemon that has dropped root may be unable to see the path.
        let is_visible = || wanted.path().is_none_or(|path| path.try_exists().is_ok());
        if (is_moved || is_rechecked && is_visible())
            && backend.as_ref().is_some_and(|backend| !leads_to(wanted, backend))
        {
            let (old, new) = (old.label(), wanted.label());
            ensure!(
                !is_moved,
                "it is {old}, and {new} is missing or not the same drive. Check the path. To change \
                 the drive, remove the namespace and add it again, or use `farblockd adopt`"
            );
            self.loader.warnings.push(format!(
                "{old} no longer leads to the drive that namespace {id} of {nqn} is served from, so \
                 the next start will take that offline. Give it the path that the drive has now"
            ));
        }
        immutable::check_namespace(old, export, wanted)?;
        let mut export = export.clone();
        (export.label, export.limits) = (wanted.label(), wanted.limits);
        export.max_depth = wanted.max_depth;

        let warnings = &mut self.loader.warnings;
        let resize =
            plan_size(options, (nqn, old, wanted), &mut export, backend.as_ref(), warnings)?;
        self.plan.resizes.extend(resize);

        let was_standby = self.served.is_standby(&self.served.config, nqn, old);
        let is_standby = self.served.is_standby(self.loader.config, nqn, wanted);
        match backend {
            // Only `promote` and `demote` move such a drive, since they also decide who gets in.
            _ if wanted.is_promotable => {}
            None if !is_standby => return Ok(Next::TakeOver(export)),
            Some(_) if is_standby && (is_rechecked || !was_standby) => {
                self.plan.handed_over.push((nqn.clone(), id));
            }
            _ => {}
        }
        Ok(Next::Keep(export))
    }

    fn offline_namespace(
        &mut self,
        nqn: &Nqn,
        old: &Namespace,
        wanted: &Namespace,
        is_rechecked: bool,
    ) -> Result<Next> {
        let (id, recheck) = (wanted.id, &self.options.recheck);
        let outage = &self.served.offline[&(nqn.clone(), id)];
        ensure!(self.options.resize(nqn, id).is_none(), "it is offline: {outage}");
        let has_new_source =
            self.options.adoption(nqn, id).is_some() || wanted.source != old.source;
        let must_load = has_new_source || is_rechecked && matches!(recheck, Recheck::Group(_));
        let is_edited = *wanted != Namespace { origin: wanted.origin.clone(), ..old.clone() };
        let is_retried = match recheck {
            Recheck::Drive(..) | Recheck::Offline => true,
            Recheck::Retry(names) => names.contains(&(nqn.clone(), id)),
            _ => is_rechecked || is_edited,
        };
        let starts_on_standby = self.loader.config.starts_on_standby(nqn, wanted);
        if (must_load || is_retried) && !has_new_source && outage.last_copy().is_some() {
            ensure!(!must_load || starts_on_standby, "it is offline: {outage}");
            let warning = format!("namespace {id} of {nqn} is still offline: {outage}");
            self.loader.warnings.push(warning);
            return Ok(Next::StayOffline);
        }
        // Loading on standby opens no drive, so it would succeed and close the file that is kept.
        let is_gone = || outage.kept.is_some() && !wanted.path().is_some_and(Path::exists);
        Ok(if must_load {
            Next::Load
        } else if is_retried && !(starts_on_standby && is_gone()) {
            Next::Retry
        } else {
            Next::StayOffline
        })
    }

    fn stay_offline(&mut self, nqn: &Nqn, id: u32) {
        let name = (nqn.clone(), id);
        self.plan.offline.insert(name.clone(), self.served.offline[&name].clone());
    }

    /// Loads the drive of a namespace. Gives `None` if the namespace is to be offline.
    fn load(
        &mut self,
        nqn: &Nqn,
        wanted: &Namespace,
        next: Next,
    ) -> Result<Option<NamespaceExport>> {
        let (id, flags) = (wanted.id, self.options.flags);
        let is_late = self.loader.retry_deadline.is_some_and(|deadline| Instant::now() > deadline);
        if matches!(next, Next::Retry) && (self.served.has_dropped_root || is_late) {
            self.stay_offline(nqn, id);
            return Ok(None);
        }
        self.served.require_root("add a namespace")?;
        let is_standby = self.served.is_standby(self.loader.config, nqn, wanted);
        ensure!(
            !(flags.init && wanted.is_promotable && is_standby),
            "{nqn} is on standby, so nothing can be set up here. Add namespace {id} on the active \
             target first, and then here without --init (init=true in the API)"
        );
        let request = LoadRequest {
            adoption: self.options.adoption(nqn, id),
            may_shrink: flags.allow_shrink,
            // A takeover is of a volume that is served already, and must not be held up.
            overrides_grants: flags.force || matches!(next, Next::TakeOver(_)),
            ..LoadRequest::new(nqn, wanted)
        };
        if let Next::TakeOver(export) = next {
            let storage = self.loader.take_over(request, false)?.storage;
            self.plan.taken_over.push((nqn.clone(), id, storage));
            return Ok(Some(export));
        }
        let recheck = &self.options.recheck;
        let loaded = match recheck {
            _ if is_standby => self.loader.stand_by(request),
            _ if wanted.is_promotable => self.loader.take_over(request, flags.init),
            Recheck::Start { keep_identifiers: true, .. } => self.open_or_adopt(request),
            _ => self.loader.open(request),
        };
        let Err(error) = loaded else { return loaded.map(Some) };
        // A stale grant keeps its own namespace offline, and not the rest of a group that moves.
        let is_stale =
            matches!(error.downcast_ref(), Some(Error { code: ErrorCode::StaleGrant, .. }));
        let may_stay_offline =
            matches!(next, Next::Retry) || is_stale && matches!(recheck, Recheck::Group(_));
        let name = (nqn.clone(), id);
        let outage = match self.served.offline.get(&name) {
            Some(outage) if may_stay_offline => {
                let outage = outage.after(&error);
                let warning = format!("namespace {id} of {nqn} is still offline: {outage}");
                self.loader.warnings.push(warning);
                outage
            }
            _ if matches!(recheck, Recheck::Start { is_strict: false, .. }) => {
                let outage = self.loader.outage(nqn, wanted, &error);
                outage.log(nqn, id);
                outage
            }
            _ => return Err(error),
        };
        self.plan.offline.insert(name, outage);
        Ok(None)
    }

    /// `serve --keep-identifiers` stands for `farblockd adopt` of each drive that needs it.
    fn open_or_adopt(&mut self, request: LoadRequest<'_>) -> Result<NamespaceExport> {
        let adoption = Some(Adoption { keep_identifiers: true, reset_reservations: false });
        let adopted = LoadRequest { adoption, may_shrink: true, ..request };
        if self.loader.config.file.is_none() {
            return self.loader.open(adopted).or_else(|_| self.loader.open(request));
        }
        // With a file, the flag names no drive. Device names can swap at any boot, so a device
        // is adopted only if it is the recorded one.
        let is_file = request.wanted.path().is_some_and(Path::is_file);
        match self.loader.open(request) {
            Err(error) if is_file || error.is::<ContentsChanged>() => {
                self.loader.open(adopted).or(Err(error))
            }
            loaded => loaded,
        }
    }
}
