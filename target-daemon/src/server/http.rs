//! The HTTP server that the control API and the metrics share: one request for each connection,
//! and a bound on connections and on the size of headers.

use std::error::Error;
use std::io;

use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::HttpService;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

const MAX_HEAD_BYTES: usize = 16 << 10;

pub type Response = hyper::Response<Full<Bytes>>;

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
    S: HttpService<Incoming, ResBody = Full<Bytes>, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
}

pub fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
