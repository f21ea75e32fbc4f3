use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use farblock_target_api::socket::ShortPath;
use farblock_target_api::{
    Action, Change, Client, ClientError, Error, ErrorCode, Outcome, REQUEST_TIMEOUT, Status,
};
use tokio::task::{JoinSet, spawn_blocking};

use super::control::MAX_BODY_BYTES;
use super::*;

struct Empty;

impl Service for Empty {
    fn status(&self) -> Status {
        Status { version: "9".into(), ..Status::default() }
    }

    fn change(&self, _: &Change) -> Result<Outcome, Error> {
        Err(ErrorCode::Conflict.with("there is no group"))
    }

    fn volumes(&self) -> Result<&Arc<crate::volumes::Volumes>, Error> {
        Err(ErrorCode::NotFound.with("there is no pool"))
    }
}

/// Answers on `socket` while `calls` runs.
async fn serving<T>(socket: &Socket, calls: impl Future<Output = T>) -> T {
    let (mut clients, queue) = (JoinSet::new(), CallQueue::new(Arc::new(Empty)));
    tokio::select! {
        never = control::serve(socket.listener().unwrap(), &mut clients, queue) => match never {},
        result = calls => result,
    }
}

#[tokio::test]
async fn calls_travel_over_a_private_socket_however_deep_it_lies() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("deep".repeat(40)).join("control");
    let (socket, client) = (Socket::bind(&path).unwrap(), Client::new(&path));
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let _silent_client = UnixStream::connect(ShortPath::to(&path).unwrap().as_path()).unwrap();
    assert_eq!(serving(&socket, client.status()).await.unwrap().version, "9");
    let refused = serving(&socket, client.change(&Action::Reload.into())).await;
    let wanted = ErrorCode::Conflict.with("there is no group");
    assert!(matches!(refused, Err(ClientError::Daemon(error)) if error == wanted));
    drop(socket);
    assert!(client.status().await.err().unwrap().to_string().contains("no daemon is running"));
}

#[tokio::test]
async fn a_deleted_socket_is_not_taken_for_a_dead_daemon_however_deep_it_lay() {
    let dir = tempfile::tempdir().unwrap();
    let error_at = async |path| Client::new(path).status().await.err().unwrap();
    for folder in ["near".to_owned(), "deep".repeat(40)] {
        let path = dir.path().join(folder).join("control");
        let socket = Socket::bind(&path).unwrap();
        let folder = path.parent().unwrap();
        let changes: [&dyn Fn() -> _; 3] =
            [&|| fs::remove_file(&path), &|| fs::remove_dir(folder), &|| fs::create_dir(folder)];
        for change in changes {
            change().unwrap();
            let error = error_at(path.clone()).await;
            assert!(error.to_string().contains("has been removed"), "{error}");
            for other in [folder.join("other"), dir.path().join("control")] {
                assert!(matches!(error_at(other).await, ClientError::NoDaemon(_)));
            }
        }
        drop(socket);
        assert!(matches!(error_at(path).await, ClientError::NoDaemon(_)));
    }
}

#[tokio::test]
async fn only_a_dead_socket_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let (path, file) = (dir.path().join("control"), dir.path().join("file"));
    let refusal = |path| Socket::bind(path).err().unwrap().to_string();
    let live = UnixListener::bind(&path).unwrap();
    assert!(refusal(&path).contains("a running process"));
    drop(live);
    Socket::bind(&path).unwrap();

    fs::write(&file, "data").unwrap();
    assert!(refusal(&file).contains("not a socket"));
    assert_eq!(fs::read(&file).unwrap(), b"data");
}

#[tokio::test]
async fn a_wrong_call_gets_its_http_status_and_its_code() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("control");
    let socket = Socket::bind(&path).unwrap();
    let change = r#"{"group": 1, "state": "optimized"}"#;
    let too_long = " ".repeat(MAX_BODY_BYTES + 1 - change.len()) + change;
    for (line, body, status, code) in [
        ("GET /v2/status", "", 404, "no_such_route"),
        ("GET /v1/other", "", 404, "no_such_route"),
        ("POST /v1/other", "", 404, "no_such_route"),
        ("GET /v1/subsystems/a", "", 404, "not_found"),
        ("POST /v1/status", "", 405, "method_not_allowed"),
        ("POST /v1/subsystems/a", "", 405, "method_not_allowed"),
        ("GET /v1/subsystems/a/promote", "", 405, "method_not_allowed"),
        ("GET /v1/volumes/a/other", "", 404, "no_such_route"),
        ("PUT /v1/volumes", "", 405, "method_not_allowed"),
        ("GET /v1/volumes/a/import", "", 405, "method_not_allowed"),
        ("PUT /v1/volumes/12", "", 400, "invalid_request"),
        ("PUT /v1/volumes/a", r#"{"sise": 1}"#, 400, "invalid_request"),
        ("DELETE /v1/snapshots/a", "", 400, "invalid_request"),
        ("PUT /v1/ana", "{}", 400, "invalid_request"),
        ("PUT /v1/ana", &too_long, 400, "invalid_request"),
        ("GET /v1/listeners/nowhere", "", 400, "invalid_request"),
        ("PUT /v1/subsystems/a/namespaces/x", "", 400, "invalid_request"),
        ("PUT /v1/subsystems/%ff", "", 400, "invalid_request"),
        ("POST /v1/reload?dryrun=true", "", 400, "invalid_request"),
        ("POST /v1/reload?dry_run=no", "", 400, "invalid_request"),
        ("POST /v1/reload", r#"{"dry_run": true}"#, 400, "invalid_request"),
        ("PUT /v1/ana", change, 409, "conflict"),
        ("POST /v1/reload?dry_run", "", 409, "conflict"),
    ] {
        let request = format!("{line} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.set_read_timeout(Some(REQUEST_TIMEOUT * 6)).unwrap();
        let exchange = spawn_blocking(move || {
            let mut answer = String::new();
            stream.write_all(request.as_bytes()).unwrap();
            stream.read_to_string(&mut answer).unwrap();
            answer
        });
        let answer = serving(&socket, exchange).await.unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{line}: {answer}");
        assert!(answer.contains(&format!(r#""code": "{code}""#)), "{line}: {answer}");
        assert_eq!(answer.contains("\r\nallow: "), status == 405, "{line}: {answer}");
    }
}
