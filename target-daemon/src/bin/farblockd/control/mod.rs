//! The control API: JSON over HTTP, on a Unix socket that only its owner may use.

mod socket;
pub mod status;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::error::Error;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes};
use hyper::header::{ALLOW, CONTENT_TYPE, HOST, HeaderValue};
use hyper::http::request;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tracing::warn;

pub use socket::Socket;
use status::Status;

const STATUS_PATH: &str = "/v1/status";
const ANA_PATH: &str = "/v1/ana";
/// How long either end gives a connection, and one that asks for a change.
const DEADLINE: Duration = Duration::from_secs(10);
const CHANGE_DEADLINE: Duration = Duration::from_secs(300);
const MAX_BODY_BYTES: usize = 64 << 10;
/// Further clients wait in the socket's backlog.
const MAX_CLIENTS: usize = 64;

/// What `PUT /v1/ana` takes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnaChange {
    pub group: u32,
    pub state: String,
    /// `None` for all.
    pub listener: Option<String>,
}

/// What the calls act on.
pub trait Daemon: Send + Sync + 'static {
    fn status(&self) -> Status;

    /// This may block.
    fn set_ana(&self, change: &AnaChange) -> Result<()>;
}

/// Answers clients until it is dropped. `clients` holds the connections that are then left.
pub async fn serve(
    listener: UnixListener,
    clients: &mut JoinSet<()>,
    daemon: Arc<impl Daemon>,
) -> Infallible {
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(converse(stream, daemon.clone())),
                Err(error) => {
                    warn!("cannot accept on the control socket: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn converse(stream: UnixStream, daemon: Arc<impl Daemon>) {
    let is_changing = AtomicBool::new(false);
    let service = hyper::service::service_fn(|request| {
        let answer = answer(request, daemon.clone(), &is_changing);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut connection = pin!(
        hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    // A client that stalls or talks nonsense loses only its own connection.
    if timeout(DEADLINE, &mut connection).await.is_err() && is_changing.load(Relaxed) {
        _ = timeout(CHANGE_DEADLINE, connection).await;
    }
}

async fn answer(
    request: Request<impl Body<Error: Error + Send + Sync + 'static>>,
    daemon: Arc<impl Daemon>,
    is_changing: &AtomicBool,
) -> Response<Full<Bytes>> {
    let refuse = |code, text: String| respond(code, &json!({ "error": text }));
    let wrong = format!("there is no such call. Try GET {STATUS_PATH} or PUT {ANA_PATH}");
    match (request.method(), request.uri().path()) {
        (&Method::GET, STATUS_PATH) => respond(StatusCode::OK, &daemon.status()),
        (&Method::PUT, ANA_PATH) => {
            let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
            let change =
                body.and_then(|body| Ok(serde_json::from_slice::<AnaChange>(&body.to_bytes())?));
            let change = match change {
                Ok(change) => change,
                Err(error) => return refuse(StatusCode::BAD_REQUEST, error.to_string()),
            };
            is_changing.store(true, Relaxed);
            let changed = spawn_blocking(move || daemon.set_ana(&change).map(|()| daemon.status()));
            match changed.await.map_err(Into::into).flatten() {
                Ok(status) => respond(StatusCode::OK, &status),
                Err(error) => refuse(StatusCode::CONFLICT, format!("{error:#}")),
            }
        }
        (_, path @ (STATUS_PATH | ANA_PATH)) => {
            let mut response = refuse(StatusCode::METHOD_NOT_ALLOWED, wrong);
            let method = if path == ANA_PATH { "PUT" } else { "GET" };
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(method));
            response
        }
        _ => refuse(StatusCode::NOT_FOUND, wrong),
    }
}

fn respond(code: StatusCode, body: &impl Serialize) -> Response<Full<Bytes>> {
    let mut json = serde_json::to_vec_pretty(body).expect("every key is text");
    json.push(b'\n');
    let mut response = Response::new(Full::from(json));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// The status of the daemon at `socket`, as JSON.
pub async fn fetch_status(socket: &Path) -> Result<Bytes> {
    call(socket, Request::get(STATUS_PATH), Vec::new(), DEADLINE).await
}

pub async fn set_ana(socket: &Path, change: &AnaChange) -> Result<()> {
    call(socket, Request::put(ANA_PATH), serde_json::to_vec(change)?, CHANGE_DEADLINE)
        .await
        .map(drop)
}

async fn call(
    socket: &Path,
    request: request::Builder,
    body: Vec<u8>,
    limit: Duration,
) -> Result<Bytes> {
    let stream = socket::connect(socket).await?;
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = request.header(HOST, "localhost").body(Full::<Bytes>::from(body))?;
        let response = sender.send_request(request).await?;
        anyhow::Ok((response.status(), response.into_body().collect().await?.to_bytes()))
    };
    let late = |_| anyhow!("it does not answer. It may be waiting for a drive: see its log");
    let answer = timeout(limit, exchange).await.map_err(late).flatten();
    let (code, body) =
        answer.with_context(|| format!("cannot ask the daemon at {}", socket.display()))?;
    if code.is_success() {
        return Ok(body);
    }
    let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
    bail!("{}", refusal["error"].as_str().unwrap_or(code.as_str()))
}
