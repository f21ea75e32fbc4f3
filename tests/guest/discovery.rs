//! The discovery service, and who is let in.

use farblock_tests::fixtures::discovery::{STRANGER, many_subsystems, names, open_to};
use farblock_tests::{HOST, NQN};
use farblock_tests::{farblock, kernel, lab};

#[test]
#[ignore = "make test-guest"]
fn both_hosts_page_through_the_log_and_are_refused_alike_on_both_transports() {
    lab::in_guest(|| {
        let target = many_subsystems();
        for address in target.addresses() {
            for host in [HOST, STRANGER] {
                assert_eq!(names(&kernel::discover(address, host), "subnqn"), open_to(host));
            }
            let found = farblock(format!("discover {address} --json")).succeeds().json();
            assert_eq!(names(found["entries"].as_array().unwrap(), "nqn"), open_to(HOST));

            kernel::Host::connect_with(address, &format!("{NQN}-1"), HOST, "").disk(1);
            for (name, words) in [("2", [HOST, "allowed"]), ("none", ["no subsystem", "discover"])]
            {
                let nqn = format!("{NQN}-{name}");
                assert!(!kernel::connect_command(address, &nqn, HOST).output().status.success());
                farblock(format!("info {address}/{nqn}/1")).fails().says(&words);
            }
        }
    });
}
