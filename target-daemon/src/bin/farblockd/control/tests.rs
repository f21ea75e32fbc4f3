use std::fs;
use std::os::unix::fs::MetadataExt;

use hyper::http::request;
use proptest::prelude::*;

use super::calls::{Action, Flags};
use super::*;

struct Empty;

impl Daemon for Empty {
    fn status(&self) -> Status {
        Status { version: "9".into(), ..Status::default() }
    }

    fn change(&self, _: &Change) -> Result<Outcome, Refusal> {
        Err(Refusal::Conflict("there is no group".into()))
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
        never = serve(socket.listener().unwrap(), &mut clients, Desk::new(Arc::new(Empty))) => match never {},
        json = fetch_status(&path) => json.unwrap(),
    };
    assert_eq!(serde_json::from_slice::<Value>(&json).unwrap()["version"], "9");
    drop(socket);
    assert!(fetch_status(&path).await.unwrap_err().to_string().contains("no daemon is running"));
}

#[tokio::test]
async fn a_deleted_socket_is_not_taken_for_a_dead_daemon_however_deep_it_lay() {
    let dir = tempfile::tempdir().unwrap();
    for folder in ["near".to_owned(), "deep".repeat(40)] {
        let path = dir.path().join(folder).join("control");
        let socket = Socket::bind(&path).unwrap();
        let folder = path.parent().unwrap();
        let changes: [&dyn Fn() -> _; 3] =
            [&|| fs::remove_file(&path), &|| fs::remove_dir(folder), &|| fs::create_dir(folder)];
        for change in changes {
            change().unwrap();
            let error = fetch_status(&path).await.unwrap_err();
            assert!(error.to_string().contains("has been removed"), "{error}");
            for other in [folder.join("other"), dir.path().join("control")] {
                assert!(fetch_status(&other).await.unwrap_err().is::<NoDaemon>());
            }
        }
        drop(socket);
        assert!(fetch_status(&path).await.unwrap_err().is::<NoDaemon>());
    }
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
        let answer = answer(request, &Desk::new(Arc::new(Empty)), &AtomicBool::new(false)).await;
        answer.unwrap_or_else(|refusal| refuse(&refusal)).status()
    };
    let change = r#"{"group": 1, "state": "optimized"}"#;
    for (request, body, expected) in [
        (Request::get("/v2/status"), String::new(), StatusCode::NOT_FOUND),
        (Request::post("/v1/status"), String::new(), StatusCode::METHOD_NOT_ALLOWED),
        (Request::put("/v1/ana"), "{}".into(), StatusCode::BAD_REQUEST),
        (Request::put("/v1/ana"), " ".repeat(MAX_BODY_BYTES) + change, StatusCode::BAD_REQUEST),
        (Request::put("/v1/ana"), change.into(), StatusCode::CONFLICT),
        (Request::get("/v1/subsystems/a"), String::new(), StatusCode::NOT_FOUND),
        (Request::post("/v1/subsystems/a"), String::new(), StatusCode::METHOD_NOT_ALLOWED),
        (Request::put("/v1/subsystems/a/namespaces/x"), String::new(), StatusCode::BAD_REQUEST),
        (Request::put("/v1/subsystems/%ff"), String::new(), StatusCode::BAD_REQUEST),
        (Request::post("/v1/reload?dryrun=true"), String::new(), StatusCode::BAD_REQUEST),
        (Request::post("/v1/reload?dry_run=no"), String::new(), StatusCode::BAD_REQUEST),
        (Request::post("/v1/reload"), r#"{"dry_run": true}"#.into(), StatusCode::BAD_REQUEST),
        (Request::post("/v1/reload?dry_run"), String::new(), StatusCode::CONFLICT),
    ] {
        assert_eq!(code(request, body).await, expected);
    }
}

proptest! {
    #[test]
    fn the_daemon_reads_the_call_that_its_client_wrote_whatever_the_names(
        nqn in "[a./%?#&é]([ -~]{0,20}[a.])?", id in 1..=65_536u32, kind in 0..11, flags: [bool; 5],
    ) {
        let nqn: farblock_nvme::Nqn = nqn.parse().unwrap();
        let keys = vec![("path".to_owned(), json!(nqn.as_str())), ("max_iops".to_owned(), Value::Null)];
        let action = match kind {
            0 => Action::Put(Item::Host(nqn.clone(), nqn), keys),
            1 => Action::Patch(Item::Namespace(nqn, id), keys),
            2 => Action::Remove(Item::Subsystem(nqn)),
            3 => Action::Append(nqn, keys),
            4 => Action::Resize(nqn, id, Some(json!("1G"))),
            5 => Action::Disconnect(Some(nqn.clone()), nqn),
            6 => Action::Promote(nqn),
            7 => Action::Demote(nqn),
            8 => Action::Put(Item::Referral("tcp://[::1]:8009".parse().unwrap()), keys),
            9 => Action::Disconnect(None, nqn),
            _ => Action::Remove(Item::Listener("rdma://[fe80::1]:1".parse().unwrap())),
        };
        let [dry_run, allow_shrink, forget, init, force] = flags;
        let change = Change { action, flags: Flags { dry_run, allow_shrink, forget, init, force } };
        let (method, path, body) = routes::write(&change);
        prop_assert_eq!(path.contains("init="), init, "an older daemon would refuse it");
        let Ok(Call::Change(read)) = routes::read(&method, &path.parse()?, body.to_string().as_bytes()) else {
            panic!("{path} is not read as a change");
        };
        prop_assert_eq!((read.action, read.flags), (change.action, change.flags));
    }
}
