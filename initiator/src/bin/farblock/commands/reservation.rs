//! `farblock reservation`.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use farblock::blocking::Namespace;
use farblock::reservation::{Action, Kind, Report};
use farblock::{Error, Uuid};
use farblock_core::frontend::{default_key, describe_holder, is_claim_key};
use serde_json::json;

use crate::flags::Query;
use crate::output::{self, yes_or_no};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the reservation, and the hosts that have registered
    Show(Query),
    /// Register this host, or change its key
    Register {
        /// Its key, as in 42 or 0x2a [default: the one it has, else one made from its ID]
        #[arg(long, value_parser = own_key)]
        key: Option<u64>,
        #[command(flatten)]
        common: Query,
    },
    /// Remove this host's registration, and with it any reservation that it alone holds
    Unregister(Query),
    /// Take the reservation, if no other host has it. Registers this host if need be
    Acquire {
        #[command(flatten)]
        kind: KindFlag,
        #[command(flatten)]
        common: Query,
    },
    /// Give the reservation up, and stay registered
    Release(Query),
    /// Remove another host's registration, and take any reservation that it holds. Registers this
    /// host if need be
    Preempt {
        /// The key of that host [default: whoever holds the reservation]
        #[arg(long, value_name = "KEY", value_parser = key)]
        victim: Option<u64>,
        /// Return only once none of its writes can still land
        #[arg(long)]
        abort: bool,
        #[command(flatten)]
        kind: KindFlag,
        #[command(flatten)]
        common: Query,
    },
    /// Remove the reservation and every host's registration
    Clear(Query),
}

#[derive(clap::Args)]
pub struct KindFlag {
    /// Whom the reservation lets in
    #[arg(long = "type", value_name = "TYPE", default_value = "exclusive-access", value_parser = kind())]
    kind: Kind,
}

/// Makes the change, and prints the resulting state.
pub fn run(command: Command) -> Result<()> {
    use Command::*;
    let (Show(common)
    | Unregister(common)
    | Release(common)
    | Clear(common)
    | Register { common, .. }
    | Acquire { common, .. }
    | Preempt { common, .. }) = &command;
    let connected = common.connection.namespace(&common.paths)?;
    let namespace = Namespace::from(connected.0.clone());
    let mut report = namespace.reservations()?;
    if let Some(action) = plan(&command, &namespace, &report)? {
        execute(action, &namespace, &report)?;
        report = namespace.reservations().context("it is done, but cannot be shown")?;
    }
    print(&report, namespace.host().id(), common.json)
}

/// The reservation action that `command` calls for, or `None` if there is nothing to do.
fn plan(command: &Command, namespace: &Namespace, report: &Report) -> Result<Option<Action>> {
    let this = report.registrant(namespace.host().id());
    let key = this.map_or_else(|| default_key(namespace.host()), |this| this.key);
    let holds = this.is_some_and(|this| this.holds);
    Ok(match *command {
        Command::Show(_) => None,
        Command::Register { key: chosen, .. } => match this {
            Some(_) if chosen.is_some() && holds && is_claim_key(key, namespace.host()) => bail!(
                "this host's key is that of a claim, which would be lost with it. Disconnect first"
            ),
            Some(_) => chosen.map(|new_key| Action::Replace { key, new_key }),
            None => Some(Action::Register { key: chosen.unwrap_or(key) }),
        },
        Command::Unregister(_) => this.map(|_| Action::Unregister { key }),
        Command::Acquire { kind: KindFlag { kind }, .. } => Some(Action::Acquire { key, kind }),
        Command::Release(_) => {
            if let Some(holder) = describe_holder(report).filter(|_| !holds) {
                bail!(
                    "this host has nothing to release: {holder}. Release it there, or preempt it"
                );
            }
            report.kind.map(|kind| Action::Release { key, kind })
        }
        Command::Preempt { victim, abort, kind: KindFlag { kind }, .. } => {
            let victim = match (victim, report.kind) {
                (Some(victim), _) => {
                    ensure!(
                        report.registrants.iter().any(|it| it.key == victim),
                        "no host has the key {victim:#x}. `farblock reservation show` lists the keys"
                    );
                    victim
                }
                (None, Some(held)) if held.is_held_by_all() => 0,
                (None, _) => report.registrants.iter().find(|it| it.holds).map(|it| it.key).context(
                    "no host holds the reservation. Acquire it, or name a registrant with --victim",
                )?,
            };
            Some(match abort {
                true => Action::PreemptAndAbort { key, victim, kind },
                false => Action::Preempt { key, victim, kind },
            })
        }
        Command::Clear(_) => Some(Action::Clear { key }),
    })
}

/// Only a registrant may act, so this registers the host if need be. If the action is then refused
/// it unregisters again, since a registration alone can grant access.
fn execute(action: Action, namespace: &Namespace, before: &Report) -> Result<()> {
    let (host, key) = (namespace.host(), default_key(namespace.host()));
    let registers =
        before.registrant(host.id()).is_none() && !matches!(action, Action::Register { .. });
    let registered = if registers { namespace.reserve(Action::Register { key }) } else { Ok(()) };
    let Err(error) = registered.and_then(|()| namespace.reserve(action)) else { return Ok(()) };
    if let Error::OutcomeUnknown = error {
        bail!("{error}: `farblock reservation show` does that");
    }
    if registers {
        _ = namespace.reserve(Action::Unregister { key });
    }
    match (&error, action, namespace.reservations().ok().as_ref().and_then(describe_holder)) {
        (Error::ReservationConflict, Action::Acquire { .. }, Some(holder)) => Err(anyhow!(
            "cannot acquire the reservation: {holder}. Release it there, or take it with `farblock \
             reservation preempt --abort`"
        )),
        _ => Err(error.into()),
    }
}

fn print(report: &Report, this_host: [u8; 16], json: bool) -> Result<()> {
    let kind = report.kind.map(|kind| kind.to_string());
    let registrants = report.registrants.iter().map(|it| {
        let (id, key) = (Uuid::from_bytes(it.host_id).to_string(), format!("{:#x}", it.key));
        (id, key, it.holds, it.host_id == this_host)
    });
    if json {
        // Keys are strings, since not every JSON parser keeps 64 bits of a number.
        let registrants = registrants.map(|(id, key, holds, this_host)| {
            json!({"host_id": id, "key": key, "holds": holds, "this_host": this_host})
        });
        return output::json(&json!({
            "type": kind,
            "generation": report.generation,
            "persistent": report.persistent,
            "registrants": Vec::from_iter(registrants),
        }));
    }

    output::table([
        ["Reservation".into(), kind.unwrap_or("none".into())],
        ["Outlasts a restart".into(), yes_or_no(report.persistent)],
        ["Generation".into(), report.generation.to_string()],
        ["Registrants".into(), report.registrants.len().to_string()],
    ])?;
    if report.registrants.is_empty() {
        return Ok(());
    }
    writeln!(io::stdout())?;
    let rows = registrants.map(|(id, key, holds, is_this)| {
        [id, key, yes_or_no(holds), if is_this { "this host" } else { "" }.into()]
    });
    output::table([["HOST ID", "KEY", "HOLDS", ""].map(String::from)].into_iter().chain(rows))
}

fn kind() -> impl TypedValueParser<Value = Kind> {
    let names = Kind::ALL.iter().map(|kind| &*kind.to_string().leak());
    PossibleValuesParser::new(names).try_map(|name| {
        Kind::ALL.iter().copied().find(|kind| kind.to_string() == name).ok_or("no such type")
    })
}

fn key(text: &str) -> Result<u64, &'static str> {
    let number = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    number.map_err(|_| "give a number of at most 64 bits, as in 42 or 0x2a")
}

fn own_key(text: &str) -> Result<u64, &'static str> {
    Some(key(text)?).filter(|&key| key != 0).ok_or("0 stands for no key. Give another number")
}
