//! The two calls whose bodies can be of any length: export and import.
//!
//! A thread does each one's I/O, through a bounded pipe. If the connection ends, so does the thread.

use std::sync::Arc;

use farblock_target_api::pipe::{STREAM_TIMEOUT, pipe};
use farblock_target_api::routes::ESTIMATE_HEADER;
use farblock_target_api::volume::{Import, Name};
use farblock_target_api::{Error, ErrorCode, Outcome, REQUEST_TIMEOUT};
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::http::{self, Deadline, Response};
use crate::volumes::Volumes;

pub async fn export(
    volumes: Arc<Volumes>,
    snapshot: Name,
    since: Option<Name>,
    deadline: Deadline,
) -> Result<Response, Error> {
    deadline.reset(STREAM_TIMEOUT);
    let name = snapshot.clone();
    let prepared = spawn_blocking(move || volumes.export(&name, since.as_ref())).await;
    let export = prepared.map_err(|error| ErrorCode::Conflict.with(error))??;
    let (mut response, (mut writer, body)) =
        (http::response(StatusCode::OK, "application/octet-stream", ""), pipe());
    response.headers_mut().insert(ESTIMATE_HEADER, export.estimated_bytes().into());
    *response.body_mut() = body.inspect_frame(move |_| deadline.reset(STREAM_TIMEOUT)).boxed();
    spawn_blocking(move || match export.write(&mut writer) {
        Ok(()) => {
            info!("exported {snapshot}");
            writer.finish();
        }
        Err(error) => warn!("the export of {snapshot} has failed: {error:#}"),
    });
    Ok(response)
}

pub async fn import(
    volumes: Arc<Volumes>,
    volume: Name,
    options: Import,
    mut body: Incoming,
    deadline: Deadline,
) -> Result<Outcome, Error> {
    deadline.reset(STREAM_TIMEOUT);
    let ((writer, stream), moved) = (pipe(), deadline.clone());
    // The body is read on after a refusal, or the client could fail to send before it has read that.
    tokio::spawn(async move {
        while let Ok(frame) = body.frame().await.transpose() {
            let is_last = frame.is_none();
            if writer.send(frame.map(|frame| frame.into_data().unwrap_or_default())).await {
                moved.reset(STREAM_TIMEOUT);
            }
            if is_last {
                break;
            }
        }
    });
    let outcome = spawn_blocking(move || volumes.import(&volume, &options, stream)).await;
    deadline.reset(REQUEST_TIMEOUT);
    outcome.map_err(Error::unfinished)?
}
