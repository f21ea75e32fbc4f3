//! Prometheus metrics: the status, over HTTP on `metrics_address`.

mod families;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::future::pending;
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::control::Daemon;

const PATH: &str = "/metrics";
/// How long a connection may last.
const DEADLINE: Duration = Duration::from_secs(10);
/// Further clients wait in the socket's backlog.
const MAX_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// The socket that is in use, if there is one.
pub type Socket = watch::Sender<Option<net::TcpListener>>;

pub fn bind(address: Option<SocketAddr>) -> Result<Option<net::TcpListener>> {
    let bind = |address| {
        let bound = net::TcpListener::bind(address);
        bound.and_then(|socket| socket.set_nonblocking(true).map(|()| socket)).map_err(|error| {
            anyhow!("cannot serve metrics at {address}: {error}. Give another metrics_address")
        })
    };
    address.map(bind).transpose()
}

/// Where `socket` is bound.
pub fn address(socket: &Socket) -> Option<SocketAddr> {
    socket.borrow().as_ref()?.local_addr().ok()
}

/// Answers at whichever socket is in use, until it is dropped.
pub async fn serve(socket: &Socket, daemon: Arc<impl Daemon>) -> Infallible {
    let (mut current, mut clients, turn) = (socket.subscribe(), JoinSet::new(), Arc::default());
    loop {
        let own = current.borrow_and_update().as_ref().map(net::TcpListener::try_clone);
        let accepting = async {
            let Some(own) = own else { return pending().await };
            let listener = TcpListener::from_std(own?)?;
            loop {
                tokio::select! {
                    Some(_) = clients.join_next() => {}
                    accepted = listener.accept(), if clients.len() < MAX_CLIENTS => {
                        clients.spawn(converse(accepted?.0, daemon.clone(), Arc::clone(&turn)));
                    }
                }
            }
        };
        let stopped: std::io::Result<()> = tokio::select! {
            _ = current.changed() => Ok(()),
            failed = accepting => failed,
        };
        if let Err(error) = stopped {
            warn!("cannot accept at metrics_address for now: {error}");
            sleep(DEADLINE).await;
        }
    }
}

async fn converse(stream: TcpStream, daemon: Arc<impl Daemon>, turn: Arc<Mutex<()>>) {
    let service = hyper::service::service_fn(|request: hyper::Request<_>| {
        let (daemon, turn) = (daemon.clone(), turn.clone());
        let (method, is_known) = (request.method().clone(), request.uri().path() == PATH);
        async move {
            let (code, text) = match method {
                _ if !is_known => (StatusCode::NOT_FOUND, format!("The metrics are at {PATH}\n")),
                Method::GET | Method::HEAD => {
                    // One at a time, so that scrapers can take no more than one core.
                    let turn = turn.lock_owned().await;
                    let text = spawn_blocking(move || (families::text(daemon.status()), turn).0);
                    (StatusCode::OK, text.await?)
                }
                _ => (StatusCode::METHOD_NOT_ALLOWED, "Use GET\n".to_owned()),
            };
            let mut response = Response::new(Full::<Bytes>::from(text));
            *response.status_mut() = code;
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(prometheus_text::CONTENT_TYPE));
            headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            Ok::<_, tokio::task::JoinError>(response)
        }
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A client that stalls or talks nonsense loses only its own connection.
    _ = timeout(DEADLINE, connection).await;
}
