//! A daemon that dies in the middle of a change, or has no room for one.

use std::fs;

use farblock_tests::fixtures::interrupted_changes::{active, table};
use farblock_tests::{NQN, Scratch, Serve, farblockd, lab, sh, wait_until};

#[test]
#[ignore = "make test-guest"]
fn a_full_state_folder_keeps_only_new_namespaces_offline_and_check_agrees() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let tables = table(2, &scratch.path("b")) + &table(3, &scratch.path("c"));
        let serve =
            Serve::namespace(&format!("path = '{}'\nsize = '8K'\n{tables}", scratch.path("a")));
        let state = serve.state_dir();
        sh(format!("mkdir {state}; mount -t tmpfs -o size=1M none {state}"));
        let mut target = serve.start();
        target.stop();
        let (file, new) = (target.config_file(), scratch.path("new"));
        let check = || farblockd("check --config").arg(&file);
        // Both the move and the removal would be recorded.
        sh(format!("cat /dev/zero > {state}/filler || true; cd {}; mv a moved", scratch.path("")));
        sh(format!("sed -i \"s|/a'|/moved'|\" {file}"));
        check().succeeds();
        target.restart_as_changed();
        assert_eq!(active(&target), 3);
        target.ask(format!("namespace add {NQN} {new} --size 8K")).fails().says(&[&state, "full"]);
        target.ask(format!("namespace remove {NQN} 3")).succeeds();
        target.stop();

        sh(format!("echo \"{}\" >> {file}", table(4, &new)));
        check().fails().says(&[&new, "full"]);
        target.restart_as_changed();
        target.offline(2).says(&[&state, "full"]);
        assert_eq!((active(&target), fs::exists(&new).unwrap()), (2, false));
        fs::remove_file(format!("{state}/filler")).unwrap();
        wait_until("the new namespace", || active(&target) == 3);
        target.stop();
        sh(format!("umount {state}"));
    });
}
