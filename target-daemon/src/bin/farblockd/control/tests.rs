use std::fs;
use std::os::unix::fs::MetadataExt;

use super::*;

struct Empty;

impl Daemon for Empty {
    fn status(&self) -> Status {
        Status::new(&[], &[])
    }

    fn set_ana(&self, _: &AnaChange) -> Result<()> {
        bail!("there is no group")
    }
}

#[tokio::test]
async fn the_status_travels_over_a_private_socket_however_deep_it_lies() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("deep".repeat(40)).join("control");
    let socket = Socket::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let _silent_client = socket::connect(&path).await.unwrap();
    let mut clients = JoinSet::new();
    let json = tokio::select! {
        never = serve(socket.listener().unwrap(), &mut clients, Arc::new(Empty)) => match never {},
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

#[tokio::test]
async fn other_calls_are_errors() {
    let code = async |request: request::Builder, body: String| {
        let request = request.body(Full::<Bytes>::from(body)).unwrap();
        answer(request, Arc::new(Empty), &AtomicBool::new(false)).await.status()
    };
    let change = r#"{"group": 1, "state": "optimized"}"#;
    for (request, body, expected) in [
        (Request::get("/v2/status"), String::new(), StatusCode::NOT_FOUND),
        (Request::post("/v1/status"), String::new(), StatusCode::METHOD_NOT_ALLOWED),
        (Request::put("/v1/ana"), "{}".into(), StatusCode::BAD_REQUEST),
        (Request::put("/v1/ana"), " ".repeat(MAX_BODY_BYTES) + change, StatusCode::BAD_REQUEST),
        (Request::put("/v1/ana"), change.into(), StatusCode::CONFLICT),
    ] {
        assert_eq!(code(request, body).await, expected);
    }
}
