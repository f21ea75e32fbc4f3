//! Keeping a mount's subsystems and paths in line with what the cluster lists.
//!
//! One thread owns the decisions. Charts come from the watch, and whatever may block runs on a
//! thread of its own and reports back, so one slow subsystem holds up no other.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use super::files::{Files, Volume};
use super::names::Names;
use super::{Reach, works};
use farblock_core::frontend::{
    self, DISCOVERY_TIMEOUT, DiscoveryGraph, DiscoveryWatcher, ProbeResults, SubsystemPlan,
};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Error, Location, Nqn, Options, PathState};

/// Each takes threads and connections, and a discovery log may list any number.
const MOST_SUBSYSTEMS: usize = 1024;

/// How many are being connected to at once.
const AT_ONCE: usize = 64;

/// How often to look again at what waits for a time, or for a file to be closed.
const TICK: Duration = Duration::from_millis(500);

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) enum News {
    Chart(DiscoveryGraph),
    /// A subsystem's fronts have been tried, and it too unless it was attached.
    Tried(Nqn, ProbeResults, Option<Result<Volume, Error>>),
    Stop,
}

/// How things stand with one subsystem.
#[derive(Default)]
struct Standing {
    volume: Option<Arc<Volume>>,
    /// The place that its next volume takes.
    place: Option<u32>,
    verdicts: ProbeResults,
    is_being_tried: bool,
    /// Why it is not attached.
    failure: Option<Error>,
    pause: Duration,
    retry_at: Option<Instant>,
    /// It was withdrawn while in use and is listed again, but has yet to show the same data.
    is_back: bool,
}

pub(super) struct Follower {
    locations: Vec<Location>,
    options: Options,
    files: Arc<Files>,
    pub post: Sender<News>,
    news: Receiver<News>,
    _watch: Option<DiscoveryWatcher>,
    chart: DiscoveryGraph,
    unanswered: HashSet<Address>,
    wanted: Vec<SubsystemPlan>,
    is_overfull: bool,
    standings: HashMap<Nqn, Standing>,
    /// Volumes that are still in use, though other data has taken their name.
    replaced: Vec<Arc<Volume>>,
    names: Names,
    places: u32,
    reach: Reach,
    /// Subsystems no longer come or go, since they are claimed.
    is_fixed: bool,
}

impl Follower {
    /// Tries everything that `locations` match, once.
    pub fn start(
        locations: &[Location],
        options: &Options,
        reach: Reach,
        files: Arc<Files>,
    ) -> Result<Self, Error> {
        let asked = locations.iter().filter(|location| !is_exact(location, options));
        let roots = Vec::from_iter(asked.map(|location| location.address().clone()));
        let (post, news) = mpsc::channel();
        let charts = post.clone();
        let watch = (!roots.is_empty()).then(|| {
            DiscoveryWatcher::start(&roots, options, move |it| _ = charts.send(News::Chart(it)))
        });
        let mut follower = Self {
            locations: locations.into(),
            options: options.clone(),
            files,
            post,
            news,
            _watch: watch.transpose()?,
            chart: DiscoveryGraph::new(&roots, false),
            unanswered: HashSet::new(),
            wanted: Vec::new(),
            is_overfull: false,
            standings: HashMap::new(),
            replaced: Vec::new(),
            names: Names::default(),
            places: 0,
            reach,
            is_fixed: false,
        };
        let limit = Instant::now() + DISCOVERY_TIMEOUT;
        while !follower.chart.is_settled() && Instant::now() < limit {
            if let Ok(News::Chart(chart)) = follower.news.recv_timeout(TICK) {
                follower.chart = chart;
            }
        }
        follower.check_roots()?;
        follower.replan();
        let first = HashSet::<_>::from_iter(follower.wanted.iter().map(|it| it.nqn.clone()));
        loop {
            // Nothing is tried twice before everything has been tried once.
            follower.attach(false);
            let is_untried = |it: &Standing| it.volume.is_none() && it.failure.is_none();
            let due = follower.wanted.iter().filter(|wanted| first.contains(&wanted.nqn));
            if !due.map(|wanted| &follower.standings[&wanted.nqn]).any(is_untried) {
                break;
            }
            follower.listen(Some(TICK), false);
        }
        follower.check_subsystems()?;
        follower.failures().for_each(|(wanted, error)| warn_of(&wanted.nqn, error));
        follower.publish_failures();
        Ok(follower)
    }

    /// One of the addresses that stand for everything must answer.
    fn check_roots(&self) -> Result<(), Error> {
        let roots = self.locations.iter().filter(|it| it.nqn().is_none()).map(Location::address);
        let failures: Option<Vec<_>> = roots.map(|root| self.chart.failure(root)).collect();
        failures.and_then(|all| all.first().copied().cloned()).map_or(Ok(()), Err)
    }

    /// What is named must be there. Of the rest, something must be, or may yet come.
    fn check_subsystems(&self) -> Result<(), Error> {
        let is_empty = self.files.volumes().is_empty();
        if let Some((_, error)) = self.failures().find(|(it, _)| is_empty || is_named(it)) {
            return Err(error.clone());
        }
        for location in &self.locations {
            let matches = self.wanted.iter().filter(|it| it.locations.contains(location));
            let volumes = Vec::from_iter(matches.map(|it| &self.standings[&it.nqn].volume));
            let is_final = self.unanswered.is_empty() || is_empty && self.reach == Reach::Given;
            if volumes.is_empty() && is_final {
                return Err(frontend::nothing_found(location.clone(), &self.options));
            }
            let Some(id) = location.nsid() else { continue };
            let lookups = volumes.into_iter().flatten().map(|it| it.subsystem().namespace(id));
            lookups.reduce(Result::or).transpose()?;
        }
        Ok(())
    }

    fn failures(&self) -> impl Iterator<Item = (&SubsystemPlan, &Error)> {
        self.wanted.iter().filter_map(|it| Some((it, self.standings[&it.nqn].failure.as_ref()?)))
    }

    fn publish_failures(&self) {
        let paths = |wanted: &SubsystemPlan| wanted.paths(&self.standings[&wanted.nqn].verdicts);
        self.files.set_missing(self.failures().map(|(it, error)| (&it.nqn, paths(it), error)));
    }

    /// From now on only paths come and go. It fails unless every subsystem is attached.
    pub fn fix(&mut self) -> Result<(), Error> {
        self.failures().next().map_or(Ok(()), |(_, error)| Err(error.clone()))?;
        self.is_fixed = true;
        self.standings.retain(|_, standing| standing.volume.is_some());
        self.replan();
        Ok(())
    }

    /// Follows the cluster until it is told to stop.
    pub fn run(mut self) {
        loop {
            let waits = self.attach(true) | self.withdraw();
            self.publish_failures();
            if !self.listen(waits.then_some(TICK), true) {
                return;
            }
        }
    }

    /// Waits for news, and takes in all that there is. False if that is to stop.
    fn listen(&mut self, limit: Option<Duration>, is_mounted: bool) -> bool {
        let first = self.news.recv_timeout(limit.unwrap_or(Duration::MAX));
        let mut has_chart = false;
        for news in Vec::from_iter(first.into_iter().chain(self.news.try_iter())) {
            match news {
                News::Chart(chart) => (self.chart, has_chart) = (chart, true),
                News::Tried(nqn, verdicts, volume) => self.tried(nqn, verdicts, volume, is_mounted),
                News::Stop => return false,
            }
        }
        if has_chart {
            self.replan();
        }
        true
    }

    fn replan(&mut self) {
        let mut unanswered = self.chart.cluster().unanswered;
        unanswered.retain(|(node, _)| !self.chart.has(node) || self.chart.failure(node).is_some());
        for (node, error) in unanswered.iter().filter(|it| !self.unanswered.contains(&it.0)) {
            tracing::warn!("no word from {node} on what it offers: {error}");
        }
        let before = std::mem::replace(
            &mut self.unanswered,
            unanswered.into_iter().map(|(node, _)| node).collect(),
        );
        for node in before.difference(&self.unanswered).filter(|it| self.chart.has_answered(it)) {
            tracing::info!("{node} answers now");
        }

        self.wanted =
            frontend::plan(&self.chart, &self.locations, |it| is_exact(it, &self.options));
        let mut room = MOST_SUBSYSTEMS.saturating_sub(self.standings.len());
        let mut is_overfull = false;
        self.wanted.retain(|wanted| match self.standings.get(&wanted.nqn) {
            Some(_) => true,
            None if self.is_fixed => false,
            None if self.reach == Reach::Given && wanted.given.is_empty() => false,
            None if room > 0 || is_named(wanted) => {
                room = room.saturating_sub(1);
                true
            }
            None => {
                is_overfull = true;
                false
            }
        });
        if !std::mem::replace(&mut self.is_overfull, is_overfull) && is_overfull {
            tracing::warn!("a mount holds {MOST_SUBSYSTEMS} subsystems. Name the rest in another");
        }
        self.names.give(self.wanted.iter().map(|wanted| &wanted.nqn));
        for wanted in &self.wanted {
            // What has changed may be what kept it out.
            let retry_at = &mut self.standings.entry(wanted.nqn.clone()).or_default().retry_at;
            *retry_at = retry_at.map(|at| at.min(Instant::now() + TICK));
        }
    }

    /// Starts on what is wanted and missing, and updates the rest. True if something must wait.
    fn attach(&mut self, may_retry: bool) -> bool {
        let mut room = AT_ONCE - self.standings.values().filter(|it| it.is_being_tried).count();
        let mut waits = false;
        for wanted in &self.wanted {
            let standing = self.standings.get_mut(&wanted.nqn).expect("it is planned");
            if standing.is_being_tried {
                continue;
            }
            if let Some(volume) = standing.volume.clone() {
                standing.is_back |= volume.show(true);
                let paths = volume.subsystem().paths();
                standing.is_back &= !works(&paths) || volume.describe().namespaces.is_empty();
                waits |= standing.is_back;
                if standing.is_back && paths.iter().any(|it| it.state == PathState::Refused) {
                    volume.show(false);
                    self.replaced.push(volume);
                    *standing = Standing::default();
                } else if wanted.unprobed(&standing.verdicts).is_empty() {
                    if !wanted.locations.iter().all(|it| is_exact(it, &self.options)) {
                        let listed = wanted.paths(&standing.verdicts);
                        waits |= steer(&volume, listed, self.chart.is_settled(), &self.files);
                    }
                    continue;
                }
            }
            if room == 0 || standing.retry_at.is_some_and(|at| !may_retry || Instant::now() < at) {
                waits = true;
                continue;
            }
            let place = standing.volume.is_none().then(|| {
                *standing.place.get_or_insert_with(|| {
                    self.places += 1;
                    self.places
                })
            });
            let (stem, post) = (self.names.of(&wanted.nqn).to_owned(), self.post.clone());
            let (nqn, wanted, options) = (&wanted.nqn, wanted.clone(), self.options.clone());
            let mut verdicts = standing.verdicts.clone();
            let spawned = frontend::spawn("farblock-attach", move || {
                wanted.probe(&mut verdicts, &options);
                let volume = place.map(|place| {
                    let ids = wanted.locations.iter().map(Location::nsid).collect();
                    Volume::new(connect(&wanted, &verdicts, &options)?, place, stem, ids, &options)
                });
                _ = post.send(News::Tried(wanted.nqn, verdicts, volume));
            });
            (standing.is_being_tried, room) = (true, room - 1);
            if let Err(error) = spawned {
                let verdicts = standing.verdicts.clone();
                _ = self.post.send(News::Tried(nqn.clone(), verdicts, Some(Err(error))));
            }
        }
        waits
    }

    fn tried(
        &mut self,
        nqn: Nqn,
        verdicts: ProbeResults,
        outcome: Option<Result<Volume, Error>>,
        is_mounted: bool,
    ) {
        let Some(standing) = self.standings.get_mut(&nqn) else { return };
        (standing.verdicts, standing.is_being_tried, standing.retry_at) = (verdicts, false, None);
        match outcome {
            Some(Ok(volume)) => {
                if is_mounted {
                    tracing::info!("attached {nqn}");
                }
                standing.volume = Some(self.files.add(volume));
                (standing.place, standing.failure) = (None, None);
            }
            Some(Err(error)) => {
                let before = standing.failure.as_ref().map(Error::to_string);
                if is_mounted && before != Some(error.to_string()) {
                    warn_of(&nqn, &error);
                }
                standing.pause = (standing.pause * 2).clamp(2 * TICK, LONGEST_PAUSE);
                standing.retry_at = Some(Instant::now() + standing.pause);
                if standing.volume.is_none() {
                    standing.failure = Some(error);
                    standing.verdicts.clear();
                }
            }
            None => {}
        }
    }

    /// Hides what is no longer listed, and lets go of it once it is not in use. True if some is.
    fn withdraw(&mut self) -> bool {
        self.replaced.retain(|volume| !self.files.remove(volume));
        let mut waits = !self.replaced.is_empty();
        // A node that has yet to answer may list what another has dropped.
        if self.is_fixed || !self.chart.is_settled() {
            return waits;
        }
        let (wanted, before) =
            (HashSet::<_>::from_iter(self.wanted.iter().map(|it| &it.nqn)), self.standings.len());
        self.standings.retain(|nqn, standing| {
            if wanted.contains(nqn) || standing.is_being_tried {
                return true;
            }
            let Some(volume) = &standing.volume else { return false };
            let (is_news, is_gone) = (volume.show(false), self.files.remove(volume));
            match (is_news, is_gone) {
                (_, true) => tracing::info!("detached {nqn}, which is no longer offered"),
                (true, false) => tracing::warn!(
                    "{nqn} is no longer offered. It stays connected until its files are closed \
                     and flushed"
                ),
                (false, false) => {}
            }
            waits |= !is_gone;
            !is_gone
        });
        if self.is_overfull && self.standings.len() < before {
            self.replan();
            waits = true;
        }
        waits
    }
}

/// Whether the location is one path to one subsystem, and not a way into the cluster.
fn is_exact(location: &Location, options: &Options) -> bool {
    location.nqn().is_some() && !frontend::all_paths(options)
}

fn is_named(wanted: &SubsystemPlan) -> bool {
    wanted.locations.iter().any(|location| location.nqn().is_some())
}

fn warn_of(nqn: &Nqn, error: &Error) {
    tracing::warn!("{nqn} is left out for now, and will be tried again: {error}");
}

fn connect(
    wanted: &SubsystemPlan,
    verdicts: &ProbeResults,
    options: &Options,
) -> Result<Subsystem, Error> {
    if wanted.locations.iter().all(|location| is_exact(location, options)) {
        return frontend::connect_in_cluster(&wanted.given, &wanted.nqn, options);
    }
    let paths = wanted.paths(verdicts);
    let subsystem = Subsystem::connect(&paths, &wanted.nqn, options)?;
    frontend::set_paths(&subsystem, paths);
    Ok(subsystem)
}

/// Gives a volume the `listed` paths. One that is no longer listed stays while it is connected and
/// a file is in use, since it may be the one that carries the I/O. True if one has stayed.
fn steer(volume: &Volume, mut listed: Vec<Address>, is_settled: bool, files: &Files) -> bool {
    let (subsystem, count) = (volume.subsystem(), listed.len());
    let current = subsystem.paths();
    for path in &current {
        if !listed.contains(&path.address)
            && (!is_settled || path.state != PathState::Connecting && files.is_in_use(volume))
        {
            listed.push(path.address.clone());
        }
    }
    let differs =
        listed.len() != current.len() || current.iter().any(|it| !listed.contains(&it.address));
    let has_stayed = listed.len() > count;
    if differs {
        frontend::set_paths(subsystem, listed);
    }
    // The paths change on another thread, so they are looked at once more.
    has_stayed || differs
}
