//! How each call is written in HTTP. The client encodes calls, and the daemon decodes them.

mod volumes;

use std::fmt::Display;
use std::str::FromStr;

use farblock_nvme::{Nqn, Nsid};
use hyper::{Method, Uri};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::volumes::{ESTIMATE_HEADER, VolumeQuery};
pub(crate) use self::volumes::{export_path, import_path};
use crate::change::{Action, Adoption, Change, Item, Keys};
use crate::error::Error;
use crate::error::ErrorCode::{InvalidRequest, NoSuchRoute};
use crate::volume::{Import, Name};

pub(crate) const STATUS_PATH: &str = "/v1/status";

#[derive(Debug, PartialEq)]
pub enum Call {
    Status,
    /// Asks for the hosts that are defined.
    Hosts,
    /// Asks for one item's part of the status.
    Show(Item),
    Change(Change),
    Volumes(VolumeQuery),
    /// Asks for a snapshot as a stream, or for its changes since another.
    Export {
        snapshot: Name,
        since: Option<Name>,
    },
    /// The path takes only these methods, as an `Allow` header lists them.
    WrongMethod(&'static str),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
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

/// The volume and the options of a request that is an import, whose body is a stream of any length.
/// Every other request is for [`decode`].
pub fn decode_import(method: &Method, uri: &Uri) -> Result<Option<(Name, Import)>, Error> {
    let volume = uri.path().strip_prefix("/v1/volumes/").and_then(|it| it.strip_suffix("/import"));
    let volume = volume.filter(|volume| method == Method::POST && !volume.contains('/'));
    volume.map(|volume| Ok((name(volume)?, query(uri)?))).transpose()
}

pub fn decode(method: &Method, uri: &Uri, body: &[u8]) -> Result<Call, Error> {
    let unknown = || NoSuchRoute.with(format!("there is no such call. Try GET {STATUS_PATH}"));
    let segments = Vec::from_iter(uri.path().strip_prefix("/v1/").ok_or_else(unknown)?.split('/'));
    if let ["volumes" | "snapshots", ..] | ["pools" | "drain"] | ["pools", _, "gateways", _] =
        segments[..]
    {
        return volumes::decode(method.as_str(), &segments, uri, body)?.ok_or_else(unknown);
    }
    let action = match (decode_item(&segments)?, method.as_str()) {
        (Some(item), "GET") => return Ok(Call::Show(item)),
        (Some(item), "PUT") => Action::Put(item, keys(body)?),
        (Some(item), "PATCH") => Action::Patch(item, keys(body)?),
        (Some(item), "DELETE") => no_body(body, Action::Remove(item))?,
        (Some(_), _) => return Ok(Call::WrongMethod("GET, PUT, PATCH, DELETE")),
        (None, "GET") if segments == ["status"] => return Ok(Call::Status),
        (None, "GET") if segments == ["hosts"] => return Ok(Call::Hosts),
        (None, _) if segments == ["status"] || segments == ["hosts"] => {
            return Ok(Call::WrongMethod("GET"));
        }
        (None, "PUT") if segments == ["ana"] => Action::Ana(json(body)?),
        (None, _) if segments == ["ana"] => return Ok(Call::WrongMethod("PUT")),
        (None, "POST") => decode_post(&segments, body)?.ok_or_else(unknown)?,
        (None, _) if decode_post(&segments, &[]) == Ok(None) => return Err(unknown()),
        (None, _) => return Ok(Call::WrongMethod("POST")),
    };
    Ok(Call::Change(Change { action, flags: query(uri)? }))
}

fn decode_item(segments: &[&str]) -> Result<Option<Item>, Error> {
    Ok(Some(match *segments {
        ["listeners", address] => Item::Listener(name(address)?),
        ["referrals", address] => Item::Referral(name(address)?),
        ["pools", pool] => Item::Pool(name(pool)?),
        ["hosts", host] => Item::DefinedHost(name(host)?),
        ["subsystems", nqn] => Item::Subsystem(name(nqn)?),
        ["subsystems", nqn, "hosts", host] => Item::Host(name(nqn)?, name(host)?),
        ["subsystems", nqn, "namespaces", nsid] => Item::Namespace(name(nqn)?, Nsid(name(nsid)?)),
        _ => return Ok(None),
    }))
}

fn decode_post(segments: &[&str], body: &[u8]) -> Result<Option<Action>, Error> {
    Ok(Some(match *segments {
        ["reload"] => no_body(body, Action::Reload)?,
        ["hosts", host, "disconnect"] => no_body(body, Action::Disconnect(None, name(host)?))?,
        ["subsystems", nqn, "promote"] => no_body(body, Action::Promote(name(nqn)?))?,
        ["subsystems", nqn, "demote"] => no_body(body, Action::Demote(name(nqn)?))?,
        ["subsystems", nqn, "hosts", host, "disconnect"] => {
            no_body(body, Action::Disconnect(Some(name(nqn)?), name(host)?))?
        }
        ["subsystems", nqn, "namespaces"] => Action::Append(name(nqn)?, keys(body)?),
        ["subsystems", nqn, "namespaces", nsid, "resize"] => {
            Action::Resize(name(nqn)?, Nsid(name(nsid)?), json::<ResizeBody>(body)?.size)
        }
        ["subsystems", nqn, "namespaces", nsid, "adopt"] => {
            let AdoptBody { path, keep_identifiers, reset_reservations } = json(body)?;
            let adoption = Adoption { keep_identifiers, reset_reservations };
            Action::Adopt(name(nqn)?, Nsid(name(nsid)?), path, adoption)
        }
        _ => return Ok(None),
    }))
}

/// The method, the path with its query, and the body of a change.
pub(crate) fn encode(Change { action, flags }: &Change) -> (Method, String, Value) {
    let object = |keys: &Keys| Value::from(Map::from_iter(keys.clone()));
    let post = |nqn: &Nqn, rest: &str, body| {
        (Method::POST, format!("subsystems/{}/{rest}", segment(nqn)), body)
    };
    let disconnect = |host| format!("hosts/{}/disconnect", segment(host));
    let (method, path, body) = match action {
        Action::Put(item, keys) => (Method::PUT, item_path(item), object(keys)),
        Action::Patch(item, keys) => (Method::PATCH, item_path(item), object(keys)),
        Action::Remove(item) => (Method::DELETE, item_path(item), json!({})),
        Action::Volume(action) => volumes::encode(action),
        Action::Ana(change) => (Method::PUT, "ana".to_owned(), json!(change)),
        Action::Reload => (Method::POST, "reload".to_owned(), json!({})),
        Action::Disconnect(None, host) => (Method::POST, disconnect(host), json!({})),
        Action::Disconnect(Some(nqn), host) => post(nqn, &disconnect(host), json!({})),
        Action::Promote(nqn) => post(nqn, "promote", json!({})),
        Action::Demote(nqn) => post(nqn, "demote", json!({})),
        Action::Append(nqn, keys) => post(nqn, "namespaces", object(keys)),
        Action::Resize(nqn, nsid, size) => {
            post(nqn, &format!("namespaces/{nsid}/resize"), json!({ "size": size }))
        }
        Action::Adopt(nqn, nsid, path, adoption) => {
            let Adoption { keep_identifiers, reset_reservations } = *adoption;
            let body = AdoptBody { path: path.clone(), keep_identifiers, reset_reservations };
            post(nqn, &format!("namespaces/{nsid}/adopt"), json!(body))
        }
    };
    (method, with_query(&path, flags), body)
}

/// Options that are not set are left out, because an older daemon refuses those that it lacks.
fn with_query(path: &str, options: &impl Serialize) -> String {
    let pair = |(key, value): (&String, &Value)| match value {
        Value::Bool(true) => Some(format!("{key}=true")),
        Value::String(text) => Some(format!("{key}={}", segment(text))),
        _ => None,
    };
    let options = json!(options);
    let pairs = Vec::from_iter(options.as_object().into_iter().flatten().filter_map(pair));
    format!("/v1/{path}?{}", pairs.join("&"))
}

fn segment(name: &dyn Display) -> String {
    utf8_percent_encode(&name.to_string(), NON_ALPHANUMERIC).to_string()
}

fn item_path(item: &Item) -> String {
    match item {
        Item::Listener(address) => format!("listeners/{}", segment(address)),
        Item::Referral(address) => format!("referrals/{}", segment(address)),
        Item::Pool(pool) => format!("pools/{}", segment(pool)),
        Item::DefinedHost(host) => format!("hosts/{}", segment(host)),
        Item::Subsystem(nqn) => format!("subsystems/{}", segment(nqn)),
        Item::Host(nqn, host) => format!("subsystems/{}/hosts/{}", segment(nqn), segment(host)),
        Item::Namespace(nqn, nsid) => format!("subsystems/{}/namespaces/{nsid}", segment(nqn)),
    }
}

fn name<T: FromStr<Err: Display>>(segment: &str) -> Result<T, Error> {
    let invalid =
        |error: &dyn Display| InvalidRequest.with(format!("{segment:?} in the path: {error}"));
    let text = percent_decode_str(segment).decode_utf8().map_err(|error| invalid(&error))?;
    text.parse().map_err(|error| invalid(&error))
}

fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(if body.trim_ascii().is_empty() { b"{}" } else { body }).map_err(
        |error| InvalidRequest.with(format!("the body is not what this call takes: {error}")),
    )
}

/// `path` or `memory` comes first, where a person would put it in the configuration file.
fn keys(body: &[u8]) -> Result<Keys, Error> {
    let mut keys = Vec::from_iter(json::<Map<_, _>>(body)?);
    keys.sort_by_key(|(key, _)| !["path", "memory"].contains(&&**key));
    Ok(keys)
}

/// Refuses a body, because ignoring a `dry_run` in it would turn a dry run into a real one.
fn no_body<T>(body: &[u8], action: T) -> Result<T, Error> {
    let refusal = || InvalidRequest.with("this call takes no body. Its flags go in the query");
    if keys(body)?.is_empty() { Ok(action) } else { Err(refusal()) }
}

/// Reads the query into a struct of flags and optional texts.
fn query<T: Default + Serialize + DeserializeOwned>(uri: &Uri) -> Result<T, Error> {
    let Value::Object(mut options) = json!(T::default()) else { unreachable!("it is a struct") };
    let known = Vec::from_iter(options.keys().cloned()).join(", ");
    for pair in uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
        let invalid =
            |advice: &str| InvalidRequest.with(format!("{pair:?} in the query: {advice}"));
        let (key, value) = pair.split_once('=').unwrap_or((pair, "true"));
        match options.get_mut(key).ok_or_else(|| invalid(&format!("this call takes {known}")))? {
            Value::Bool(flag) => {
                *flag = value.parse().map_err(|_| invalid("give true or false"))?
            }
            text => *text = name::<String>(value)?.into(),
        }
    }
    Ok(serde_json::from_value(options.into()).expect("each option still has its type"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::change::Flags;
    use crate::volume::VolumeAction::*;
    use crate::volume::{self, NewVolume, Permission};

    proptest! {
        #[test]
        fn the_daemon_decodes_the_call_that_its_client_encoded_whatever_the_names(
            nqn in "[a./%?#&é]([ -~]{0,20}[a.])?", nsid in 1..=65_536u32, kind in 0..25, flags: [bool; 6],
        ) {
            let (nqn, nsid) = (nqn.parse::<Nqn>().unwrap(), Nsid(nsid));
            let keys = vec![("path".to_owned(), json!(nqn.as_str())), ("max_iops".to_owned(), Value::Null)];
            let adoption = Adoption { keep_identifiers: true, reset_reservations: false };
            let [volume, snapshot] = ["db", "db@a.b"].map(|name| name.parse::<Name>().unwrap());
            let labels = [(nqn.to_string(), None)].into();
            let action = match kind {
                0 => Action::Put(Item::Host(nqn.clone(), nqn), keys),
                1 => Action::Patch(Item::Namespace(nqn, nsid), keys),
                2 => Action::Remove(Item::Subsystem(nqn)),
                3 => Action::Append(nqn, keys),
                4 => Action::Resize(nqn, nsid, Some(json!("1G"))),
                5 => Action::Disconnect(Some(nqn.clone()), nqn),
                6 => Action::Promote(nqn),
                7 => Action::Demote(nqn),
                8 => Action::Put(Item::Referral("tcp://[::1]:8009".into()), keys),
                9 => Action::Disconnect(None, nqn),
                10 => Action::Adopt(nqn, nsid, Some("/a".into()), adoption),
                11 => Action::Reload,
                12 => Action::Put(Item::Pool("fast".into()), keys),
                13 => Action::Volume(Create(volume, NewVolume { from: Some(snapshot), ..NewVolume::default() }.into())),
                14 => Action::Volume(Update(volume, volume::Update { max_iops: Some(Value::Null), labels, ..Default::default() })),
                15 => Action::Volume(Allow(snapshot, nqn, Permission { read_only: true })),
                16 => Action::Volume(Revoke(volume, nqn)),
                17 => Action::Volume(Snapshot(vec![snapshot])),
                18 => Action::Volume(Rollback(volume, volume::Rollback { snapshot: "a".into(), uuid: None })),
                19 => Action::Volume(Delete(if flags[0] { volume } else { snapshot })),
                21 => Action::Volume(Drain),
                22 => Action::Volume(Undrain),
                23 => Action::Volume(ForgetGateway("a".into(), 7)),
                20 => Action::Put(Item::DefinedHost(nqn), keys),
                _ => Action::Remove(Item::Listener("rdma://[fe80::1]:1".into())),
            };
            let [dry_run, allow_shrink, forget, init, force, with_snapshots] = flags;
            let change = Change { action, flags: Flags { dry_run, allow_shrink, forget, init, force, with_snapshots } };
            let (method, uri, body) = encode(&change);
            prop_assert_eq!(uri.contains("init="), init, "an older daemon would refuse it");
            let decoded = decode(&method, &uri.parse()?, body.to_string().as_bytes());
            prop_assert_eq!(decoded, Ok(Call::Change(change)));
        }
    }
}
