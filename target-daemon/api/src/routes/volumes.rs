//! The routes of volumes and snapshots. A snapshot takes the same calls as a volume, where they
//! make sense, under either of the two prefixes.

use hyper::{Method, Uri};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Call, json, name, no_body, query, segment, with_query};
use crate::change::{Action, Change};
use crate::error::Error;
use crate::error::ErrorCode::InvalidRequest;
use crate::volume::{Import, Name, VolumeAction};

/// The header of an export that says about how long its body is.
pub const ESTIMATE_HEADER: &str = "farblock-estimated-bytes";

/// A call that only reads.
#[derive(Debug, PartialEq)]
pub enum VolumeQuery {
    Pools,
    Volumes,
    /// Those of one volume, or with `None` all.
    Snapshots(Option<Name>),
    One(Name),
}

impl VolumeQuery {
    pub(crate) fn path(&self) -> String {
        match self {
            Self::Pools => "/v1/pools".to_owned(),
            Self::Volumes => "/v1/volumes".to_owned(),
            Self::Snapshots(None) => "/v1/snapshots".to_owned(),
            Self::Snapshots(Some(volume)) => format!("/v1/{}/snapshots", path(volume)),
            Self::One(name) => format!("/v1/{}", path(name)),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SnapshotBody {
    names: Vec<Name>,
}

#[derive(Default, Serialize, Deserialize)]
struct ExportQuery {
    since: Option<String>,
}

/// `None` if there is no such path.
pub(super) fn decode(
    method: &str,
    segments: &[&str],
    uri: &Uri,
    body: &[u8],
) -> Result<Option<Call>, Error> {
    // A script that meant to filter a list must not be given all of it.
    let read = |query| match uri.query() {
        None | Some("") => Ok(Some(Call::Volumes(query))),
        Some(_) => Err(InvalidRequest.with("this call takes no query")),
    };
    let wrong = |methods| Ok(Some(Call::WrongMethod(methods)));
    let action = match (segments, method) {
        (["pools"], "GET") => return read(VolumeQuery::Pools),
        (["drain"], "PUT") => no_body(body, VolumeAction::Drain)?,
        (["drain"], "DELETE") => no_body(body, VolumeAction::Undrain)?,
        (["drain"], _) => return wrong("PUT, DELETE"),
        (["pools", pool, "gateways", number], "DELETE") => {
            no_body(body, VolumeAction::ForgetGateway(name(pool)?, name(number)?))?
        }
        (["pools", _, "gateways", _], _) => return wrong("DELETE"),
        (["volumes"], "GET") => return read(VolumeQuery::Volumes),
        (["snapshots"], "GET") => return read(VolumeQuery::Snapshots(None)),
        (["snapshots"], "POST") => VolumeAction::Snapshot(json::<SnapshotBody>(body)?.names),
        (["snapshots"], _) => return wrong("GET, POST"),
        (["snapshots", it, ..], _) if name::<Name>(it)?.snapshot().is_none() => {
            return Err(InvalidRequest.with(format!("name a snapshot as {it}@SNAPSHOT")));
        }
        ([_, it], "GET") => return read(VolumeQuery::One(name(it)?)),
        ([_, it], "PUT") => VolumeAction::Create(name(it)?, json(body)?),
        ([_, it], "PATCH") => VolumeAction::Update(name(it)?, json(body)?),
        ([_, it], "DELETE") => no_body(body, VolumeAction::Delete(name(it)?))?,
        ([_, _], _) => return wrong("GET, PUT, PATCH, DELETE"),
        ([_, it, "hosts", host], "PUT") => VolumeAction::Allow(name(it)?, name(host)?, json(body)?),
        ([_, it, "hosts", host], "DELETE") => {
            no_body(body, VolumeAction::Revoke(name(it)?, name(host)?))?
        }
        ([_, _, "hosts", _], _) => return wrong("PUT, DELETE"),
        ([_, it, "snapshots"], "GET") => return read(VolumeQuery::Snapshots(Some(name(it)?))),
        ([_, it, "export"], "GET") => {
            let snapshot: Name = name(it)?;
            let since = query::<ExportQuery>(uri)?.since.map(|since| snapshot.at(&since));
            let since = since.transpose().map_err(|error| InvalidRequest.with(error))?;
            return Ok(Some(Call::Export { snapshot, since }));
        }
        ([_] | [_, _, "snapshots" | "export"], _) => return wrong("GET"),
        ([_, it, "rollback"], "POST") => VolumeAction::Rollback(name(it)?, json(body)?),
        (["volumes", _, "rollback" | "import"], _) => return wrong("POST"),
        _ => return Ok(None),
    };
    Ok(Some(Call::Change(Change { action: Action::Volume(action), flags: query(uri)? })))
}

pub(super) fn encode(action: &VolumeAction) -> (Method, String, Value) {
    let host_path = |name, host| format!("{}/hosts/{}", path(name), segment(host));
    match action {
        VolumeAction::Create(name, body) => (Method::PUT, path(name), json!(body)),
        VolumeAction::Update(name, body) => (Method::PATCH, path(name), json!(body)),
        VolumeAction::Delete(name) => (Method::DELETE, path(name), json!({})),
        VolumeAction::Allow(name, host, body) => (Method::PUT, host_path(name, host), json!(body)),
        VolumeAction::Revoke(name, host) => (Method::DELETE, host_path(name, host), json!({})),
        VolumeAction::Rollback(name, body) => (Method::POST, path(name) + "/rollback", json!(body)),
        VolumeAction::Drain => (Method::PUT, "drain".to_owned(), json!({})),
        VolumeAction::Undrain => (Method::DELETE, "drain".to_owned(), json!({})),
        VolumeAction::ForgetGateway(pool, number) => {
            (Method::DELETE, format!("pools/{}/gateways/{number}", segment(pool)), json!({}))
        }
        VolumeAction::Snapshot(names) => {
            (Method::POST, "snapshots".to_owned(), json!(SnapshotBody { names: names.clone() }))
        }
    }
}

pub(crate) fn export_path(snapshot: &Name, since: Option<&str>) -> String {
    with_query(&(path(snapshot) + "/export"), &ExportQuery { since: since.map(str::to_owned) })
}

pub(crate) fn import_path(volume: &Name, options: &Import) -> String {
    with_query(&format!("volumes/{volume}/import"), options)
}

fn path(name: &Name) -> String {
    format!("{}/{name}", if name.snapshot().is_some() { "snapshots" } else { "volumes" })
}
