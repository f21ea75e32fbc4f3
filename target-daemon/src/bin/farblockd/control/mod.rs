//! The control API: JSON over HTTP, on a Unix socket that only its owner may use.

pub mod calls;
mod client;
mod routes;
pub mod shown;
mod socket;
pub mod status;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farblock_fabric::Size;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tracing::warn;

use calls::{Change, Item, Outcome, Refusal};
pub use client::{change, fetch_status};
use routes::Call;
pub use socket::{NoDaemon, Socket};
use status::Status;

/// How long either end gives a connection, and one that asks for a change.
const DEADLINE: Duration = Duration::from_secs(10);
const CHANGE_DEADLINE: Duration = Duration::from_secs(300);
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: usize = 64 << 10;
/// Further clients wait in the socket's backlog.
const MAX_CLIENTS: usize = 1024;

/// What the calls act on.
pub trait Daemon: Send + Sync + 'static {
    fn status(&self) -> Status;

    /// This may block, and is not called again before it returns.
    fn change(&self, change: &Change) -> Result<Outcome, Refusal>;
}

/// A daemon, and the line in which changes wait for it.
pub struct Desk<D> {
    pub daemon: Arc<D>,
    line: Arc<Mutex<()>>,
}

impl<D: Daemon> Desk<D> {
    pub fn new(daemon: Arc<D>) -> Arc<Self> {
        Arc::new(Self { daemon, line: Arc::default() })
    }

    /// If this is dropped, a change that has begun is finished, and one that hasn't is not made.
    pub async fn change(&self, change: Change) -> Result<Outcome, Refusal> {
        let (turn, daemon) = (self.line.clone().lock_owned().await, self.daemon.clone());
        let changed = spawn_blocking(move || {
            let outcome = daemon.change(&change);
            drop((daemon, turn));
            outcome
        });
        changed.await.unwrap_or_else(|error| Err(Refusal::Unfinished(error.to_string())))
    }
}

/// Answers clients until it is dropped. `clients` holds the connections that are then left.
pub async fn serve(
    listener: UnixListener,
    clients: &mut JoinSet<()>,
    desk: Arc<Desk<impl Daemon>>,
) -> Infallible {
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(converse(stream, desk.clone())),
                Err(error) => {
                    warn!("cannot accept on the control socket: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn converse(stream: UnixStream, desk: Arc<Desk<impl Daemon>>) {
    let is_changing = AtomicBool::new(false);
    let service = hyper::service::service_fn(|request| {
        let answer = answer(request, &desk, &is_changing);
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(|refusal| refuse(&refusal))) }
    });
    let mut connection = pin!(
        hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    );
    // A client that stalls or talks nonsense loses only its own connection.
    if timeout(DEADLINE, &mut connection).await.is_err() && is_changing.load(Relaxed) {
        _ = timeout(CHANGE_DEADLINE, connection).await;
    }
}

async fn answer(
    request: Request<impl Body<Error: Error + Send + Sync + 'static>>,
    desk: &Desk<impl Daemon>,
    is_changing: &AtomicBool,
) -> Result<Response<Full<Bytes>>, Refusal> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
    let body = body.map_err(|error| {
        Refusal::Invalid(match error.is::<LengthLimitError>() {
            true => format!(
                "the body is over the limit of {}. Make so large a change in the file, and reload",
                Size(MAX_BODY_BYTES as u64)
            ),
            false => format!("cannot read the body: {error}"),
        })
    })?;
    Ok(match routes::read(&head.method, &head.uri, &body.to_bytes())? {
        Call::Status => respond(StatusCode::OK, &desk.daemon.status()),
        Call::Show(item) => {
            let found = part(desk.daemon.status(), &item);
            respond(StatusCode::OK, &found.ok_or_else(|| Refusal::missing(&item))?)
        }
        Call::Change(change) => {
            is_changing.store(true, Relaxed);
            respond(StatusCode::OK, &desk.change(change).await?)
        }
        Call::WrongMethod(methods) => {
            let error = json!({ "error": format!("this path takes {methods}") });
            let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, &error);
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
            response
        }
    })
}

/// What the status says of one item.
fn part(Status { listeners, referrals, subsystems, .. }: Status, item: &Item) -> Option<Value> {
    let subsystem = |nqn: &farblock_nvme::Nqn| subsystems.iter().find(|it| it.nqn == nqn.as_str());
    Some(match item {
        Item::Listener(address) => {
            json!(
                listeners
                    .iter()
                    .find(|it| [&it.address, &it.configured].contains(&&address.to_string()))?
            )
        }
        Item::Referral(address) => {
            json!(referrals.iter().find(|it| it.configured == address.to_string())?)
        }
        Item::Subsystem(nqn) => json!(subsystem(nqn)?),
        Item::Namespace(nqn, id) => {
            json!(subsystem(nqn)?.namespaces.iter().find(|it| it.id == *id)?)
        }
        Item::Host(nqn, host) => {
            let subsystem = subsystem(nqn)?;
            let nqn = subsystem.hosts.iter().find(|it| *it == host.as_str())?.clone();
            let caps = *subsystem.host_limits.get(&nqn).unwrap_or(&subsystem.each_host_limits);
            let connected = subsystem.connected_hosts.iter().find(|it| it.nqn == nqn).cloned();
            json!(connected.unwrap_or(status::Host { nqn, caps, ..Default::default() }))
        }
    })
}

fn refuse(refusal: &Refusal) -> Response<Full<Bytes>> {
    let code = match refusal {
        Refusal::Invalid(_) => StatusCode::BAD_REQUEST,
        Refusal::Missing(_) => StatusCode::NOT_FOUND,
        Refusal::Conflict(_) => StatusCode::CONFLICT,
        Refusal::Unfinished(_) => StatusCode::INTERNAL_SERVER_ERROR,
    };
    respond(code, &json!({ "error": refusal.to_string() }))
}

fn respond(code: StatusCode, body: &impl Serialize) -> Response<Full<Bytes>> {
    let mut json = serde_json::to_vec_pretty(body).expect("every key is text");
    json.push(b'\n');
    let mut response = Response::new(Full::from(json));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
