use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

#[tokio::test]
async fn the_status_travels_over_a_private_socket_however_deep_it_lies() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("deep".repeat(40)).join("control");
    let socket = Socket::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let _silent_client = socket::connect(&path).await.unwrap();
    let mut clients = JoinSet::new();
    let json = tokio::select! {
        never = serve(socket.listener().unwrap(), &mut clients, || Status::new(&[], &[])) => match never {},
        json = fetch_status(&path) => json.unwrap(),
    };
    let expected = json!({"version": env!("CARGO_PKG_VERSION"), "listeners": [], "subsystems": []});
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&json).unwrap(), expected);
    drop(socket);
    assert!(fetch_status(&path).await.unwrap_err().to_string().contains("no daemon is running"));
}

#[tokio::test]
async fn only_a_dead_socket_is_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let (path, file) = (dir.path().join("control"), dir.path().join("file"));
    let refusal = |path| Socket::bind(path).err().unwrap().to_string();
    let live = std::os::unix::net::UnixListener::bind(&path).unwrap();
    assert!(refusal(&path).contains("a running process"));
    drop(live);
    Socket::bind(&path).unwrap();

    fs::write(&file, "data").unwrap();
    assert!(refusal(&file).contains("not a socket"));
    assert_eq!(fs::read(&file).unwrap(), b"data");
}

#[test]
fn other_calls_are_errors() {
    let code = |request: hyper::http::request::Builder| {
        answer(&request.body(()).unwrap(), || Status::new(&[], &[])).status()
    };
    assert_eq!(code(Request::get("/v2/status")), StatusCode::NOT_FOUND);
    assert_eq!(code(Request::post("/v1/status")), StatusCode::METHOD_NOT_ALLOWED);
}
