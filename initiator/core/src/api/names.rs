//! Short names. A name that is no subsystem's NQN stands for the NQN that ends in `:NAME`.
//!
//! The name is always tried as an NQN first, and discovery is asked only once a target has said
//! that it has no such subsystem. Everything after that knows only the full NQN.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::thread;

use super::polled::Subsystem;
use crate::discovery::{SubsystemPlan, discover_graph, plan};
use crate::types::thread::thread_panicked;
use crate::types::{Address, Error, Location, LocationError, Nqn, Options, Result};

const NAMES_AT_ONCE: usize = 64;

/// How many other subsystems an error lists.
const MAX_SHOWN: usize = 8;

/// False for a name that has the form of a full NQN.
pub fn may_be_short(name: &Nqn) -> bool {
    !(name.as_str().starts_with("nqn.") && name.as_str().contains(':'))
}

fn ends_in(nqn: &str, name: &Nqn) -> bool {
    may_be_short(name) && nqn.strip_suffix(name.as_str()).is_some_and(|rest| rest.ends_with(':'))
}

fn is_number(name: &Nqn) -> bool {
    name.as_str().bytes().all(|byte| byte.is_ascii_digit())
}

/// Those of `items` whose NQN is `name`, or else those whose NQN it is short for.
pub fn named<T>(name: &Nqn, mut items: Vec<T>, nqn_of: impl Fn(&T) -> &str) -> Vec<T> {
    if items.iter().any(|item| nqn_of(item) == name.as_str()) {
        items.retain(|item| nqn_of(item) == name.as_str());
    } else {
        items.retain(|item| !is_number(name) && ends_in(nqn_of(item), name));
    }
    items
}

/// Replaces each short name in `locations` by its NQN. A name that cannot be tried is left as it
/// is, for the connection to report. This blocks.
pub fn resolve_names(locations: &[Location], options: &Options) -> Result<Vec<Location>> {
    let mut names = BTreeMap::<&Nqn, Vec<Address>>::new();
    for location in locations {
        if let Some(name) = location.nqn().filter(|name| may_be_short(name)) {
            names.entry(name).or_default().push(location.address().clone());
        }
    }
    let (mut offers, mut resolved) = (HashMap::new(), HashMap::new());
    for some in Vec::from_iter(names).chunks(NAMES_AT_ONCE) {
        for ((name, given), failure) in some.iter().zip(try_as_nqns(some, options)?) {
            let Some(unknown @ Error::UnknownSubsystem { .. }) = failure else { continue };
            let offers = match offers.entry(given.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Offers::at(given, options)?),
            };
            resolved.insert(*name, offers.resolve(name, unknown)?);
        }
    }
    Ok(Vec::from_iter(locations.iter().map(|location| {
        let nqn = location.nqn().and_then(|name| resolved.get(name));
        nqn.map_or_else(|| location.clone(), |nqn| location.with_nqn(nqn.clone()))
    })))
}

/// Connects to each name at its addresses, all at once, and gives the failures.
fn try_as_nqns(names: &[(&Nqn, Vec<Address>)], options: &Options) -> Result<Vec<Option<Error>>> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(names.iter().map(|(name, given)| {
            let connect = move || Subsystem::connect_exactly(given, name, options).err();
            thread::Builder::new().name("farblock-connect".into()).spawn_scoped(scope, connect)
        }));
        let outcomes = threads.into_iter().map(|thread| match thread {
            Ok(thread) => thread.join().map_err(|_| thread_panicked()),
            Err(error) => Err(Error::System(format!("cannot start a thread: {error}"))),
        });
        outcomes.collect()
    })
}

/// What some targets, and those that they refer to, offer this host.
pub(super) struct Offers {
    host: Nqn,
    subsystems: Vec<SubsystemPlan>,
    /// A discovery service that has not answered, and why.
    unanswered: Option<(Address, Error)>,
    has_any_log: bool,
}

impl Offers {
    pub fn at(given: &[Address], options: &Options) -> Result<Self> {
        let graph = discover_graph(given, options)?;
        let roots = Vec::from_iter(given.iter().map(|it| Location::new(it.clone(), None, None)));
        Ok(Self {
            host: options.resolved_host()?.nqn().clone(),
            subsystems: plan(&graph, &roots, |_| false),
            unanswered: graph.cluster().unanswered.into_iter().next(),
            has_any_log: given.iter().any(|root| graph.has_answered(root)),
        })
    }

    /// The NQN for a name that a target has refused with `unknown`. Another target's subsystem
    /// is never taken: it may be a copy of one that the given targets cannot list just now.
    pub fn resolve(&self, name: &Nqn, unknown: Error) -> Result<Nqn> {
        if self.subsystems.iter().any(|it| it.nqn == *name) {
            return Ok(name.clone());
        }
        let matches = self.subsystems.iter().filter(|it| ends_in(it.nqn.as_str(), name));
        let (own, referred): (Vec<_>, Vec<_>) = matches.partition(|it| !it.given.is_empty());
        let is_elsewhere = own.is_empty();
        let matches = if is_elsewhere { referred } else { own };
        let choices = Vec::from_iter(matches.iter().filter_map(|it| {
            let address = it.given.iter().chain(&it.listed).next()?;
            Some(Location::new(address.clone(), Some(it.nqn.clone()), None))
        }));
        match &matches[..] {
            [] => Err(self.explain(unknown)),
            _ if is_number(name) => Err(Error::Location(LocationError(format!(
                "{name} is all digits, like an NSID, so it cannot be short for an NQN. Name one of \
                 these:{}",
                lines(&choices)
            )))),
            _ if is_elsewhere => Err(Error::Location(LocationError(format!(
                "the given address offers this host no subsystem called {name}, but other targets do. \
                 If you mean one of these, name it:{}",
                lines(&choices)
            )))),
            [only] => Ok(only.nqn.clone()),
            _ => Err(Error::Ambiguous { choices }),
        }
    }

    /// Adds to a target's refusal why discovery has no match either.
    fn explain(&self, mut unknown: Error) -> Error {
        let Error::UnknownSubsystem { nqn: name, advice, .. } = &mut unknown else {
            return unknown;
        };
        if let (Some((_, error)), false) = (&self.unanswered, self.has_any_log) {
            let cause = match error {
                Error::UnknownSubsystem { .. } => "the target has none".into(),
                error => error.to_string(),
            };
            *advice = format!("Give the full NQN, since a short name needs discovery ({cause})");
            return unknown;
        }
        let silent =
            self.unanswered.as_ref().map(|(node, _)| format!(", but {node} did not answer"));
        let mut shown = lines(self.subsystems.iter().take(MAX_SHOWN).map(|it| &it.nqn));
        if self.subsystems.len() > MAX_SHOWN {
            shown += &format!("\n  and {} more", self.subsystems.len() - MAX_SHOWN);
        }
        *advice = format!(
            "No NQN that is offered to the host {} ends in :{name} either{}. Check the name, and \
             that the subsystem allows this host. {advice}{}{shown}",
            self.host,
            silent.unwrap_or_default(),
            if shown.is_empty() { "" } else { ":" },
        );
        unknown
    }
}

fn lines(items: impl IntoIterator<Item: std::fmt::Display>) -> String {
    items.into_iter().map(|item| format!("\n  {item}")).collect()
}

#[test]
fn a_name_is_an_exact_nqn_or_else_all_that_follows_a_colon() {
    let all = ["nqn.a:db", "nqn.b:x:db", "nqn.a:mydb", "nqn.a:db@1", "nqn.a:7", "nqn.a:8", "8"];
    let all = [&all[..], &["nqn.a:log", "log", "nqn.b:nqn.c:d", "nqn.a:nqn.e"]].concat();
    for (name, expected) in [
        ("db", &["nqn.a:db", "nqn.b:x:db"][..]),
        ("x:db", &["nqn.b:x:db"]),
        ("db@1", &["nqn.a:db@1"]),
        ("log", &["log"]),
        ("nqn.e", &["nqn.a:nqn.e"]),
        ("8", &["8"]),
        ("7", &[]),
        ("b", &[]),
        ("DB", &[]),
        ("nqn.c:d", &[]),
    ] {
        assert_eq!(named(&name.parse().unwrap(), all.clone(), |it| it), expected, "{name}");
    }
}
