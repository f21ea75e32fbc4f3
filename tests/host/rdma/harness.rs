//! What the card reports fails a test, even if the programs carry on.

use std::panic::{self, AssertUnwindSafe};

use farblock_tests::card::{Card, Profile};
use farblock_tests::{NQN, farblock};

#[test]
fn a_report_of_the_card_fails_the_test() {
    let card = Card::new(Profile::Roce);
    let info = card.plug(farblock(format!("info rdma://127.0.0.1/{NQN}/1")));
    let output = info.env("FARBLOCK_CARD_PROFILE", "none").output().says(&["breach"]);
    assert_eq!(output.status.code(), None);
    assert!(panic::catch_unwind(AssertUnwindSafe(|| drop(card))).is_err());
}
