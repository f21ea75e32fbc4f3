//! The control API: JSON over HTTP, on a Unix socket that only its owner may use.

mod socket;
pub mod status;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

pub use socket::Socket;
use status::Status;

const STATUS_PATH: &str = "/v1/status";
/// How long either end gives a connection.
const DEADLINE: Duration = Duration::from_secs(10);
/// Further clients wait in the socket's backlog.
const MAX_CLIENTS: usize = 64;

/// Answers clients until it is dropped. `clients` holds the connections that are then left.
pub async fn serve(
    listener: UnixListener,
    clients: &mut JoinSet<()>,
    status: impl Fn() -> Status + Send + Sync + 'static,
) -> Infallible {
    let status = Arc::new(status);
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(converse(stream, status.clone())),
                Err(error) => {
                    warn!("cannot accept on the control socket: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn converse(stream: UnixStream, status: Arc<impl Fn() -> Status>) {
    let service = hyper::service::service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(answer(&request, &*status)))
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    // A client that stalls or talks nonsense loses only its own connection.
    _ = timeout(DEADLINE, connection).await;
}

fn answer<B>(request: &Request<B>, status: impl Fn() -> Status) -> Response<Full<Bytes>> {
    let wrong = json!({ "error": format!("there is no such call. Try GET {STATUS_PATH}") });
    match (request.method(), request.uri().path()) {
        (&Method::GET, STATUS_PATH) => respond(StatusCode::OK, &status()),
        (_, STATUS_PATH) => {
            let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, &wrong);
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET"));
            response
        }
        _ => respond(StatusCode::NOT_FOUND, &wrong),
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
    let stream = socket::connect(socket).await?;
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::get(STATUS_PATH).header(HOST, "localhost");
        let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(response.into_body().collect().await?.to_bytes())
    };
    let late = |_| anyhow!("it does not answer. It may be waiting for a drive: see its log");
    let answer = timeout(DEADLINE, exchange).await.map_err(late).flatten();
    answer.with_context(|| format!("cannot get the status of the daemon at {}", socket.display()))
}
