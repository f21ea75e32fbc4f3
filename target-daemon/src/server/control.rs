//! Answering the calls of the control API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Size;
use farblock_target_api::routes::{self, Call};
use farblock_target_api::status::Host;
use farblock_target_api::{CHANGE_TIMEOUT, Error, ErrorCode, Item, Nqn, REQUEST_TIMEOUT, Status};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use super::http::{self, Deadline, Response};
use super::service::{CallQueue, Service, parse_address};
use super::streams;
use crate::config::GROUP_PREFIX;

pub(super) const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_CLIENTS: usize = 1024;
const JSON: &str = "application/json";

/// Answers clients until the future is dropped. `clients` then holds the open connections.
pub async fn serve(
    listener: UnixListener,
    clients: &mut JoinSet<()>,
    queue: Arc<CallQueue<impl Service>>,
) -> Infallible {
    loop {
        let serve = |(stream, _)| serve_client(stream, queue.clone());
        let error = http::accept_all(|| listener.accept(), clients, MAX_CLIENTS, serve).await;
        warn!("cannot accept on the control socket: {error}");
        sleep(Duration::from_secs(1)).await;
    }
}

/// A client that stalls or sends nonsense loses only its own connection.
async fn serve_client(stream: UnixStream, queue: Arc<CallQueue<impl Service>>) {
    let deadline = Deadline::after(REQUEST_TIMEOUT);
    let service = service_fn(|request| {
        let answer = answer(request, &queue, deadline.clone());
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(|error| error_response(&error))) }
    });
    tokio::select! {
        _ = http::connection(stream, service) => {}
        () = deadline.passed() => {}
    }
}

async fn answer(
    request: Request<Incoming>,
    queue: &CallQueue<impl Service>,
    deadline: Deadline,
) -> Result<Response, Error> {
    let ((head, body), volumes) = (request.into_parts(), || queue.service.volumes().cloned());
    if let Some((volume, options)) = routes::decode_import(&head.method, &head.uri)? {
        let outcome = streams::import(volumes()?, volume, options, body, deadline).await?;
        return Ok(json_response(StatusCode::OK, &outcome));
    }
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(|error| {
        ErrorCode::InvalidRequest.with(match error.is::<LengthLimitError>() {
            true => format!(
                "the body is over the limit of {}. Make so large a change in the file, and reload",
                Size(MAX_BODY_BYTES as u64)
            ),
            false => format!("cannot read the body: {error}"),
        })
    })?;
    Ok(match routes::decode(&head.method, &head.uri, &body.to_bytes())? {
        Call::Status => json_response(StatusCode::OK, &queue.service.status()),
        Call::Hosts => json_response(StatusCode::OK, &queue.service.status().hosts),
        Call::Show(item) => {
            json_response(StatusCode::OK, &status_of(&item, &queue.service.status())?)
        }
        Call::Change(change) => {
            deadline.reset(REQUEST_TIMEOUT + CHANGE_TIMEOUT);
            json_response(StatusCode::OK, &queue.change(change).await?)
        }
        Call::Volumes(query) => {
            http::response(StatusCode::OK, JSON, volumes()?.query(&query)? + "\n")
        }
        Call::Export { snapshot, since } => {
            streams::export(volumes()?, snapshot, since, deadline).await?
        }
        Call::WrongMethod(methods) => {
            let error = ErrorCode::MethodNotAllowed.with(format!("this path takes {methods}"));
            let mut response = error_response(&error);
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
            response
        }
    })
}

/// The part of the status that describes one item.
fn status_of(item: &Item, status: &Status) -> Result<Value, Error> {
    let subsystem = |nqn: &Nqn| status.subsystems.iter().find(|it| it.nqn == nqn.as_str());
    let defined = |host: &Nqn| {
        let host = host.as_str();
        status.hosts.iter().find(|it| it.nqn == host || it.name.as_deref() == Some(host))
    };
    let found = match item {
        Item::DefinedHost(host) => json!(defined(host)),
        Item::Listener(address) => {
            let address = parse_address(address)?.to_string();
            let mut listeners = status.listeners.iter();
            json!(listeners.find(|it| it.address == address || it.configured == address))
        }
        Item::Referral(address) => {
            let address = parse_address(address)?.to_string();
            json!(status.referrals.iter().find(|it| it.configured == address))
        }
        Item::Pool(name) => json!(status.pools.iter().find(|it| it.name == *name)),
        Item::Subsystem(nqn) => json!(subsystem(nqn)),
        Item::Namespace(nqn, nsid) => {
            json!(subsystem(nqn).and_then(|it| it.namespaces.iter().find(|it| it.id == nsid.0)))
        }
        Item::Host(nqn, host) => json!(subsystem(nqn).and_then(|subsystem| {
            let host = defined(host).map_or(host.as_str(), |it| &it.nqn);
            let is_group = |it: &String| host.strip_prefix(GROUP_PREFIX) == Some(it);
            if subsystem.groups.iter().any(is_group) {
                return Some(Host { nqn: host.to_owned(), ..Host::default() });
            }
            let nqn = subsystem.hosts.iter().find(|it| *it == host)?.clone();
            let caps = *subsystem.host_limits.get(&nqn).unwrap_or(&subsystem.each_host_limits);
            let connected = subsystem.connected_hosts.iter().find(|it| it.nqn == nqn).cloned();
            Some(connected.unwrap_or(Host { nqn, caps, ..Host::default() }))
        })),
    };
    if found.is_null() { Err(Error::not_found(item)) } else { Ok(found) }
}

fn error_response(error: &Error) -> Response {
    let status = StatusCode::from_u16(error.code.http_status()).expect("it has three digits");
    json_response(status, error)
}

fn json_response(status: StatusCode, body: &impl Serialize) -> Response {
    let json = serde_json::to_string_pretty(body).expect("every key is text");
    http::response(status, JSON, json + "\n")
}
