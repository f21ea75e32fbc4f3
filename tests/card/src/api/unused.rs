//! The functions that Ceph's libraries need to load, and call only for an RDMA messenger.

macro_rules! never_called {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            panic!(concat!("the card has no ", stringify!($name)));
        }
    )*};
}

never_called!(
    ibv_create_qp,
    ibv_fork_init,
    ibv_port_state_str,
    ibv_query_gid,
    ibv_query_port,
    ibv_query_qp,
    rdma_event_str
);
