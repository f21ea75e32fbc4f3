//! Starting the target, which is planned as a change from nothing, and checking that it would start.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use farblock_backend::drive;
use farblock_target_core::export::Hosts;
use farblock_target_core::{Settings, Target};
use tracing::warn;

use super::load::{ContentsChanged, Loader, intent_log};
use super::options::Recheck;
use super::plan::{Plan, plan};
use super::served::Served;
use super::unresolved::Unresolved;
use super::{Reconciler, hosts, watch};
use crate::config::{Config, Listener};
use crate::state::{Folder, State};
use crate::volumes::{Volumes, inspect_pools};
use crate::{metrics, privileges};

/// Makes the checks of a start, and changes nothing. Drives that are held by the daemon on the
/// same state folder count as free.
pub fn check(config: &Config) -> Result<()> {
    check_machine(config)?;
    let mut loader = Loader::inspecting(config)?;
    inspect_pools(&config.pools, &loader.state.dir)?;
    loader.warnings.extend(Unresolved::among(config)?.warnings());
    loader.is_successor = true;
    intent_log::simulate_recovery(config, &mut loader.state)?;
    let planned = plan_start(&mut loader, true, false);
    loader.log_warnings();
    planned.map(drop)
}

/// Refuses what a start without a configuration file would, before anything is locked or created.
pub fn inspect(config: &Config, keep_identifiers: bool) -> Result<()> {
    Unresolved::among(config)?;
    match plan_start(&mut Loader::inspecting(config)?, true, keep_identifiers) {
        // The start refuses this too, and must get far enough to record a truncation.
        Err(error) if error.is::<ContentsChanged>() => Ok(()),
        planned => planned.map(drop),
    }
}

/// Refuses cores, a user or OpenSSL, if this machine lacks them.
pub fn check_machine(config: &Config) -> Result<()> {
    if let Some(Listener { address, .. }) = config.listeners.iter().find(|it| it.tls) {
        farblock_fabric::tls::available().with_context(|| format!("cannot listen on {address}"))?;
    }
    let allowed = farblock_fabric::cores::allowed()?;
    if let Some(core) = config.cores.iter().find(|core| !allowed.contains(core)) {
        bail!("cores: this process may not run on core {core}. Remove it");
    }
    privileges::find_user(config).map(drop)
}

pub(super) fn plan_start(
    loader: &mut Loader<'_>,
    is_strict: bool,
    keep_identifiers: bool,
) -> Result<Plan> {
    for damage in loader.state.damage() {
        ensure!(!is_strict, damage);
        warn!("{damage}");
    }
    if loader.config.subsystems.is_empty() && loader.config.pools.is_empty() {
        let advice = "Add a [[pool]] or a [[subsystem]], or run `farblockd pool add`";
        loader.warnings.push(format!("there is nothing to serve yet. {advice}"));
    }
    let mut unpinned = loader.config.namespaces().filter(|it| it.uuid.is_none());
    if loader.state.is_fresh()
        && loader.config.file.is_some()
        && unpinned.any(|it| it.path().is_some_and(|path| path.exists()))
    {
        loader.warnings.push(format!(
            "the state folder {} is new, so hosts will see new disks. If these drives have been \
             served before, correct state_dir",
            loader.state.dir.display()
        ));
    }
    let options = Recheck::Start { is_strict, keep_identifiers }.into();
    plan(&Served::nothing(loader.config), None, &options, loader)
}

/// A start that has locked its drives and saved their identifiers. Dropping it undoes that.
pub struct Loaded<'a> {
    loader: Loader<'a>,
    folder: &'a Arc<Folder>,
    plan: Plan,
}

impl<'a> Loaded<'a> {
    /// Loads `config`, which may wait for drives. If the state cannot be saved, only the namespaces
    /// that are on record already are loaded.
    pub fn new(
        config: &'a Config,
        folder: &'a Arc<Folder>,
        keep_identifiers: bool,
    ) -> Result<Self> {
        intent_log::recover(config, folder)?;
        let mut save_failure = None;
        loop {
            let mut loader = Loader::locking(config, folder, drive::LOCK_TIMEOUT)?;
            loader.save_failure = save_failure.take();
            // Without a file, no reload could mend a namespace later.
            let plan = plan_start(&mut loader, config.file.is_none(), keep_identifiers)?;
            if config.file.is_some() {
                loader.state.retire_all_but(config);
            }
            loader.log_warnings();
            let keyed = hosts::keyed(config, &plan.hosts);
            if let Err(error) = loader.state.save_keyed_hosts(folder, keyed) {
                warn!("{error:#}");
            }
            if let Err(error) = loader.save() {
                warn!("{error:#}");
                // The second pass refuses new identifiers, so there is no third.
                if loader.has_new_identifiers {
                    save_failure = Some(format!("{error:#}"));
                    continue;
                }
            }
            return Ok(Self { loader, folder, plan });
        }
    }

    /// Drops root if the configuration says so, starts the target, and lets hosts connect.
    pub fn start(self, metrics: metrics::Socket) -> Result<Arc<Reconciler>> {
        let Self { mut loader, folder, mut plan } = self;
        let config = loader.config;
        let settings = Settings {
            cores: config.cores.clone(),
            buffer_memory: config.buffer_memory,
            max_connections: config.max_connections,
            max_host_connections: config.max_host_connections,
            host_timeout: config.host_timeout,
            drive_timeout: config.drive_timeout,
            identity: folder.identity()?,
            id_history: folder.id_history(),
        };
        let state = config.user.as_ref().map(|_| State::read(&folder.path)).transpose()?;
        let has_dropped_root = privileges::drop_root(config)?;

        let nothing = Served { has_dropped_root, ..Served::nothing(config) };
        let mut served = nothing.after(&mut loader, &mut plan, false);
        loader.log_warnings();
        let target = Arc::new(Target::start(served.with_offline(plan.exports), settings)?);
        target.set_hosts(Hosts::clone(&served.hosts))?;
        target.refer(&served.referral_endpoints());
        served.unresolved = Unresolved::among(config)?;
        let is_found = |listener: &Listener| served.unresolved.reason(&listener.address).is_none();
        let found = Vec::from_iter(config.listeners.iter().filter(|it| is_found(it)).cloned());
        let listeners = target.bind(&found, &[])?;
        // On a command line, that is far more often a mistake than a card that is late.
        let offline = Vec::from_iter(listeners.offline());
        ensure!(
            config.file.is_some() || offline.len() < listeners.endpoints().concat().len(),
            offline.join("; ")
        );
        let mut saved = loader.finish();
        let mut bound = listeners.endpoints().iter().cloned();
        let endpoints = |listener| if is_found(listener) { bound.next() } else { None };
        served.endpoints =
            config.listeners.iter().map(endpoints).map(Option::unwrap_or_default).collect();
        let volumes = Volumes::new(target.clone(), folder.path.clone(), served.volume_settings());
        volumes.start(&config.pools)?;
        served.forget_deleted_hosts(&volumes).iter().for_each(|warning| warn!("{warning}"));
        target.set_hosts(Hosts::clone(&served.hosts))?;
        if !has_dropped_root
            && let Err(error) = saved.save_keyed_hosts(folder, served.keyed_hosts())
        {
            warn!("{error:#}");
        }
        listeners.open()?;

        let reconciler = Arc::new(Reconciler {
            target,
            volumes,
            metrics,
            folder: folder.clone(),
            cached_state: state.filter(|_| has_dropped_root),
            served: ArcSwap::from_pointee(served),
            pair_access: Default::default(),
            change_lock: Mutex::default(),
            reload_error: Mutex::default(),
        });
        watch::start(&reconciler).context("cannot start a thread")?;
        Ok(reconciler)
    }
}
