//! How each call is written in HTTP: read by the daemon, and written by its client.

use std::fmt::Display;
use std::str::FromStr;

use hyper::{Method, Uri};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::calls::{Action, Change, Flags, Item, Refusal};
use crate::config::Keys;
use crate::state::Adoption;

pub const STATUS_PATH: &str = "/v1/status";

pub enum Call {
    Status,
    Show(Item),
    Change(Change),
    /// The path takes only these methods.
    WrongMethod(&'static str),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ResizeBody {
    size: Option<Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AdoptBody {
    path: Option<String>,
    keep_identifiers: bool,
    reset_reservations: bool,
}

pub fn read(method: &Method, uri: &Uri, body: &[u8]) -> Result<Call, Refusal> {
    let unknown = || Refusal::Missing(format!("there is no such call. Try GET {STATUS_PATH}"));
    let segments = Vec::from_iter(uri.path().strip_prefix("/v1/").ok_or_else(unknown)?.split('/'));
    let item = match segments[..] {
        ["listeners", address] => Some(Item::Listener(name(address)?)),
        ["referrals", address] => Some(Item::Referral(name(address)?)),
        ["subsystems", nqn] => Some(Item::Subsystem(name(nqn)?)),
        ["subsystems", nqn, "hosts", host] => Some(Item::Host(name(nqn)?, name(host)?)),
        ["subsystems", nqn, "namespaces", id] => Some(Item::Namespace(name(nqn)?, name(id)?)),
        _ => None,
    };
    let action = match (item, method.as_str(), &segments[..]) {
        (Some(item), "GET", _) => return Ok(Call::Show(item)),
        (Some(item), "PUT", _) => Action::Put(item, keys(body)?),
        (Some(item), "PATCH", _) => Action::Patch(item, keys(body)?),
        (Some(item), "DELETE", _) => Action::Remove(item),
        (Some(_), ..) => return Ok(Call::WrongMethod("GET, PUT, PATCH, DELETE")),
        (_, "GET", ["status"]) => return Ok(Call::Status),
        (_, "PUT", ["ana"]) => Action::Ana(json(body)?),
        (_, "POST", ["reload"]) => Action::Reload,
        (_, "POST", ["subsystems", nqn, "namespaces"]) => Action::Append(name(nqn)?, keys(body)?),
        (_, "POST", ["subsystems", nqn, "namespaces", id, "resize"]) => {
            Action::Resize(name(nqn)?, name(id)?, json::<ResizeBody>(body)?.size)
        }
        (_, "POST", ["subsystems", nqn, "namespaces", id, "adopt"]) => {
            let AdoptBody { path, keep_identifiers, reset_reservations } = json(body)?;
            Action::Adopt(
                name(nqn)?,
                name(id)?,
                path,
                Adoption { keep_identifiers, reset_reservations },
            )
        }
        (_, "POST", ["subsystems", nqn, "hosts", host, "disconnect"]) => {
            Action::Disconnect(Some(name(nqn)?), name(host)?)
        }
        (_, "POST", ["hosts", host, "disconnect"]) => Action::Disconnect(None, name(host)?),
        (_, "POST", ["subsystems", nqn, "promote"]) => Action::Promote(name(nqn)?),
        (_, "POST", ["subsystems", nqn, "demote"]) => Action::Demote(name(nqn)?),
        (_, _, ["status"]) => return Ok(Call::WrongMethod("GET")),
        (_, _, ["ana"]) => return Ok(Call::WrongMethod("PUT")),
        (
            _,
            _,
            ["reload"]
            | ["hosts", _, "disconnect"]
            | ["subsystems", _, "hosts", _, "disconnect"]
            | ["subsystems", _, "namespaces" | "promote" | "demote"]
            | ["subsystems", _, "namespaces", _, "resize" | "adopt"],
        ) => {
            return Ok(Call::WrongMethod("POST"));
        }
        _ => return Err(unknown()),
    };
    // A flag that is put there by mistake must not be ignored, or a dry run would be a real one.
    if matches!(
        action,
        Action::Reload
            | Action::Remove(_)
            | Action::Disconnect(..)
            | Action::Promote(_)
            | Action::Demote(_)
    ) && !keys(body)?.is_empty()
    {
        return Err(Refusal::Invalid("this call takes no body. Its flags go in the query".into()));
    }
    Ok(Call::Change(Change { action, flags: flags(uri.query().unwrap_or_default())? }))
}

/// The method, the path with its query, and the body.
pub fn write(Change { action, flags }: &Change) -> (Method, String, Value) {
    let object = |keys: &Keys| Value::from(Map::from_iter(keys.clone()));
    let (method, path, body) = match action {
        Action::Reload => (Method::POST, "reload".to_owned(), json!({})),
        Action::Ana(change) => (Method::PUT, "ana".to_owned(), json!(change)),
        Action::Put(item, keys) => (Method::PUT, path(item), object(keys)),
        Action::Patch(item, keys) => (Method::PATCH, path(item), object(keys)),
        Action::Remove(item) => (Method::DELETE, path(item), json!({})),
        Action::Disconnect(None, host) => {
            (Method::POST, format!("hosts/{}/disconnect", segment(host)), json!({}))
        }
        Action::Disconnect(Some(nqn), host) => {
            (Method::POST, path(&Item::Host(nqn.clone(), host.clone())) + "/disconnect", json!({}))
        }
        Action::Promote(nqn) => {
            (Method::POST, path(&Item::Subsystem(nqn.clone())) + "/promote", json!({}))
        }
        Action::Demote(nqn) => {
            (Method::POST, path(&Item::Subsystem(nqn.clone())) + "/demote", json!({}))
        }
        Action::Append(nqn, keys) => {
            (Method::POST, path(&Item::Subsystem(nqn.clone())) + "/namespaces", object(keys))
        }
        Action::Resize(nqn, id, size) => (
            Method::POST,
            path(&Item::Namespace(nqn.clone(), *id)) + "/resize",
            json!(ResizeBody { size: size.clone() }),
        ),
        &Action::Adopt(ref nqn, id, ref new, Adoption { keep_identifiers, reset_reservations }) => {
            let body = AdoptBody { path: new.clone(), keep_identifiers, reset_reservations };
            (Method::POST, path(&Item::Namespace(nqn.clone(), id)) + "/adopt", json!(body))
        }
    };
    // Only those that are set: during an upgrade the daemon is older, and refuses any that it lacks.
    let mut flags = *flags;
    let set = named(&mut flags).into_iter().filter(|(_, is_set)| **is_set);
    let query = Vec::from_iter(set.map(|(name, _)| format!("{name}=true"))).join("&");
    (method, format!("/v1/{path}?{query}"), body)
}

fn segment(name: &dyn Display) -> String {
    utf8_percent_encode(&name.to_string(), NON_ALPHANUMERIC).to_string()
}

fn path(item: &Item) -> String {
    match item {
        Item::Listener(address) => format!("listeners/{}", segment(address)),
        Item::Referral(address) => format!("referrals/{}", segment(address)),
        Item::Subsystem(nqn) => format!("subsystems/{}", segment(nqn)),
        Item::Host(nqn, host) => format!("subsystems/{}/hosts/{}", segment(nqn), segment(host)),
        Item::Namespace(nqn, id) => format!("subsystems/{}/namespaces/{id}", segment(nqn)),
    }
}

fn name<T: FromStr<Err: Display>>(segment: &str) -> Result<T, Refusal> {
    let invalid =
        |error: &dyn Display| Refusal::Invalid(format!("{segment:?} in the path: {error}"));
    let text = percent_decode_str(segment).decode_utf8().map_err(|error| invalid(&error))?;
    text.parse().map_err(|error| invalid(&error))
}

fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(if body.trim_ascii().is_empty() { b"{}" } else { body })
        .map_err(|error| Refusal::Invalid(format!("the body is not what this call takes: {error}")))
}

/// The one that says most comes first, as a person would write them.
fn keys(body: &[u8]) -> Result<Keys, Refusal> {
    let mut keys = Vec::from_iter(json::<Map<_, _>>(body)?);
    keys.sort_by_key(|(key, _)| !["path", "memory"].contains(&&**key));
    Ok(keys)
}

fn flags(query: &str) -> Result<Flags, Refusal> {
    let mut flags = Flags::default();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let invalid = || {
            Refusal::Invalid(format!(
                "{pair:?} in the query: give dry_run, allow_shrink, force, forget or init, as true \
                 or false"
            ))
        };
        let (key, value) = pair.split_once('=').unwrap_or((pair, "true"));
        let (_, flag) = named(&mut flags).into_iter().find(|it| it.0 == key).ok_or_else(invalid)?;
        *flag = value.parse().map_err(|_| invalid())?;
    }
    Ok(flags)
}

fn named(flags: &mut Flags) -> [(&'static str, &mut bool); 5] {
    let Flags { dry_run, allow_shrink, forget, init, force } = flags;
    [
        ("dry_run", dry_run),
        ("allow_shrink", allow_shrink),
        ("forget", forget),
        ("init", init),
        ("force", force),
    ]
}
