//! Calling a daemon.

use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::HOST;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::change::{Change, Outcome};
use crate::error::{Error, ErrorCode};
use crate::pipe::{STREAM_TIMEOUT, pipe};
use crate::routes::{self, VolumeQuery};
use crate::socket::{ShortPath, is_bound};
use crate::status::Status;
use crate::volume::{Import, Name};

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
    #[error("cannot read the stream to import")]
    Source(#[source] io::Error),
    /// The answer is not the JSON that this call gives.
    #[error("the daemon's answer cannot be read")]
    Malformed(#[from] serde_json::Error),
}

/// The stream of a snapshot, as the daemon sends it.
pub struct Export {
    /// About how long it is.
    pub estimated_bytes: Option<u64>,
    body: Incoming,
    client: Client,
}

impl Export {
    /// Its next bytes. `None` only once all of it has arrived.
    pub async fn next(&mut self) -> Result<Option<Bytes>, ClientError> {
        let frame = self.client.within(STREAM_TIMEOUT, self.body.frame()).await?.transpose();
        let frame = frame.map_err(|error| self.client.interrupted(error))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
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

    /// Pools, volumes or snapshots, as the daemon sent them.
    pub async fn volumes_json(&self, query: &VolumeQuery) -> Result<Vec<u8>, ClientError> {
        self.call(Method::GET, &query.path(), String::new()).await
    }

    /// Starts to export a snapshot, or its changes since another snapshot of the same volume.
    pub async fn export(
        &self,
        snapshot: &Name,
        since: Option<&str>,
    ) -> Result<Export, ClientError> {
        let path = routes::export_path(snapshot, since);
        let response = self.send(Method::GET, &path, Full::<Bytes>::default());
        let (head, body) = self.within(STREAM_TIMEOUT, response).await??.into_parts();
        let estimate = head.headers.get(routes::ESTIMATE_HEADER);
        let estimated_bytes = estimate.and_then(|it| it.to_str().ok()?.parse().ok());
        Ok(Export { estimated_bytes, body, client: self.clone() })
    }

    /// Applies a stream to a volume, and gives the outcome as the daemon sent it. A thread of its
    /// own reads `stream`.
    pub async fn import_json(
        &self,
        volume: &Name,
        options: &Import,
        stream: impl Read + Send + 'static,
    ) -> Result<Vec<u8>, ClientError> {
        let ((mut writer, body), (fail, failure)) = (pipe(), oneshot::channel());
        let feed =
            move || match io::copy(&mut io::BufReader::with_capacity(1 << 20, stream), &mut writer)
            {
                Ok(_) => writer.finish(),
                // The daemon has refused the stream, and its answer says why.
                Err(_) if writer.is_closed() => {}
                Err(error) => _ = fail.send(error),
            };
        thread::Builder::new().spawn(feed).map_err(ClientError::Source)?;
        let moved = Arc::new(Notify::new());
        let notify = moved.clone();
        let body = body.inspect_frame(move |_| notify.notify_one());
        let path = routes::import_path(volume, options);
        tokio::select! {
            biased;
            Ok(error) = failure => Err(ClientError::Source(error)),
            answer = async { self.read(self.send(Method::POST, &path, body).await?).await } => answer,
            () = async { while timeout(STREAM_TIMEOUT, moved.notified()).await.is_ok() {} } => {
                Err(ClientError::TimedOut(self.socket.clone()))
            }
        }
    }

    async fn call(&self, method: Method, uri: &str, body: String) -> Result<Vec<u8>, ClientError> {
        let limit = if method == Method::GET { REQUEST_TIMEOUT } else { CHANGE_TIMEOUT };
        let exchange =
            async { self.read(self.send(method, uri, Full::<Bytes>::from(body)).await?).await };
        self.within(limit, exchange).await?
    }

    /// Sends a request. An answer that is no success is an error.
    async fn send(
        &self,
        method: Method,
        uri: &str,
        body: impl Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    ) -> Result<Response<Incoming>, ClientError> {
        let request = Request::builder().method(method).uri(uri).header(HOST, "localhost");
        let request = request.body(body).expect("names are percent-encoded");
        let stream = TokioIo::new(self.connect().await?);
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        };
        let response = exchange.await.map_err(|error| self.interrupted(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let error = serde_json::from_slice(&self.read(response).await?);
        Err(ClientError::Daemon(error.unwrap_or_else(|_| ErrorCode::Unknown.with(status.as_str()))))
    }

    async fn read(&self, response: Response<Incoming>) -> Result<Vec<u8>, ClientError> {
        let body = response.into_body().collect().await;
        Ok(body.map_err(|error| self.interrupted(error))?.to_bytes().into())
    }

    async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, ClientError> {
        timeout(limit, work).await.map_err(|_| ClientError::TimedOut(self.socket.clone()))
    }

    fn interrupted(&self, error: hyper::Error) -> ClientError {
        ClientError::Interrupted(self.socket.clone(), io::Error::other(error))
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
