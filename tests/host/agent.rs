//! The resource agent's answers, as Pacemaker would ask for them. `make test-cluster` has the real one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use farblock_tests::{MIB, NQN, Run, Scratch, Serve, Target, binaries, repository};

// The exit statuses of the OCF resource agent API.
const SUCCESS: i32 = 0;

const ERR_GENERIC: i32 = 1;

const ERR_INSTALLED: i32 = 5;

const ERR_CONFIGURED: i32 = 6;

const NOT_RUNNING: i32 = 7;

const RUNNING_PROMOTED: i32 = 8;

struct Node {
    target: Target,
    scratch: Scratch,
}

impl Node {
    /// A standby whose reservations have been set up.
    fn new() -> Self {
        let scratch = Scratch::new();
        let recorder = scratch.file("crm_attribute", "#!/bin/sh\necho \"$*\" >\"$0.last\"\n");
        fs::set_permissions(recorder, Permissions::from_mode(0o755)).unwrap();
        let (data, held) = (scratch.file("data", vec![0; MIB]), scratch.path("held"));
        let target = Serve::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\nserial = 'pair'\n\
             promotable = true\ncontroller_ids = [1, 99]\n\
             [[subsystem.namespace]]\nid = 1\npath = '{data}'\nsize = '1M'\nblock_size = 512\n\
             uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41'\nreservations = '{held}'\n"
        ))
        .start();
        target.ask("promote --init").succeeds();
        target.ask("demote").succeeds();
        Self { target, scratch }
    }

    fn agent(&self, action: &str) -> Run {
        Run::new(repository().join("packaging/ocf/Target"))
            .arg(action)
            .env("PATH", format!("{}:/usr/bin", self.scratch.path("")))
            .env("HA_RSCTMP", self.scratch.path("run"))
            .env("OCF_RESOURCE_INSTANCE", "db:0")
            .env("OCF_RESKEY_nqn", NQN)
            .env("OCF_RESKEY_control", self.target.control_socket())
            .env("OCF_RESKEY_binary", binaries().join("farblockd"))
    }

    /// Runs the action twice, since each must be safe to repeat, and then a monitor.
    #[track_caller]
    fn leads_to(&self, action: &str, state: i32) {
        self.agent(action).succeeds();
        self.agent(action).succeeds();
        self.agent("monitor").output().exited(state);
    }

    fn may_be_promoted(&self) -> bool {
        let last = fs::read_to_string(self.scratch.path("crm_attribute.last")).unwrap();
        assert!(last.contains("--promotion=db "), "{last}");
        last.contains("--update")
    }

    fn role(&self) -> String {
        self.target.ask("role").succeeds().text()
    }
}

#[test]
fn each_action_leads_to_its_state() {
    let node = Node::new();
    node.agent("monitor").output().exited(NOT_RUNNING);
    for (action, state, role, is_eligible) in [
        ("start", SUCCESS, "standby", true),
        ("promote", RUNNING_PROMOTED, "active", true),
        ("demote", SUCCESS, "standby", true),
        ("promote", RUNNING_PROMOTED, "active", true),
        ("stop", NOT_RUNNING, "standby", false),
    ] {
        node.leads_to(action, state);
        assert_eq!((&*node.role(), node.may_be_promoted()), (role, is_eligible), "{action}");
    }
    node.target.ask("promote").succeeds();
    node.agent("monitor").output().exited(RUNNING_PROMOTED);
}

#[test]
fn a_node_without_its_daemon_is_not_promoted_and_gives_no_cause_for_fencing() {
    let mut node = Node::new();
    node.leads_to("start", SUCCESS);
    node.leads_to("promote", RUNNING_PROMOTED);
    node.target.kill();
    node.leads_to("demote", SUCCESS);
    assert!(!node.may_be_promoted());
    node.agent("promote").output().exited(ERR_GENERIC).says(&["ocf-exit-reason:", "no daemon"]);
    node.leads_to("stop", NOT_RUNNING);
    node.leads_to("start", SUCCESS);
    assert!(!node.may_be_promoted());

    node.target.restart_as_changed();
    node.agent("monitor").succeeds();
    assert_eq!((&*node.role(), node.may_be_promoted()), ("standby", true));
}

#[test]
fn mistakes_are_named_and_still_let_the_resource_stop() {
    let node = Node::new();
    node.target.ask("promote").succeeds();
    for (value, status, words) in [
        ("", ERR_CONFIGURED, "Set it to the subsystem's NQN"),
        ("--help", ERR_CONFIGURED, "Set it to the subsystem's NQN"),
        ("nqn.spaced ", ERR_CONFIGURED, "Remove the space"),
        (&"nqn.".repeat(99), ERR_CONFIGURED, "the parameter nqn is wrong"),
        ("nqn.typo", ERR_INSTALLED, "no promotable subsystem nqn.typo"),
    ] {
        let agent = |action| node.agent(action).env("OCF_RESKEY_nqn", value).output();
        agent("monitor").exited(NOT_RUNNING);
        agent("start").exited(status).says(&[words]);
        agent("stop").exited(SUCCESS);
        assert_eq!(node.role(), "active", "`{value}` named another resource's subsystem");
    }
    node.target.ask("demote").succeeds();
    let twice = |action| node.agent(action).env("OCF_RESKEY_CRM_meta_promoted_max", "2").output();
    twice("monitor").exited(NOT_RUNNING);
    twice("start").exited(ERR_CONFIGURED).says(&["Set promoted-max to 1"]);
    twice("stop").exited(SUCCESS);

    fs::remove_file(node.scratch.path("held")).unwrap();
    node.leads_to("start", SUCCESS);
    node.agent("promote").output().exited(ERR_GENERIC).says(&["ocf-exit-reason:", "held"]);
    node.agent("monitor").output().exited(SUCCESS);
}

#[test]
fn a_daemon_that_cannot_be_asked_is_never_reported_as_stopped() {
    let node = Node::new();
    node.leads_to("start", SUCCESS);
    node.leads_to("promote", RUNNING_PROMOTED);
    let stop = node.agent("stop").env("OCF_RESKEY_binary", node.scratch.path("missing"));
    stop.output().exited(ERR_GENERIC).says(&["cannot tell the role"]);
    assert_eq!(node.role(), "active");

    fs::remove_file(node.target.control_socket()).unwrap();
    for action in ["monitor", "demote", "stop"] {
        node.agent(action).output().exited(ERR_GENERIC).says(&["has been removed"]);
    }
    let (socket, link) = (PathBuf::from(node.target.control_socket()), node.scratch.path("link"));
    symlink(socket.parent().unwrap(), &link).unwrap();
    let alias = Path::new(&link).join(socket.file_name().unwrap());
    let stop = node.agent("stop").env("OCF_RESKEY_control", alias);
    stop.output().exited(ERR_GENERIC).says(&["has been removed"]);
}
