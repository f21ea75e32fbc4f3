//! Calling a daemon.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use crate::change::{Change, Outcome};
use crate::error::{Error, ErrorCode};
use crate::routes;
use crate::socket::{ShortPath, is_bound};
use crate::status::Status;

/// How long either end waits for a call that changes nothing.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

/// Calls the daemon at one control socket, on a new connection each time. It needs a Tokio runtime.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
}

/// Why a call has no answer, or is refused. Each path is that of the control socket.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    #[error(transparent)]
    Daemon(Error),
    #[error(
        "no daemon is running at {0}. Start one, or give the --control, --state-dir or --config \
         that it was started with"
    )]
    NoDaemon(PathBuf),
    /// A daemon is running, and may be serving hosts, but cannot be reached.
    #[error("a daemon is running, but its socket {0} has been removed. Restart it")]
    SocketRemoved(PathBuf),
    /// The socket's backlog is full.
    #[error("too many clients are waiting at {0}. Try again")]
    Busy(PathBuf),
    #[error("permission denied for {0}. Run this as the daemon's user")]
    PermissionDenied(PathBuf),
    #[error("cannot connect to {0}")]
    Connect(PathBuf, #[source] io::Error),
    /// The connection ended before the answer came. A change may have been made.
    #[error("cannot ask the daemon at {0}")]
    Interrupted(PathBuf, #[source] io::Error),
    /// No answer came in time. A change may still be made.
    #[error(
        "cannot ask the daemon at {0}: it does not answer. It may be waiting for a drive: see its \
         log"
    )]
    TimedOut(PathBuf),
    /// The answer is not the JSON that this call gives.
    #[error("the daemon's answer cannot be read")]
    Malformed(#[from] serde_json::Error),
}

impl Client {
    /// A client of the daemon at `socket`, which is `/run/farblock/control` by default for root.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into() }
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        Ok(serde_json::from_slice(&self.status_json().await?)?)
    }

    /// The status as the daemon sent it, with any fields that are newer than this crate.
    pub async fn status_json(&self) -> Result<Vec<u8>, ClientError> {
        self.call(Method::GET, routes::STATUS_PATH, String::new()).await
    }

    /// Makes a change, and waits until it has taken effect.
    pub async fn change(&self, change: &Change) -> Result<Outcome, ClientError> {
        Ok(serde_json::from_slice(&self.change_json(change).await?)?)
    }

    /// Makes a change, and gives its outcome as the daemon sent it.
    pub async fn change_json(&self, change: &Change) -> Result<Vec<u8>, ClientError> {
        let (method, uri, body) = routes::encode(change);
        self.call(method, &uri, body.to_string()).await
    }

    async fn call(&self, method: Method, uri: &str, body: String) -> Result<Vec<u8>, ClientError> {
        let timeout = if method == Method::GET { REQUEST_TIMEOUT } else { CHANGE_TIMEOUT };
        let request = Request::builder().method(method).uri(uri).header(HOST, "localhost");
        let request = request.body(Full::<Bytes>::from(body)).expect("names are percent-encoded");
        let stream = TokioIo::new(self.connect().await?);
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let response = sender.send_request(request).await?;
            hyper::Result::Ok((response.status(), response.into_body().collect().await?.to_bytes()))
        };
        let Ok(answer) = tokio::time::timeout(timeout, exchange).await else {
            return Err(ClientError::TimedOut(self.socket.clone()));
        };
        let interrupted = |error| ClientError::Interrupted(self.socket.clone(), error);
        let (status, body) = answer.map_err(io::Error::other).map_err(interrupted)?;
        if status.is_success() {
            return Ok(body.into());
        }
        let error = serde_json::from_slice(&body);
        Err(ClientError::Daemon(error.unwrap_or_else(|_| ErrorCode::Unknown.with(status.as_str()))))
    }

    async fn connect(&self) -> Result<UnixStream, ClientError> {
        let path = self.socket.clone();
        let connect = async { UnixStream::connect(ShortPath::to(&path)?.as_path()).await };
        connect.await.map_err(|error| match error.kind() {
            // A cluster manager takes `NoDaemon` to mean that this node serves nothing.
            ErrorKind::NotFound if is_bound(&path) => ClientError::SocketRemoved(path),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NoDaemon(path),
            ErrorKind::WouldBlock => ClientError::Busy(path),
            ErrorKind::PermissionDenied => ClientError::PermissionDenied(path),
            _ => ClientError::Connect(path, error),
        })
    }
}
