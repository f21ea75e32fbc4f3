//! Calling a daemon.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper::http::request;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::time::timeout;

use super::calls::Change;
use super::{CHANGE_DEADLINE, DEADLINE, routes, socket};

/// The status of the daemon at `socket`, as JSON.
pub async fn fetch_status(socket: &Path) -> Result<Bytes> {
    call(socket, Request::get(routes::STATUS_PATH), Vec::new(), DEADLINE).await
}

/// The outcome, as JSON.
pub async fn change(socket: &Path, change: &Change) -> Result<Bytes> {
    let (method, path, body) = routes::write(change);
    call(
        socket,
        Request::builder().method(method).uri(path),
        serde_json::to_vec(&body)?,
        CHANGE_DEADLINE,
    )
    .await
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
