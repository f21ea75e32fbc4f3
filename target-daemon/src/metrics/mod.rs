//! Prometheus metrics: the status, over HTTP on `metrics_address`.

mod families;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::{self, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use anyhow::{Result, anyhow};
use farblock_target_api::REQUEST_TIMEOUT;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::server::{CallQueue, Service, http};

const PATH: &str = "/metrics";
const MAX_CLIENTS: usize = 16;

/// The listening socket, if there is one. A reload may replace it.
pub type Socket = watch::Sender<Option<net::TcpListener>>;

pub fn bind(address: Option<SocketAddr>) -> Result<Option<net::TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let bound = net::TcpListener::bind(address).or_else(|error| match error.kind() {
        io::ErrorKind::AddrNotAvailable => bind_ahead(address),
        _ => Err(error),
    });
    bound.and_then(|socket| socket.set_nonblocking(true).map(|()| Some(socket))).map_err(|error| {
        anyhow!("cannot serve metrics at {address}: {error}. Give another metrics_address")
    })
}

/// Binds to an address that this machine does not have yet, so that hosts are served meanwhile.
fn bind_ahead(address: SocketAddr) -> io::Result<net::TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ip_freebind(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, 128)?;
    tracing::warn!("metrics cannot be reached until this machine has the address {}", address.ip());
    Ok(socket.into())
}

pub fn address(socket: &Socket) -> Option<SocketAddr> {
    socket.borrow().as_ref()?.local_addr().ok()
}

/// Answers at whichever socket is current, until the future is dropped.
pub async fn serve(socket: &Socket, service: Arc<impl Service>) -> Infallible {
    let (mut current, mut clients) = (socket.subscribe(), JoinSet::new());
    // One scrape runs at a time, so that scrapers can take no more than one core.
    let (scrapes, latest) = (CallQueue::new(service), Arc::<Latest>::default());
    loop {
        let listener = current.borrow_and_update().as_ref().map(net::TcpListener::try_clone);
        let accepting = async {
            let Some(listener) = listener else { return pending().await };
            let listener = match listener.and_then(TcpListener::from_std) {
                Ok(listener) => listener,
                Err(error) => return error,
            };
            let serve = |(stream, _)| serve_client(stream, scrapes.clone(), latest.clone());
            http::accept_all(|| listener.accept(), &mut clients, MAX_CLIENTS, serve).await
        };
        let error = tokio::select! {
            _ = current.changed() => continue,
            error = accepting => error,
        };
        warn!("cannot accept at metrics_address for now: {error}");
        sleep(REQUEST_TIMEOUT).await;
    }
}

/// The newest text, for as long as some client is still reading it, and when it was made.
#[derive(Default)]
struct Latest(Mutex<Option<(Weak<String>, Instant)>>);

/// Lets a response own a text that others share.
struct Shared(Arc<String>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Latest {
    /// Clients that read at the same time share one text, which with thousands of volumes is tens
    /// of megabytes. Each has `REQUEST_TIMEOUT` to read it, so at most two texts exist at once.
    fn text(&self, make: impl FnOnce() -> String) -> Bytes {
        let mut latest = self.0.lock().unwrap();
        let recent = latest.as_ref().filter(|(_, made)| made.elapsed() < REQUEST_TIMEOUT);
        let text = recent.and_then(|(text, _)| text.upgrade()).unwrap_or_else(|| {
            let text = Arc::new(make());
            *latest = Some((Arc::downgrade(&text), Instant::now()));
            text
        });
        Bytes::from_owner(Shared(text))
    }
}

/// A client that stalls or sends nonsense loses only its own connection.
async fn serve_client(
    stream: TcpStream,
    scrapes: Arc<CallQueue<impl Service>>,
    latest: Arc<Latest>,
) {
    let service = service_fn(async |request: Request<Incoming>| {
        let (status, text) = if request.uri().path() != PATH {
            (StatusCode::NOT_FOUND, format!("The metrics are at {PATH}\n").into())
        } else if matches!(*request.method(), Method::GET | Method::HEAD) {
            let latest = latest.clone();
            (
                StatusCode::OK,
                scrapes.run(move |it| latest.text(|| families::text(it.status()))).await?,
            )
        } else {
            (StatusCode::METHOD_NOT_ALLOWED, "Use GET\n".into())
        };
        let mut response = http::response(status, CONTENT_TYPE, text);
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        Ok::<_, JoinError>(response)
    });
    _ = timeout(REQUEST_TIMEOUT, http::connection(stream, service)).await;
}
