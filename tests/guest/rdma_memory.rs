//! What an RDMA peer can reach, asked of Soft-RoCE.

use farblock_tests::fixtures::{rdma_memory, recycling, teardown};
use farblock_tests::{Transport, lab};

#[test]
#[ignore = "make test-guest"]
fn a_peer_reaches_only_what_is_meant_for_it() {
    lab::in_guest(|| {
        rdma_memory::a_targets_buffers_are_closed_even_to_a_peer_that_has_their_key();
        rdma_memory::a_target_reaches_one_queues_pool_and_nothing_else_of_a_host();

        let mut target = recycling::serve(lab::DRIVE);
        rdma_memory::a_write_whose_data_cannot_all_be_fetched_stores_nothing(&target, lab::DRIVE);
        teardown::each_end_outlives_the_other(&mut target, Transport::Rdma);
    });
}
