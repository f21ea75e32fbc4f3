//! The HTTP server that the control API and the metrics share: one request for each connection,
//! and a bound on connections and on the size of headers.

use std::error::Error;
use std::io;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::HttpService;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

const MAX_HEAD_BYTES: usize = 16 << 10;

pub type Response = hyper::Response<BoxBody<Bytes, io::Error>>;

/// Runs `serve` for each new connection, as a task in `clients`, until accepting fails.
/// Beyond `max_clients`, connections wait in the socket's backlog.
pub async fn accept_all<S, F: Future<Output = ()> + Send + 'static>(
    accept: impl AsyncFn() -> io::Result<S>,
    clients: &mut JoinSet<()>,
    max_clients: usize,
    serve: impl Fn(S) -> F,
) -> io::Error {
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = accept(), if clients.len() < max_clients => match accepted {
                Ok(stream) => _ = clients.spawn(serve(stream)),
                Err(error) => return error,
            },
        }
    }
}

/// A future that answers one request on `stream`. The caller must give it a deadline.
pub fn connection<T, S>(stream: T, service: S) -> http1::Connection<TokioIo<T>, S>
where
    T: AsyncRead + AsyncWrite + Unpin,
    S: HttpService<
            Incoming,
            ResBody = BoxBody<Bytes, io::Error>,
            Error: Into<Box<dyn Error + Send + Sync>>,
        >,
{
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
}

pub fn response(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    let mut response =
        Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// When a connection is cut. Its call moves that as it goes on.
#[derive(Clone)]
pub struct Deadline(watch::Sender<Instant>);

impl Deadline {
    pub fn after(time: Duration) -> Self {
        Self(watch::Sender::new(Instant::now() + time))
    }

    pub fn reset(&self, time: Duration) {
        self.0.send_replace(Instant::now() + time);
    }

    pub async fn passed(&self) {
        let mut deadline = self.0.subscribe();
        loop {
            let current = *deadline.borrow_and_update();
            if timeout_at(current, deadline.changed()).await.is_err() {
                return;
            }
        }
    }
}
