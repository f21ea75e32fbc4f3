//! Identifiers survive restarts, and never move to other data.

use farblock_tests::fixtures::identity::identifiers;
use farblock_tests::{Scratch, Serve, device, lab, sh};

#[test]
#[ignore = "make test-guest"]
fn a_path_that_leads_to_another_drive_is_refused() {
    lab::in_guest(|| {
        let (other, scratch) = (device::null_block("other", "size=1024"), Scratch::new());
        let link = scratch.path("drive");
        let point_at = |drive: &str| sh(format!("ln -sfn {drive} {link}"));
        let serve = Serve::path(&link);
        point_at(lab::DRIVE);
        let before = identifiers(serve.start().tcp());

        point_at(&other);
        serve.refused().says(&[&link, "different"]);
        point_at(lab::DRIVE);
        assert_eq!(identifiers(serve.start().tcp()), before);
    });
}
