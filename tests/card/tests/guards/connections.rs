//! Making and losing connections.

use std::io::{self, Read};
use std::process::Stdio;

use farblock_card::api::*;
use farblock_card::sys::*;

use crate::process::{self, IWARP, ROCE, breaches, passes};
use crate::rig::{End, Id, LOCAL, Options, Request, USUAL, connect, errno};

/// In the process that is to be killed, this connects and waits.
fn is_peer() -> bool {
    let is_peer = process::role().is_some_and(|role| role == "peer");
    if is_peer {
        End::connecting(4420, USUAL);
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
    }
    is_peer
}

#[test]
fn a_killed_process_shows_as_a_lost_connection() {
    if is_peer() {
        return;
    }
    for (settings, status) in [(ROCE, IBV_WC_RETRY_EXC_ERR), (IWARP, IBV_WC_WR_FLUSH_ERR)] {
        passes(settings, || {
            let listener = Id::listen("0.0.0.0:4420");
            let mut peer = process::again("peer").stdin(Stdio::piped()).spawn().unwrap();
            let end = End::accepted(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, USUAL);
            end.receive(2, end.memory(&[0], LOCAL));
            peer.kill().unwrap();
            peer.wait().unwrap();
            end.id.expect(RDMA_CM_EVENT_DISCONNECTED);
            end.post(Request::send(end.memory(&[1], 0)).id(1));
            let mut ended =
                [0, 1].map(|_| process::wait_for(|| end.poll())).map(|wc| (wc.wr_id, wc.status));
            ended.sort();
            assert_eq!(ended, [(1, status), (2, IBV_WC_WR_FLUSH_ERR)]);
        });
    }
}

#[test]
fn a_program_on_another_network_finds_no_listener() {
    if process::role().is_some_and(|role| role == "stranger") {
        assert_eq!(End::connecting(4420, USUAL).id.expect(RDMA_CM_EVENT_REJECTED).status, 8);
        Id::listen("127.0.0.1:4420");
        return;
    }
    passes(ROCE, || {
        Id::listen("127.0.0.1:4420");
        assert_eq!((Id::new().bind("127.0.0.1:4420"), errno()), (-1, libc::EADDRINUSE));
        let network = format!("other-{}", std::process::id());
        let stranger = process::again("stranger").env("FARBLOCK_CARD_NETWORK", network).status();
        assert!(stranger.unwrap().success());
    });
}

#[test]
fn the_card_has_every_loopback_address() {
    passes(ROCE, || {
        for ip in ["127.1.2.3", "[::1]"] {
            let port = Id::listen(&format!("{ip}:0")).port();
            Id::towards(&format!("{ip}:{port}")).expect(RDMA_CM_EVENT_ADDR_RESOLVED);
            assert_eq!(End::connecting(port, USUAL).id.expect(RDMA_CM_EVENT_REJECTED).status, 8);
        }
    });
}

#[test]
fn private_data_is_padded_on_roce_and_exact_on_iwarp() {
    for (settings, sizes) in [(ROCE, [56, 196, 148]), (IWARP, [3; 3])] {
        passes(settings, || {
            let (listener, options) =
                (Id::listen("127.0.0.1:0"), Options { private_data: &[1, 2, 3], ..USUAL });
            let accepted = End::connecting(listener.port(), options);
            let request = listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
            End::accepted(request.id, options);
            let reply = accepted.id.expect(RDMA_CM_EVENT_ESTABLISHED);

            let rejected = End::connecting(listener.port(), options);
            let id = listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
            assert_eq!(unsafe { rdma_reject(id.0, options.private_data.as_ptr().cast(), 3) }, 0);
            let reject = rejected.id.expect(RDMA_CM_EVENT_REJECTED);
            for (event, size) in [request, reply, reject].into_iter().zip(sizes) {
                assert_eq!(event.private_data, [vec![1, 2, 3], vec![0; size - 3]].concat());
            }
        });
    }
}

#[test]
fn parameters_beyond_the_cards_limits_are_refused() {
    passes(ROCE, || {
        for options in
            [Options { private_data: &[1; 57], ..USUAL }, Options { reads: (17, 0), ..USUAL }]
        {
            let id = End::routed(1, options).id;
            let status = unsafe { rdma_connect(id.0, &mut options.parameters()) };
            assert_eq!((status, errno()), (-1, libc::EINVAL));
        }
    });
    breaches(ROCE, "asks for 3 RDMA READs at once, but the peer serves 2", || {
        let listener = Id::listen("127.0.0.1:0");
        End::connecting(listener.port(), USUAL);
        let request = listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        End::accepted(request.id, Options { reads: (2, 3), ..USUAL });
    });
}

#[test]
fn a_request_is_rejected_when_its_id_or_its_listener_is_destroyed() {
    passes(ROCE, || {
        let listener = Id::listen("127.0.0.1:0");
        let seen = End::connecting(listener.port(), USUAL);
        rdma_destroy_id(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id.0);
        let unseen = End::connecting(listener.port(), USUAL);
        rdma_destroy_id(listener.0);
        for end in [seen, unseen] {
            let event = end.id.expect(RDMA_CM_EVENT_REJECTED);
            assert_eq!((event.status, event.private_data), (28, vec![0; 148]));
        }
    });
}

#[test]
fn both_ends_hear_of_a_disconnection() {
    for settings in [ROCE, IWARP] {
        passes(settings, || {
            let (a, b) = connect();
            a.receive(1, a.memory(&[0], LOCAL));
            assert_eq!(rdma_disconnect(a.id.0), 0);
            a.expect(1, IBV_WC_WR_FLUSH_ERR);
            a.id.expect(RDMA_CM_EVENT_DISCONNECTED);
            b.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        });
    }
}

#[test]
fn a_failed_queue_pair_falls_silent_on_roce_and_ends_its_connection_on_iwarp() {
    passes(ROCE, || {
        let (a, b) = connect();
        b.fail();
        a.post(Request::send(a.memory(&[1], 0)).flags(0));
        a.expect(0, IBV_WC_RETRY_EXC_ERR);
    });
    passes(IWARP, || {
        let (a, b) = connect();
        a.receive(0, a.memory(&[0], LOCAL));
        b.fail();
        a.id.expect(RDMA_CM_EVENT_DISCONNECTED);
        a.expect(0, IBV_WC_WR_FLUSH_ERR);
    });
}
