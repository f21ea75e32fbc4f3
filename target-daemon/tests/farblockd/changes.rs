//! Changes through the control API's client, and the same checks at a start.

use std::fs;
use std::path::Path;

use farblock_target_api::{
    Action, Change, Client, ClientError, ErrorCode, Flags, Item, Keys, Nqn, Nsid,
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::daemon::{Daemon, command, subsystem};

/// A subsystem whose only host is granted namespace 1.
const HEAD: &str = "state_dir = 'state'\nlistener = [{ address = 'tcp://127.0.0.1:0' }]\n\
    [[subsystem]]\nnqn = 'a'\nhost = [{ nqn = 'tenant', namespaces = [1] }]\n";

const OLD: &str = "path = 'old'\nsize = '1M'";
const NEW: &str = "path = 'new'\nsize = '1M'";
const LIVE_REMEDY: &str = "give it another ID, or remove the namespace and add it again";

fn configure(dir: &Path, namespace: &str) {
    let text = format!("{HEAD}[[subsystem.namespace]]\nid = 1\n{namespace}\n");
    fs::write(dir.join("f.toml"), text).unwrap();
}

fn start(dir: &Path, namespace: &str) -> Daemon {
    configure(dir, namespace);
    Daemon::run(dir, "serve --config f.toml").ready()
}

/// With no grant, only the namespace's own record can notice a mistyped path.
fn start_without_grant(dir: &Path, namespace: &str) -> Daemon {
    configure(dir, namespace);
    edit(dir, ", namespaces = [1]", "");
    Daemon::run(dir, "serve --config f.toml").ready()
}

fn edit(dir: &Path, from: &str, to: &str) {
    let file = dir.join("f.toml");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
}

fn stop(daemon: Daemon) {
    daemon.signal(Signal::TERM).exits(0, "stopped");
}

#[track_caller]
fn ask(dir: &Path, arguments: &str) -> String {
    let output = command(dir, &format!("{arguments} --state-dir state")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn offline_reason(dir: &Path) -> Option<String> {
    subsystem(dir)["namespaces"][0]["offline"].as_str().map(str::to_owned)
}

#[track_caller]
fn assert_stale(dir: &Path) {
    let reason = offline_reason(dir).expect("the new volume is served");
    assert!(reason.contains("host tenant is still granted namespace 1"), "{reason}");
    assert!(!dir.join("new").exists());
}

#[test]
fn a_start_does_not_pass_a_grant_to_the_next_volume_with_its_id() {
    // Without a removal, only a `uuid` tells a new volume from a mistyped path.
    let named = &*format!("{NEW}\nuuid = '00000000-0000-0000-0000-000000000001'");
    let cases = [(OLD, true, NEW), (OLD, false, named), ("memory = '1M'", true, NEW)];
    for (first, is_removed, next) in cases {
        let dir = tempdir().unwrap();
        let dir = dir.path();
        let daemon = start(dir, first);
        if is_removed {
            ask(dir, "namespace remove a 1");
        }
        stop(daemon);
        configure(dir, next);
        Daemon::run(dir, "check --config f.toml").exits(1, "is still granted");
        stop(start(dir, next));

        let daemon = start(dir, next);
        ask(dir, "reload");
        assert_stale(dir);
        if is_removed {
            ask(dir, "reload --force");
        } else {
            ask(dir, "host add a tenant --namespaces none");
            ask(dir, "reload");
        }
        assert_eq!(offline_reason(dir), None);
        stop(daemon);
        let _daemon = start(dir, next);
        assert_eq!(offline_reason(dir), None);
    }
}

#[test]
fn a_mistyped_path_creates_nothing_and_undoing_it_brings_the_file_back() {
    let dir = tempdir().unwrap();
    let dir = &dir.path().canonicalize().unwrap();
    let [old, new] = ["old", "new"].map(|name| dir.join(name).display().to_string());
    let uuid = || subsystem(dir)["namespaces"][0]["uuid"].take();
    let start = |namespace| start_without_grant(dir, namespace);
    let daemon = start(OLD);
    let before = uuid();
    stop(daemon);

    // The second start goes by the records that the first has saved.
    for _ in 0..2 {
        let daemon = start(NEW);
        for remedy in ["`farblockd adopt a 1`", LIVE_REMEDY] {
            let reason = offline_reason(dir).expect("an empty file is served");
            for words in [&*old, &*new, remedy] {
                assert!(reason.contains(words), "wanted {words:?} in: {reason}");
            }
            ask(dir, "reload");
        }
        stop(daemon);
        Daemon::run(dir, "check --config f.toml").exits(1, &format!("its last drive was {old}"));
        assert!(!dir.join("new").exists());
    }
    let daemon = start(OLD);
    assert_eq!((offline_reason(dir), uuid()), (None, before.clone()));
    stop(daemon);

    let _daemon = start(NEW);
    ask(dir, "adopt a 1");
    assert_eq!(offline_reason(dir), None);
    assert!(uuid() != before && dir.join("new").exists() && dir.join("old").exists());
}

#[test]
fn a_file_that_shrank_while_its_path_was_mistyped_is_refused() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    stop(start_without_grant(dir, OLD));
    stop(start_without_grant(dir, NEW));
    fs::File::options().write(true).open(dir.join("old")).unwrap().set_len(512 << 10).unwrap();
    let _daemon = start_without_grant(dir, OLD);
    let reason = offline_reason(dir).expect("half of the file is served");
    assert!(reason.contains("hosts may remember other contents"), "{reason}");
}

#[test]
fn a_running_daemon_refuses_a_new_file_for_an_offline_namespace_with_advice_that_works() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    stop(start_without_grant(dir, OLD));
    fs::remove_file(dir.join("old")).unwrap();
    let _daemon = start_without_grant(dir, OLD);
    let refused =
        |call| Daemon::run(dir, &format!("{call} --state-dir state")).exits(1, LIVE_REMEDY);
    let add = "namespace add a new --size 1M --id 1";
    edit(dir, OLD, NEW);
    refused("reload");
    edit(dir, NEW, OLD);
    refused(add);
    assert!(!dir.join("new").exists());

    ask(dir, "namespace add a other --size 1M --id 2");
    ask(dir, "namespace remove a 1");
    ask(dir, add);
    assert_eq!(offline_reason(dir), None);
    assert!(dir.join("new").exists() && dir.join("other").exists() && !dir.join("old").exists());
}

#[test]
fn a_grant_outlasts_restarts_and_the_absence_of_its_own_volume() {
    let dir = tempdir().unwrap();
    stop(start(dir.path(), "memory = '1M'"));
    let _daemon = start(dir.path(), "memory = '1M'");
    assert_eq!(offline_reason(dir.path()), None);

    let dir = tempdir().unwrap();
    let daemon = start(dir.path(), OLD);
    ask(dir.path(), "namespace remove a 1");
    stop(daemon);
    let _daemon = start(dir.path(), OLD);
    assert_eq!(offline_reason(dir.path()), None);
}

#[test]
fn a_stale_grant_does_not_hold_up_the_takeover_of_other_volumes() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let start = |first: &str, uuid: u8, listener: &str| {
        let shared = |path: &str, uuid: u8| {
            format!(
                "path = '{path}'\nsize = '1M'\nblock_size = 4096\nreservations = '{path}.store'\n\
                 uuid = '00000000-0000-0000-0000-00000000000{uuid}'\n"
            )
        };
        let head = HEAD.replace(":0'", &format!(":0'{listener}"));
        let text = format!(
            "{head}serial = 'a'\ncontroller_ids = [1, 9]\n[[subsystem.namespace]]\nid = 1\n{}\
             [[subsystem.namespace]]\nid = 2\n{}",
            shared(first, uuid),
            shared("other", 2)
        );
        fs::write(dir.join("f.toml"), text).unwrap();
        Daemon::run(dir, "serve --config f.toml").ready()
    };
    stop(start("old", 1, ""));
    let _daemon = start("new", 3, ", inaccessible = [1]");
    ask(dir, "ana optimized --group 1");
    assert_stale(dir);
    assert!(fs::File::open(dir.join("other")).unwrap().try_lock().is_err(), "it is not served");
}

#[test]
fn max_depth_changes_while_it_is_served() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let _daemon = start(dir, OLD);
    let depth = || subsystem(dir)["namespaces"][0]["max_depth"].take();
    let default = depth();
    let changes = ask(dir, "namespace limit a 1 --max-depth 7");
    assert_eq!(changes, "set the max_depth of namespace 1 of a to 7\n");
    assert!(depth() == 7 && ask(dir, "status").contains("max_depth 7"));
    ask(dir, "namespace limit a 1 --max-depth default");
    assert!(depth() == default && !ask(dir, "status").contains("max_depth"));
}

fn keys(keys: Value) -> Keys {
    keys.as_object().unwrap().clone().into_iter().collect()
}

#[tokio::test]
async fn each_kind_of_refusal_has_its_code() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let daemon = start(dir, OLD);
    let (client, nqn) = (Client::new(dir.join("state/control")), "a".parse::<Nqn>().unwrap());
    let code = async |action: Action| match client.change(&action.into()).await {
        Err(ClientError::Daemon(error)) => error.code,
        other => panic!("{other:?}"),
    };
    let put = |id, body| Action::Put(Item::Namespace(nqn.clone(), Nsid(id)), keys(body));
    fs::hard_link(dir.join("old"), dir.join("twin")).unwrap();
    for (action, wanted) in [
        (put(2, json!({"id": 3})), ErrorCode::InvalidRequest),
        (Action::Remove(Item::Listener("nowhere".into())), ErrorCode::InvalidRequest),
        (put(2, json!({"memory": 1})), ErrorCode::InvalidConfig),
        (Action::Resize(nqn.clone(), Nsid(2), None), ErrorCode::NotFound),
        (Action::Resize(nqn.clone(), Nsid(1), Some(json!("4K"))), ErrorCode::WouldShrink),
        (put(2, json!({"path": "twin"})), ErrorCode::DriveInUse),
        (put(2, json!({"path": "f.toml"})), ErrorCode::Conflict),
        (Action::Promote(nqn.clone()), ErrorCode::Conflict),
    ] {
        assert_eq!(code(action).await, wanted);
    }

    client.change(&Action::Remove(Item::Namespace(nqn.clone(), Nsid(1))).into()).await.unwrap();
    let reuse = || put(1, json!({"path": "new", "size": "1M"}));
    assert_eq!(code(reuse()).await, ErrorCode::StaleGrant);
    let forced = Change { action: reuse(), flags: Flags { force: true, ..Flags::default() } };
    assert_eq!(client.change(&forced).await.unwrap().namespace.unwrap().size_bytes, 1 << 20);
    configure(dir, OLD);
    assert_eq!(code(reuse()).await, ErrorCode::ConfigEdited);

    stop(daemon);
    let _daemon = Daemon::serve(dir, "old").ready();
    assert_eq!(code(Action::Reload).await, ErrorCode::NoConfigFile);
}
